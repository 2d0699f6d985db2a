"""The command line: one module per command, of which only the one that is used is loaded."""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

COMMANDS = ("check", "run", "fit", "explain", "clean", "snapshot", "compare", "fleet", "list")
SUPERVISED = ("check", "run", "fit", "snapshot")


def main() -> NoReturn:
    gc.set_threshold(200_000)  # start-up makes many objects and frees few
    arguments = sys.argv[1:]
    name = arguments.pop(0) if arguments and arguments[0] in COMMANDS else ""
    try:
        if name in SUPERVISED:
            _supervised(name, arguments)
        _dispatch(name, arguments)
    except KeyboardInterrupt:  # die of the signal itself, so that a shell's loop stops too
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        from preflight.child import end_children

        end_children()
        os.kill(os.getpid(), signal.SIGINT)
        raise


def _supervised(name: str, arguments: Sequence[str]) -> None:
    """Returns only where the command must run in this very process."""
    from preflight.cli import launching, supervision, trouble

    if name == "run" and launching.disabled():
        trouble.launch_unchecked(arguments)
    try:
        kind, *details = supervision.supervise(lambda: _dispatch(name, arguments), trouble.patience(arguments))
    except supervision.Lost as lost:
        trouble.after_a_bug(str(lost), name, arguments)
    if kind == "exit":
        os._exit(details[0])
    if kind == "interrupted":
        raise KeyboardInterrupt
    if kind == "launch":
        launching.become(*details)


def _dispatch(name: str, arguments: Sequence[str]) -> NoReturn:
    try:
        module = importlib.import_module(f"{__name__}.{name or 'overview'}")
        sys.exit((module.app if name else module).main(arguments))
    except Exception as error:
        from preflight.cli import trouble
        from preflight.settings import Misuse

        if isinstance(error, Misuse):
            trouble.after_misuse(str(error), name, arguments)
        trouble.after_a_bug(f"internal error: {type(error).__name__}: {error}", name, arguments)
