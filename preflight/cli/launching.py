"""Becomes the user's command, leaving no trace of ourselves."""

import errno
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from preflight.cli.console import complain
from preflight.cli.exits import Exit
from preflight.cli.supervision import flush, hand_back
from preflight.job.command import split_assignments
from preflight.system.child import end_children
from preflight.system.inheritance import callers_dispositions


def inherited_environment() -> dict[str, str]:
    """As our caller gave it: in the C locale Python adds LC_CTYPE, and a plugin may have changed more."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = os.fsdecode(file.read()).split("\0")
    except OSError:
        return dict(os.environ)
    return dict(entry.split("=", 1) for entry in entries if "=" in entry[1:] and entry[0] != "=")


def program_and_environment(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    assigned, rest = split_assignments(words)
    return rest, inherited_environment() | assigned


def disabled() -> bool:
    return os.environ.get("PREFLIGHT_DISABLE", "").lower() not in ("", "0", "false", "no", "off")


def refuse_unless_runnable(words: Sequence[str], env: Mapping[str, str]) -> None:
    """Exit as env(1) would."""
    name = words[0]
    paths = [name] if "/" in name else [os.path.join(folder, name) for folder in os.get_exec_path(dict(env))]
    if any(os.access(path, os.X_OK, effective_ids=True) and not os.path.isdir(path) for path in paths):
        return
    if name and any(map(os.path.exists, paths)):
        complain(f"{name}: permission denied. Name its interpreter first, or make it executable.")
        sys.exit(Exit.CANNOT_RUN)
    complain(
        f"{name}: command not found." + (" Give the command as separate words, without quotes." if " " in name else "")
    )
    sys.exit(Exit.NOT_FOUND)


def become(words: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    hand_back("become", list(words), dict(env))
    end_children()
    flush()
    if callable(signal.getsignal(signal.SIGINT)):  # a Ctrl-C that Python only noted would be lost in the exec
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    for number, disposition in callers_dispositions().items():
        signal.signal(number, disposition)
    try:
        try:
            os.execvpe(words[0], list(words), env)
        except OSError as error:
            if error.errno != errno.ENOEXEC:  # a script with no #! line, which shells give to sh
                raise
            os.execve("/bin/sh", ["sh", "-c", '"$0" "$@"', *words], env)
    except OSError as error:
        complain(f"{words[0]}: {error.strerror}")
        sys.exit(Exit.NOT_FOUND if isinstance(error, FileNotFoundError) else Exit.CANNOT_RUN)


def watch(words: Sequence[str], env: Mapping[str, str], predicted: tuple[Any, ...]) -> NoReturn:
    hand_back("watch", list(words), dict(env), tuple(predicted))
    from preflight.run.watch import watch
    from preflight.run.watch.prediction import Predicted

    sys.exit(watch(words, env, Predicted(*predicted)))


def intercept(words: Sequence[str], env: Mapping[str, str], flags: list[str]) -> NoReturn:
    hand_back("intercept", list(words), dict(env), flags)
    from preflight.run.intercept import intercept

    sys.exit(intercept(words, env, flags))
