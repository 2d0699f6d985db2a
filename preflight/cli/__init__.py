"""The command line: one module per command, of which only the one that is used is loaded."""

import contextlib
import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

COMMANDS = ("check", "run", "fit", "explain", "clean", "snapshot", "compare", "fleet", "list")
SUPERVISED = ("check", "run", "fit", "snapshot", "list")
PORTABLE = ("fit", "explain")  # the others need Linux
ON_LINUX = sys.platform.startswith("linux")


def main() -> NoReturn:
    gc.set_threshold(200_000)  # start-up makes many objects and frees few
    arguments = sys.argv[1:]
    name = arguments.pop(0) if arguments and arguments[0] in COMMANDS else ""
    try:
        if os.getpid() == 1 and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:  # the kernel would drop it
            signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
        if not ON_LINUX:  # no worker: after a fork, the system libraries of macOS may crash
            _refuse_unless_portable(name, arguments)
        elif name in SUPERVISED:
            _supervised(name, arguments)
        _dispatch(name, arguments)
    except KeyboardInterrupt:  # die of the signal itself, so that a shell's loop stops too
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if child := sys.modules.get("preflight.system.child"):
            child.end_children()
        os.kill(os.getpid(), signal.SIGINT)
        os._exit(128 + signal.SIGINT)  # a container's first process survives that


def _refuse_unless_portable(name: str, arguments: Sequence[str]) -> None:
    """Exit as for misuse if this command needs Linux. Its help is still shown."""
    if not name or name in PORTABLE or list(arguments) in (["-h"], ["--help"]):
        return
    from preflight.cli import launching, trouble

    if name == "run" and launching.disabled():
        trouble.launch_unchecked(arguments)
    message = f"{name} needs Linux: run it on the job's machine. Here, `preflight fit` and `preflight explain` work."
    trouble.after_misuse(message, name, arguments)


def _supervised(name: str, arguments: Sequence[str]) -> None:
    """Returns only where no worker can be had."""
    from preflight.cli import launching, trouble
    from preflight.cli.supervision import Lost, supervise

    if name == "run" and launching.disabled():
        trouble.launch_unchecked(arguments)
    if name == "run":
        from preflight.system import port_claim

        port_claim.prepare()
    try:
        kind, *details = supervise(lambda: _dispatch(name, arguments), trouble.patience(arguments))
    except Lost as lost:
        kind, *details = _recover(str(lost), name, arguments)
    if kind == "exit":
        os._exit(details[0])
    if name == "run":
        port_claim.hand_to_job()
    if kind != "unsupervised":
        getattr(launching, kind)(*details)


def _recover(reason: str, name: str, arguments: Sequence[str]) -> tuple[Any, ...]:
    """Check again without other people's plugins, or else say what happened. Either may hang in its turn."""
    from preflight.cli import supervision, trouble

    def work() -> NoReturn:
        if "words" in supervision.noted and "verdict" not in supervision.noted:
            from preflight import catalog

            if catalog.leave_plugins_out(f"left out: with plugins, {reason.partition(',')[0]}"):
                _dispatch(name, arguments)
        supervision.seclude()
        trouble.after_a_bug(reason, name, arguments)

    with contextlib.suppress(supervision.Lost):
        if (message := supervision.supervise(work, 0)) != ("unsupervised",):
            return message
    return trouble.after_a_bug(reason, name, arguments, to_file=False)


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
