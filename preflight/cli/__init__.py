"""The command line: one module per command, of which only the one that is used is loaded."""

import gc
import os
import signal
import sys
from typing import NoReturn

COMMANDS = ("check", "run", "fit", "explain", "clean", "snapshot", "compare", "fleet", "list")


def main() -> NoReturn:
    """Run the command that `sys.argv` names."""
    gc.set_threshold(200_000)  # start-up makes many objects and frees few
    arguments = sys.argv[1:]
    command = ""
    if arguments and arguments[0] in COMMANDS:
        command = arguments.pop(0)
    try:
        _heed_sigterm_as_first_process()
        # Loaded only now, so that an early Ctrl-C shows no traceback.
        from preflight.cli.dispatch import start

        start(command, arguments)
    except KeyboardInterrupt:
        _die_of_sigint()


def _heed_sigterm_as_first_process() -> None:
    """Install a handler, without which the kernel drops the signal for a container's first process."""
    if os.getpid() == 1 and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))


def _die_of_sigint() -> NoReturn:
    """End by the signal itself, so that a shell's loop stops too."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if child := sys.modules.get("preflight.system.child"):
        child.end_children()
    os.kill(os.getpid(), signal.SIGINT)
    os._exit(128 + signal.SIGINT)  # a container's first process survives that
