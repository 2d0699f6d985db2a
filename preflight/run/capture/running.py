"""Runs a script in the sandbox among the stand-ins, and reads what they logged."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from preflight.core.text import MiB
from preflight.facts.gpus import Gpu
from preflight.run import intercept
from preflight.run.capture import stand_ins
from preflight.run.intercept.hook.sitecustomize import unhooked
from preflight.system.files import read_if_possible
from preflight.system.sandbox import Sandbox

FIRST, LAST, BASH_ENV = "bin", "last", "bash_env"  # in the scratch folder
OUTPUT_READ = 1 << 16  # bytes, from the end
STAND_IN = """#!{python} -IS
import sys
sys.path[:] = {path!r}
sys.dont_write_bytecode = True
from preflight.run.capture.stand_ins import main
sys.exit(main({scratch!r}))
"""
# Functions go before any PATH that the script sets. Of the failures, those inside conda and the like don't count.
SHELL_SETUP = """
case :$PATH: in *:{first}:*) ;; *) PATH={first}:$PATH:{last} ;; esac
{functions}
[[ ! -e {own} ]] || . {own}
set -E
trap '[[ ${{BASH_SOURCE[0]-$0}} != "$0" ]] || echo "failed $LINENO $0" >> "{log}"' ERR
"""
# A launch that the script's last line put in the background needs a moment more.
THEN_LINGER = """log=$1; shift; "$@"; code=$?
for _ in 1 2 3 4 5; do [ $code != 0 ] || grep -qs '"launch"' "$log" || /bin/sleep 0.2; done; exit $code"""
REFUSED = re.compile("Permission denied|Operation not permitted|Read-only file system|Network is unreachable")
# Under `set -e`, a `source` of a missing file ends bash without its trap.
ENDS_BASH = re.compile(r"(\S+): line ([0-9]+): .*: No such file or directory")
FAILURE_IN_SH = re.compile(r"(?m)^(\S+): ([0-9]+): (.*: not found|\.: .*)$")


class Failure(NamedTuple):
    """A line of a script that ended with an error."""

    script: str
    line: int
    after_a_guess: bool = False


class CapturedLaunch(NamedTuple):
    """A launch as the script made it."""

    argv: list[str]
    env: dict[str, str]
    cwd: Path
    states: dict[str, str]  # of the paths that it names; see `files.py`
    copies: dict[str, str]  # of the configs that the script had written
    step: int | None  # which srun made it
    srun: list[str]  # that one's arguments
    failures: tuple[Failure, ...]  # before it
    guesses: tuple[str, ...]  # before it


@dataclass
class Outcome:
    """What came of running a script."""

    code: int | None  # None where it was stopped at the deadline
    last_words: str
    launches: list[CapturedLaunch] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    guesses: list[str] = field(default_factory=list)
    reaches_other_nodes: bool = False  # by other means than an srun that we followed


def run_script(
    sandbox: Sandbox, argv: Sequence[str], env: Mapping[str, str], order: Mapping[str, Any], timeout: float
) -> Outcome:
    """Run the script to its end or the deadline. `order` holds the gpus, the allocation and the node."""
    scratch = sandbox.scratch
    commands = intercept.commands_to_check()
    names = [*stand_ins.EVERYWHERE, *(name for name in commands if "." not in name)]
    if order["allocation"]:
        names += stand_ins.IN_A_JOB
    if not sandbox.protection.writes_vanish:
        names += stand_ins.WHERE_WRITES_FAIL
    _write_stand_ins(scratch, names)
    _write_shell_setup(scratch, [name for name in names if name not in commands], env)
    log = scratch / stand_ins.LOG
    log.touch()
    inside = {
        **env,
        "PATH": f"{scratch / FIRST}:{env.get('PATH', os.defpath)}:{scratch / LAST}",
        "BASH_ENV": str(scratch / BASH_ENV),
    }
    inside = intercept.with_hook(argv, inside, str(scratch / "hook"), stand_ins=str(scratch / FIRST))
    (scratch / stand_ins.ORDER).write_text(json.dumps({**order, "commands": commands}))

    sandbox.start(["/bin/bash", "-p", "-c", THEN_LINGER, "bash", log, *argv], inside)
    code = sandbox.wait(timeout)
    sandbox.kill()
    output = _tail(sandbox.output)
    said = [line for line in output.splitlines() if line.strip() and not line.startswith("+")]  # + is from set -x
    outcome = Outcome(code, last_words="".join(said[-1:]))
    if sandbox.refused or sandbox.overflowed or REFUSED.search(output):
        outcome.guesses.append("the sandbox refused some of what the script did")
    for script, number, _ in FAILURE_IN_SH.findall(output):
        outcome.failures.append(Failure(script, int(number), bool(outcome.guesses)))
    with open(log, errors="replace") as lines:
        for line in lines:
            _take_in(line, outcome, scratch, env)
    if code and (ending := ENDS_BASH.fullmatch(outcome.last_words)):
        outcome.failures.append(Failure(ending[1], int(ending[2]), bool(outcome.guesses)))
    return outcome


def describe_gpus(gpus: Sequence[Gpu]) -> list[dict[str, str]]:
    """Give each GPU's known fields by the names of nvidia-smi's queries."""
    described = []
    for gpu in gpus:
        fields = {"index": str(gpu.index), "name": gpu.name or "GPU", "uuid": gpu.uuid, "count": str(len(gpus))}
        if gpu.total is not None and gpu.free is not None:
            amounts = {"total": gpu.total, "free": gpu.free, "used": gpu.total - gpu.free}
            fields |= {f"memory.{name}": f"{amount // MiB} MiB" for name, amount in amounts.items()}
        if gpu.capability:
            fields["compute_cap"] = ".".join(map(str, gpu.capability))
        described.append(fields)
    return described


def _write_stand_ins(scratch: Path, names: Sequence[str]) -> None:
    python = scratch / "python"  # a #! line can't hold a path with spaces
    python.symlink_to(os.path.realpath(sys.executable))
    root = str(Path(intercept.__file__).parents[3])
    program = STAND_IN.format(python=python, path=[root, *map(os.path.abspath, sys.path)], scratch=str(scratch))
    for name in names:
        path = scratch / (LAST if name in stand_ins.LAST_ON_PATH else FIRST) / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(program)
        path.chmod(0o700)


def _write_shell_setup(scratch: Path, names: Sequence[str], env: Mapping[str, str]) -> None:
    functions = []
    for name in names:
        if name in stand_ins.LAST_ON_PATH:
            continue
        by_path = shutil.which(name, path=env.get("PATH"))
        for spelling in (name, by_path or ""):
            if re.fullmatch(r"[\w./-]+", spelling):
                functions.append(f'function {spelling} {{ {shlex.quote(str(scratch / FIRST / name))} "$@"; }}')
    setup = SHELL_SETUP.format(
        first=shlex.quote(str(scratch / FIRST)),
        last=shlex.quote(str(scratch / LAST)),
        functions="\n".join(functions),
        own=shlex.quote(env.get("BASH_ENV", "")),
        log=scratch / stand_ins.LOG,
    )
    (scratch / BASH_ENV).write_text(setup)


def _tail(path: Path) -> str:
    with open(path, "rb") as file:
        file.seek(max(path.stat().st_size - OUTPUT_READ, 0))
        return file.read(OUTPUT_READ).decode(errors="replace")


def _take_in(line: str, outcome: Outcome, scratch: Path, env: Mapping[str, str]) -> None:
    """Add one line of the log to the outcome."""
    if failure := re.match(r"failed ([0-9]+) (.*)", line):
        outcome.failures.append(Failure(failure[2], int(failure[1]), bool(outcome.guesses)))
        return
    try:
        entry = json.loads(line)
    except ValueError:  # cut off at the deadline
        return
    if entry["kind"] == "remote":
        outcome.reaches_other_nodes = True
    elif entry["kind"] == "guess":
        outcome.guesses.append(entry["what"])
    else:
        step, srun = json.loads(entry["env"].get(stand_ins.STEP, "[null, []]"))
        launch = CapturedLaunch(
            argv=entry["argv"],
            env=_without_stand_ins(entry["env"], scratch, env),
            cwd=Path(entry["cwd"]),
            states=entry["states"],
            copies=entry["copies"],
            step=step,
            srun=srun,
            failures=tuple(outcome.failures),
            guesses=tuple(outcome.guesses),
        )
        outcome.launches.append(launch)


def _without_stand_ins(inside: Mapping[str, str], scratch: Path, outside: Mapping[str, str]) -> dict[str, str]:
    """Give a launch's variables as they would have been."""
    env = unhooked(inside)
    folders = [folder for folder in env.get("PATH", "").split(":") if not folder.startswith(str(scratch))]
    env["PATH"] = ":".join(folders)
    for name in ("BASH_ENV", "TMPDIR"):
        if env.get(name, "").startswith(str(scratch)):
            del env[name]
            if name in outside:
                env[name] = outside[name]
    return env


def line_of(failure: Failure, cwd: Path) -> str:
    """Read the line that failed."""
    lines = read_if_possible(cwd / failure.script).split("\n")
    return lines[failure.line - 1].strip() if 0 < failure.line <= len(lines) else ""
