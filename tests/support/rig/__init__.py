"""Runs preflight on simulated GPU machines. README.md describes the scenario files."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

HERE = Path(__file__).resolve().parent
SCENARIOS = HERE.parents[1] / "scenarios"
PROGRAM = str(Path(sys.executable).with_name("preflight"))
NAMESPACES = ["unshare", "--mount", "--net", "--pid", "--uts", "--ipc", "--kill-child", "--mount-proc"]
Scenario = dict[str, Any]
NOT_SIMULATED = {"cpu"}
PATIENCE = 90


@cache
def obstacle() -> str | None:
    """Why the rig can't run here, if it can't."""
    if os.geteuid():
        return "the rig needs root"
    if missing := [name for name in ("gcc", "ip", "nsenter", "setpriv", "unshare") if not shutil.which(name)]:
        return f"the rig needs {', '.join(missing)}"
    refusal = subprocess.run([*NAMESPACES, "true"], capture_output=True, text=True).stderr
    return f"the rig needs namespaces: {refusal.strip()}" if refusal else None


def load(file: Path) -> dict[str, Scenario]:
    """A scenario starts from the one that its `like` names, in this file or in machines.toml."""
    own = tomllib.loads(file.read_text())
    return {name: resolve(scenario, own) for name, scenario in own.items()}


def resolve(scenario: Scenario, beside: dict[str, Scenario] | None = None) -> Scenario:
    """Fill in what a scenario inherits, as in `resolve({"like": "a100-node", "shm": "64MiB"})`."""
    if "like" not in scenario:
        return scenario
    base = resolve((machines() | (beside or {}))[scenario["like"]], beside)
    base = {key: value for key, value in base.items() if key != "expect"}
    merged = {key: base.get(key, {}) | scenario.get(key, {}) for key in ("files", "env", "stack")}
    return base | scenario | merged


@cache
def machines() -> dict[str, Scenario]:
    return tomllib.loads((HERE / "machines.toml").read_text())


def cases_of(files: Iterable[Path]) -> dict[str, Scenario]:
    """The scenarios that expect something, by "file/name"."""
    return {f"{file.stem}/{name}": each for file in files for name, each in load(file).items() if "expect" in each}


def enter(scenario: Scenario, line: str, program: str = PROGRAM, **options: Any) -> subprocess.CompletedProcess[str]:
    """Build the scenario's machine and run a shell line on it. `options` are those of `subprocess.run`."""
    order = json.dumps({"scenario": scenario, "line": line, "program": program})
    command = ["setpriv", "--pdeathsig", "KILL", *NAMESPACES, sys.executable, "-B", str(HERE / "machine.py")]
    return subprocess.run(command, env=os.environ | {"RIG_ORDER": order}, text=True, **options)


def report_faults(expect: Scenario, done: subprocess.CompletedProcess[str]) -> list[str]:
    try:
        report = json.loads(done.stdout)
        findings = [finding for finding in report["findings"] if finding["check"] not in NOT_SIMULATED]
        loud = [finding for finding in findings if finding["status"] in ("fail", "warn")]
        verdict = report["verdict"]
    except (ValueError, KeyError, TypeError):
        return [f"no report (exit {done.returncode}): {done.stderr.strip()[-200:]}"]

    job = report.get("job") or {}
    faults = [
        f"job.{key} is {job.get(key)!r}, not {value!r}"
        for key, value in expect.get("job", {}).items()
        if job.get(key) != value
    ]
    if expect.keys() == {"job"}:
        return faults

    def having(*statuses: str) -> set[str]:
        return {finding["check"] for finding in findings if finding["status"] in statuses}

    fail, warn, flag, clean, free = (set(expect.get(key, [])) for key in ("fail", "warn", "flag", "pass", "any"))
    raised = having("fail", "warn")
    faults += [f"{check} should fail" for check in fail - having("fail")]
    faults += [f"{check} should warn" for check in warn - having("warn")]
    faults += [f"{check} should warn or fail" for check in flag - raised]
    faults += [f"{check} should pass" for check in clean - (having("pass") - raised - having("unknown"))]
    faults += [f"{check} should be unknown" for check in set(expect.get("unknown", [])) - having("unknown")]
    faults += [f"false stop by {check}" for check in having("fail") - fail - flag - free]
    if not fail | warn | flag:
        faults += [f"needless warning by {check}" for check in having("warn") - free - set(expect.get("may_warn", []))]
    faults += [f"{finding['check']} offers no fix" for finding in loud if not finding.get("fix")]
    said = "\n".join(
        text
        for finding in loud
        for key, text in finding.items()
        if isinstance(text, str) and key not in ("check", "status", "fault")
    )
    faults += [f"does not say /{words}/" for words in expect.get("says", []) if not re.search(words, said, re.I)]
    faults += [f"says /{words}/" for words in expect.get("never", []) if re.search(words, said)]
    if (verdict == "fail") != bool(having("fail")):
        faults.append(f"verdict {verdict}")
    if done.returncode != (1 if having("fail") else 0):
        faults.append(f"exit {done.returncode}")
    return faults


def shell_faults(expect: Scenario, done: subprocess.CompletedProcess[str]) -> list[str]:
    output = done.stdout + done.stderr
    faults = [f"exit {done.returncode}, not {expect['exit']}"] if done.returncode != expect["exit"] else []
    faults += [f"does not say /{words}/" for words in expect.get("says", []) if not re.search(words, output, re.I)]
    return faults + [f"says /{words}/" for words in [*expect.get("never", []), "Traceback"] if re.search(words, output)]


def line_of(scenario: Scenario, options: str) -> str:
    command = scenario.get("command")
    return scenario.get("shell") or f"preflight check {options}" + (f" -- {command}" if command else "")


def judge(scenario: Scenario, program: str = PROGRAM) -> list[str]:
    """How the program falls short of what the scenario expects."""
    try:
        done = enter(
            scenario,
            line_of(scenario, "--format json"),
            program,
            capture_output=True,
            timeout=PATIENCE,
            stdin=subprocess.DEVNULL,
        )
    except subprocess.TimeoutExpired:
        return [f"no answer in {PATIENCE} s"]
    return (shell_faults if "shell" in scenario else report_faults)(scenario["expect"], done)
