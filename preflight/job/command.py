"""Splits a command line at the wrappers that stand before the launcher. It reads no file."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from preflight.facts.command import Command, Runner
from preflight.facts.request import Environ
from preflight.job.frameworks.descriptors import FRAMEWORK_COMMANDS
from preflight.job.launchers import MAIN_COMMANDS
from preflight.job.launchers.python import PYTHON

ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=", re.ASCII)
LAUNCHERS = MAIN_COMMANDS
ELSEWHERE = ("srun", "sbatch", "salloc", "qsub", "bsub", "ssh", "pdsh", "docker", "podman", "apptainer", "singularity",
             "enroot", "kubectl", "sudo")  # fmt: skip

_CONDA = "-n --name -p --prefix --cwd -r --root-prefix"
# A wrapper's words: its flags that take a value, and how many operands stand before the command.
WRAPPERS: dict[str, tuple[str, int]] = {
    "env": ("-u --unset -C --chdir", 0),
    "exec": ("-a", 0),
    "nohup": ("", 0),
    "setsid": ("", 0),
    "time": ("-f --format -o --output", 0),
    "timeout": ("-s --signal -k --kill-after", 1),
    "nice": ("-n --adjustment", 0),
    "ionice": ("-c --class -n --classdata", 0),
    "stdbuf": ("-i -o -e --input --output --error", 0),
    "taskset": ("", 1),
    "numactl": (
        "-i --interleave -w --weighted-interleave -p --preferred -P --preferred-many -m --membind -N --cpunodebind "
        "-C --physcpubind",
        0,
    ),
    "uv run": (
        "-p --python --project --directory --with -w --with-editable --with-requirements --extra --no-extra --group "
        "--no-group --only-group --package --env-file --index --default-index --index-url -i --extra-index-url "
        "--index-strategy --find-links -f --cache-dir --config-file --link-mode --prerelease --resolution "
        "--exclude-newer --python-preference --color -P --upgrade-package --reinstall-package --refresh-package",
        0,
    ),
    "conda run": (_CONDA, 0),
    "mamba run": (_CONDA, 0),
    "micromamba run": (_CONDA, 0),
    "poetry run": ("-C --directory -P --project", 0),
    "pixi run": ("-e --environment --manifest-path", 0),
}
_CHDIR: dict[str, tuple[str, ...]] = {
    "env": ("-C", "--chdir"),
    "uv": ("--directory",),
    **dict.fromkeys(("conda", "mamba", "micromamba"), ("--cwd",)),
}


def is_launcher(word: str) -> bool:
    name = os.path.basename(word)
    return name in (*LAUNCHERS, *FRAMEWORK_COMMANDS) or bool(PYTHON.match(name))


def split_assignments(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The leading NAME=value words, and the rest."""
    end = next((index for index, word in enumerate(words) if not ASSIGNMENT.match(word)), len(words))
    return dict(word.partition("=")[::2] for word in words[:end]), list(words[end:])


def read_command(words: Sequence[str], env: Mapping[str, str], cwd: Path) -> tuple[Command, Environ]:
    variables, rest = dict(env), list(words)
    wrappers: list[str] = []
    runner = elsewhere = None
    while True:
        assigned, rest = split_assignments(rest)
        variables |= assigned
        name = os.path.basename(rest[0]) if rest else ""
        if name in ELSEWHERE:
            elsewhere = elsewhere or name
            wrappers.append(name)
            launchers = [index for index, word in enumerate(rest) if is_launcher(word)]
            unflagged = (index for index in launchers if not re.fullmatch(r"-[A-Za-z]|--[\w-]*name", rest[index - 1]))
            rest = rest[next(unflagged, launchers[0] if launchers else len(rest)) :]
            continue
        key = name if name in WRAPPERS else " ".join([name, *rest[1:2]])
        if key not in WRAPPERS:
            break
        flags, after = _flags(rest[len(key.split()) :], *WRAPPERS[key])
        options = dict(flags)
        if not after or (name == "env" and options.keys() & {"-S", "--split-string"}):
            break
        wrappers.append(name)
        rest = after
        cwd /= next((options[flag] for flag in _CHDIR.get(name, ()) if flag in options), "")
        if name == "env":
            gone = {value for flag, value in flags if flag in ("-u", "--unset")}
            cleared = options.keys() & {"-i", "-", "--ignore-environment"}
            variables = {} if cleared else {key: value for key, value in variables.items() if key not in gone}
        elif key.endswith(" run"):
            runner = Runner(tool=name, options=options)
    command = Command(
        words=tuple(words), start=len(words) - len(rest), wrappers=tuple(wrappers), elsewhere=elsewhere, runner=runner
    )
    return command, Environ(variables=variables, cwd=cwd, home=Path(variables.get("HOME") or os.path.expanduser("~")))


def _flags(words: list[str], valued: str, operands: int) -> tuple[list[tuple[str, str]], list[str]]:
    """A wrapper's own flags with their values, and the words after them."""
    flags, rest = [], list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        flag, equals, value = word.partition("=")
        if word[:2] in valued.split() and word[2:]:
            flag, value = word[:2], word[2:]
        elif flag in valued.split() and not equals and rest:
            value = rest.pop(0)
        flags.append((flag, value))
    return flags, rest[operands:]
