"""Becomes the user's command, leaving no trace of ourselves."""

import errno
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from preflight.cli.console import complain
from preflight.cli.exits import Exit
from preflight.cli.supervision import flush, hand_back
from preflight.job.assignments import split_assignments
from preflight.system.child import end_children
from preflight.system.inheritance import callers_dispositions


def inherited_environment() -> dict[str, str]:
    """Return the variables as our caller gave them: in the C locale Python adds LC_CTYPE, and plugins may add more."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = os.fsdecode(file.read()).split("\0")
    except OSError:
        return dict(os.environ)
    variables = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if name and equals:
            variables[name] = value
    return variables


def program_and_environment(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Split leading NAME=value words off a command, and add them to the inherited variables."""
    assigned, rest = split_assignments(argv)
    return rest, inherited_environment() | assigned


def disabled() -> bool:
    """Tell whether PREFLIGHT_DISABLE asks for a launch without a check."""
    return os.environ.get("PREFLIGHT_DISABLE", "").lower() not in ("", "0", "false", "no", "off")


def refuse_unless_runnable(argv: Sequence[str], env: Mapping[str, str]) -> None:
    """Exit as env(1) would if the program is missing or not executable."""
    name = argv[0]
    if "/" in name:
        paths = [name]
    else:
        paths = [os.path.join(folder, name) for folder in os.get_exec_path(dict(env))]
    if any(os.access(path, os.X_OK, effective_ids=True) and not os.path.isdir(path) for path in paths):
        return
    if name and any(map(os.path.exists, paths)):
        complain(f"{name}: permission denied. Name its interpreter first, or make it executable.")
        sys.exit(Exit.CANNOT_RUN)
    message = f"{name}: command not found."
    if " " in name:
        message += " Give the command as separate words, without quotes."
    complain(message)
    sys.exit(Exit.NOT_FOUND)


def become(argv: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Replace our first process with the job."""
    hand_back("become", list(argv), dict(env))
    end_children()
    flush()
    if callable(signal.getsignal(signal.SIGINT)):  # a Ctrl-C that Python only noted would be lost in the exec
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    for number, disposition in callers_dispositions().items():
        signal.signal(number, disposition)
    try:
        _exec(argv, env)
    except OSError as error:
        complain(f"{argv[0]}: {error.strerror}")
        if isinstance(error, FileNotFoundError):
            sys.exit(Exit.NOT_FOUND)
        sys.exit(Exit.CANNOT_RUN)


def _exec(argv: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    try:
        os.execvpe(argv[0], list(argv), env)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    os.execve("/bin/sh", ["sh", "-c", '"$0" "$@"', *argv], env)  # a script with no #! line, which shells give to sh


def watch(argv: Sequence[str], env: Mapping[str, str], predicted: tuple[Any, ...]) -> NoReturn:
    """Start the job from our first process, and stay beside it."""
    hand_back("watch", list(argv), dict(env), tuple(predicted))
    from preflight.run.watch import watch
    from preflight.run.watch.prediction import Predicted

    sys.exit(watch(argv, env, Predicted(*predicted)))


def intercept(argv: Sequence[str], env: Mapping[str, str], flags: list[str]) -> NoReturn:
    """Run a shell script from our first process, and check each launcher that it calls."""
    hand_back("intercept", list(argv), dict(env), flags)
    from preflight.run.intercept import intercept

    sys.exit(intercept(argv, env, flags))


# By the name under which the worker hands each back.
WAYS_TO_LAUNCH: dict[str, Callable[..., NoReturn]] = {"become": become, "watch": watch, "intercept": intercept}
