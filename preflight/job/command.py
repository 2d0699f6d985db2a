"""Splits a command line at the wrappers that stand before the launcher. It reads no file."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from preflight.facts.command import Command, Runner
from preflight.facts.request import Environ
from preflight.job.assignments import split_assignments
from preflight.job.frameworks.descriptors import FRAMEWORK_COMMANDS, FRAMEWORKS
from preflight.job.launchers import BY_COMMAND, MAIN_COMMANDS
from preflight.job.launchers.python import PYTHON

ELSEWHERE = ("srun", "sbatch", "salloc", "qsub", "bsub", "ssh", "pdsh", "docker", "podman", "apptainer", "singularity",
             "enroot", "kubectl", "sudo")  # fmt: skip


class Wrapper(NamedTuple):
    """A program that runs the rest of the line on this machine."""

    valued: tuple[str, ...] = ()  # its flags that take a value
    operands: int = 0  # how many other arguments stand before the command
    chdir: tuple[str, ...] = ()  # its flags that change the working folder
    chooses_python: bool = False


UV_FLAGS = (
    "-p", "--python", "--project", "--directory", "--with", "-w", "--with-editable", "--with-requirements",
    "--extra", "--no-extra", "--group", "--no-group", "--only-group", "--package", "--env-file", "--index",
    "--default-index", "--index-url", "-i", "--extra-index-url", "--index-strategy", "--find-links", "-f",
    "--cache-dir", "--config-file", "--link-mode", "--prerelease", "--resolution", "--exclude-newer",
    "--python-preference", "--color", "-P", "--upgrade-package", "--reinstall-package", "--refresh-package",
)  # fmt: skip
NUMACTL_FLAGS = (
    "-i", "--interleave", "-w", "--weighted-interleave", "-p", "--preferred", "-P", "--preferred-many", "-m",
    "--membind", "-N", "--cpunodebind", "-C", "--physcpubind",
)  # fmt: skip
CONDA = Wrapper(
    ("-n", "--name", "-p", "--prefix", "--cwd", "-r", "--root-prefix"), chdir=("--cwd",), chooses_python=True
)
WRAPPERS = {
    "env": Wrapper(("-u", "--unset", "-C", "--chdir"), chdir=("-C", "--chdir")),
    "exec": Wrapper(("-a",)),
    "nohup": Wrapper(),
    "setsid": Wrapper(),
    "time": Wrapper(("-f", "--format", "-o", "--output")),
    "timeout": Wrapper(("-s", "--signal", "-k", "--kill-after"), operands=1),
    "nice": Wrapper(("-n", "--adjustment")),
    "ionice": Wrapper(("-c", "--class", "-n", "--classdata")),
    "stdbuf": Wrapper(("-i", "-o", "-e", "--input", "--output", "--error")),
    "taskset": Wrapper(operands=1),
    "numactl": Wrapper(NUMACTL_FLAGS),
    "uv run": Wrapper(UV_FLAGS, chdir=("--directory",), chooses_python=True),
    "conda run": CONDA,
    "mamba run": CONDA,
    "micromamba run": CONDA,
    "poetry run": Wrapper(("-C", "--directory", "-P", "--project"), chooses_python=True),
    "pixi run": Wrapper(("-e", "--environment", "--manifest-path"), chooses_python=True),
}
NAMING_FLAG = re.compile(r"-[A-Za-z]|--[\w-]*name")  # as in `srun -J python` and `docker run --name torchrun`
Flags = list[tuple[str, str]]  # each with its value


def is_launcher(word: str) -> bool:
    """Whether a word names a launcher, a framework's command or Python."""
    name = os.path.basename(word)
    return name in MAIN_COMMANDS or name in FRAMEWORK_COMMANDS or bool(PYTHON.match(name))


def package_of(name: str) -> str | None:
    """The package that installs a launcher's or a framework's command."""
    if name in BY_COMMAND:
        return BY_COMMAND[name].package
    for framework in FRAMEWORKS.values():
        if name in framework.commands:
            return framework.package
    return None


def read_command(argv: Sequence[str], env: Mapping[str, str], cwd: Path) -> tuple[Command, Environ]:
    """Find the launcher behind its wrappers, and the variables and the folder that they give it."""
    variables, rest = dict(env), list(argv)
    wrappers: list[str] = []
    runner = elsewhere = None
    while True:
        assigned, rest = split_assignments(rest)
        variables |= assigned
        if not rest:
            break
        name = os.path.basename(rest[0])
        if name in ELSEWHERE:
            elsewhere = elsewhere or name
            wrappers.append(name)
            rest = _from_launcher(rest)
            continue

        key = name if name in WRAPPERS else " ".join([name, *rest[1:2]])
        wrapper = WRAPPERS.get(key)
        if wrapper is None:
            break
        flags, after = _split_flags(rest[len(key.split()) :], wrapper)
        options = dict(flags)
        splits_a_string = name == "env" and ("-S" in options or "--split-string" in options)
        if not after or splits_a_string:
            break
        wrappers.append(name)
        rest = after
        cwd = _working_folder(cwd, wrapper, flags)
        if name == "env":
            variables = _left_by_env(variables, flags)
        if wrapper.chooses_python:
            runner = Runner(tool=name, options=options)

    command = Command(
        words=tuple(argv), start=len(argv) - len(rest), wrappers=tuple(wrappers), elsewhere=elsewhere, runner=runner
    )
    home = Path(variables.get("HOME") or os.path.expanduser("~"))
    return command, Environ(variables=variables, cwd=cwd, home=home)


def _from_launcher(argv: list[str]) -> list[str]:
    """Skip a wrapper whose flags we don't know, up to the likeliest launcher. Empty if there is none."""
    places = [index for index, word in enumerate(argv) if is_launcher(word)]
    if not places:
        return []
    for index in places:
        if not NAMING_FLAG.fullmatch(argv[index - 1]):
            return argv[index:]
    return argv[places[0] :]


def _split_flags(argv: list[str], wrapper: Wrapper) -> tuple[Flags, list[str]]:
    """Split a wrapper's own flags from the command that it runs."""
    flags, rest = [], list(argv)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        flag, equals, value = word.partition("=")
        if word[:2] in wrapper.valued and word[2:]:
            flag, value = word[:2], word[2:]
        elif flag in wrapper.valued and not equals and rest:
            value = rest.pop(0)
        flags.append((flag, value))
    return flags, rest[wrapper.operands :]


def _working_folder(cwd: Path, wrapper: Wrapper, flags: Flags) -> Path:
    folders = [value for flag, value in flags if flag in wrapper.chdir]
    return cwd / folders[-1] if folders else cwd


def _left_by_env(variables: Mapping[str, str], flags: Flags) -> dict[str, str]:
    """The variables that env(1) hands on."""
    if any(flag in ("-i", "-", "--ignore-environment") for flag, _ in flags):
        return {}
    unset = {value for flag, value in flags if flag in ("-u", "--unset")}
    return {name: value for name, value in variables.items() if name not in unset}
