"""Scores the default check on public bug reports, rebuilt on simulated machines, and on their cured twins.

    python -m tools.score_reports FOLDER [NAME...]

The reports are in tests/data/unseen-reports.toml. pip puts the source of each release that they name into FOLDER,
once, and it replaces the machine's stand-in. It needs what tests/support/rig needs.
"""

import argparse
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import rig

REPORTS = Path(__file__).resolve().parents[1] / "tests/data/unseen-reports.toml"
SITE = f"/run/rig/venv/lib/python3.{sys.version_info.minor}/site-packages"
REAL = ("transformers", "trl", "peft", "accelerate", "deepspeed", "llamafactory", "ms_swift", "unsloth", "liger_kernel")
MODULES = {"ms_swift": "swift"}
COMMANDS = ("llamafactory-cli", "swift")


def download(folder: Path, package: str, version: str) -> Path:
    """Return the folder that holds a release, without its dependencies."""
    target = folder / f"{package}-{version}"
    if not target.exists():
        options = ["--quiet", "--no-deps", "--no-compile", "--ignore-requires-python", "--target", str(target)]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, f"{package}=={version}"], check=True)
    return target


def requirements_of(release: Path) -> list[Requirement]:
    """Return what a release requires without its extras."""
    metadata = next(release.glob("*.dist-info/METADATA")).read_text()
    declared = [Requirement(line) for line in re.findall(r"(?m)^Requires-Dist: (.*)", metadata)]
    return [each for each in declared if not each.marker or each.marker.evaluate({"extra": ""})]


def with_dependencies(stack: dict[str, str], folder: Path) -> dict[str, str]:
    """Add a stand-in for each package that transformers requires, at the oldest version that it takes."""
    added = {}
    for each in requirements_of(download(folder, "transformers", stack["transformers"])):
        oldest = [bound.version for bound in each.specifier if bound.operator == ">="]
        added[each.name.replace("-", "_")] = oldest[0] if oldest else "1.0"
    return added | stack


def with_real_sources(scenario: rig.Scenario, folder: Path) -> rig.Scenario:
    """Return the scenario with the releases' own code, and what they require of one another."""
    stack = scenario["stack"]
    named = {canonicalize_name(name) for name, version in stack.items() if version}
    steps = [f"cp /run/rig/venv/bin/torchrun /run/rig/venv/bin/{command}" for command in COMMANDS]
    for package, version in stack.items():
        if package not in REAL or not version:
            continue
        release = download(folder, package, version)
        module = MODULES.get(package, package)
        steps.append(f"mkdir -p {SITE}/{module} && mount --bind -o ro {release}/{module} {SITE}/{module}")
        for each in requirements_of(release):
            if canonicalize_name(each.name) in named:
                metadata = f"{SITE}/{package}-{version}.dist-info/METADATA"
                steps.append(f"echo 'Requires-Dist: {each.name}{each.specifier}' >> {metadata}")
    setup = "\n".join([*steps, scenario.get("setup", "")])
    return scenario | {"stack": with_dependencies(stack, folder), "setup": setup}


def cured(report: rig.Scenario) -> rig.Scenario:
    """Return the same job after its thread's cure."""
    cure = report["cured"]
    twin = report | cure | {"stack": report["stack"] | cure.get("stack", {})}
    if "edit" in cure:
        file, *words = cure["edit"]
        text = report["files"][file]
        for old, new in zip(words[::2], words[1::2], strict=True):
            text = text.replace(old, new)
        twin["files"] = report["files"] | {file: text}
    return twin


def alarms(scenario: rig.Scenario) -> list[dict[str, Any]]:
    """Return the warnings and failures that a job gets."""
    done = rig.enter(scenario, rig.line_of(scenario, "--offline --format json"), capture_output=True)
    if not done.stdout:
        raise SystemExit(f"{scenario['source']}: {done.stderr}")
    findings = [each for each in json.loads(done.stdout)["findings"] if each["check"] not in rig.NOT_SIMULATED]
    return [each for each in findings if each["status"] in ("warn", "fail")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    folder = options.folder.resolve()
    reports = {name: each for name, each in rig.load(REPORTS).items() if "source" in each}
    names = options.names or list(reports)
    jobs = [with_real_sources(job, folder) for name in names for job in (reports[name], cured(reports[name]))]

    caught = noisy = 0
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(alarms, jobs)
        for name in names:
            broken, healthy = next(results), next(results)
            found = any(re.search(reports[name]["cause"], json.dumps(each), re.IGNORECASE) for each in broken)
            caught += found
            noisy += bool(healthy)
            print(name, "caught" if found else "missed", flush=True)
            for label, findings in (("job", broken), ("twin", healthy)):
                for each in findings:
                    print(f"  {label}: {each['status']} {each['check']}: {each['summary']}")
    print(f"{caught} of {len(names)} caught; {noisy} cured twins get an alarm")


if __name__ == "__main__":
    main()
