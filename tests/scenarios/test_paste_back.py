"""Each flag, variable or file line that a scenario's report offers cures its fault, and leaves `launch` content."""

import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import rig

ROOT = rig.SCENARIOS.parents[1]
# Of any other scenario, test_scenarios.py shows that nothing warns or fails, so nothing is offered.
ALLOWS_A_FAULT = {"fail", "warn", "flag", "may_warn", "any"}
PLAIN_CHECK = re.compile(r"preflight check (--only \S+ )?-- (?P<command>[^;&|>]*)(; true)?")
FEWEST_OFFERS = 90  # a few less than there are, since the `cpu` check reads the real machine


def command_of(scenario):
    """The job of a scenario whose report may offer a fix. None for any other."""
    if "shell" in scenario:
        found = PLAIN_CHECK.fullmatch(scenario["shell"])
        return found and found["command"]
    findings_are_unjudged = scenario["expect"].keys() == {"job"}
    if findings_are_unjudged or not ALLOWS_A_FAULT.isdisjoint(scenario["expect"]):
        return scenario.get("command")
    return None


def paste_back(scenario):
    """What came of each of the scenario's offers, all on one machine."""
    load = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from tests.support.pasting import main; main(sys.argv[1:])"
    line = f"{shlex.join([sys.executable, '-I', '-c', load])} {command_of(scenario)}"
    done = rig.enter(scenario, line, capture_output=True, timeout=4 * rig.PATIENCE, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_every_offer_works_when_pasted():
    if rig.obstacle():
        pytest.skip(rig.obstacle())
    cases = rig.cases_of(sorted(rig.SCENARIOS.glob("*.toml")))
    cases = {name: scenario for name, scenario in cases.items() if command_of(scenario)}
    with ThreadPoolExecutor(2) as pool:
        results = dict(zip(cases, pool.map(paste_back, cases.values()), strict=True))

    applied, broken = 0, []
    for name, offers in results.items():
        for offer in offers:
            if offer["remains"] is not None:
                applied += 1
            if offer["remains"]:
                broken.append(f"{name}: after {offer['lines']}, {offer['remains']}")
    assert not broken, "\n".join(broken)
    assert applied >= FEWEST_OFFERS
