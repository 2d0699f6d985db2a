"""Facts reach the checks that ask for them, and nothing that a probe or check does can stop a launch."""

import sys
import threading
from dataclasses import dataclass

import pytest

from preflight import NotApplicable, Unavailable, check, passed, probe
from preflight.catalog import Catalog
from preflight.engine import Engine


@dataclass(frozen=True)
class Lustre:
    mounted: bool


def judge(*things, timeout=60):
    catalog = Catalog()
    for thing in things:
        catalog.add(thing)
    findings = Engine(catalog, {}, timeout=timeout).judge(catalog.checks)
    return [(finding.check, finding.status.value, finding.summary) for finding in findings]


@check("needs")
def needs(lustre: Lustre):
    yield passed(f"mounted: {lustre.mounted}")


@check("may-use")
def may_use(lustre: Lustre | None):
    yield passed(f"seen: {lustre is not None}")


def test_a_probe_runs_once():
    calls = []

    @probe
    def lustre() -> Lustre:
        calls.append(1)
        return Lustre(True)

    assert judge(lustre, needs, may_use) == [("needs", "pass", "mounted: True"), ("may-use", "pass", "seen: True")]
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("error", "status", "says"),
    [
        (Unavailable("no client"), "unknown", "no client"),
        (NotApplicable("n/a"), "skip", "n/a"),
        (KeyError(3), "unknown", "KeyError"),
    ],
)
def test_a_fact_that_cannot_be_had(error, status, says):
    @probe
    def lustre() -> Lustre:
        raise error

    (_, found, summary), optional = judge(lustre, needs, may_use)
    assert (found, optional) == (status, ("may-use", "pass", "seen: False"))
    assert says in summary


def test_what_hangs_or_exits_is_one_unknown():
    release = threading.Event()

    @probe
    def lustre() -> Lustre:
        release.wait()

    @check("exits")
    def exits():
        sys.exit(3)

    results = judge(lustre, needs, may_use, exits, timeout=3)
    release.set()
    assert [result[:2] for result in results] == [("needs", "unknown"), ("may-use", "pass"), ("exits", "unknown")]
    assert "did not finish in time" in results[0][2]


def test_facts_that_need_each_other():
    @probe
    def lustre(lustre: Lustre) -> Lustre:
        return lustre

    assert judge(lustre, needs)[0][1] == "unknown"
