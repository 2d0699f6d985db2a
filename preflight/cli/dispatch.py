"""Takes a command line to its command, in a supervised worker where one is needed."""

import contextlib
import importlib
import os
import sys
from typing import NoReturn

from preflight.cli import fallback, launching, supervision
from preflight.cli.line import Invocation, read_line
from preflight.cli.supervision import Message, WorkerLost, supervise
from preflight.settings import Misuse

SUPERVISED = ("check", "run", "fit", "snapshot", "list")
PORTABLE = ("fit", "explain")  # the others need Linux
ON_LINUX = sys.platform.startswith("linux")


def start(command: str, arguments: list[str]) -> NoReturn:
    """Carry out one of our commands, or with an empty `command` show the overview."""
    line = read_line(command, arguments)
    if command == "run" and launching.disabled():
        fallback.launch_unchecked(line)
    if not ON_LINUX:  # no worker: after a fork, the system libraries of macOS may crash
        _refuse_unless_portable(line)
    elif command in SUPERVISED:
        _run_supervised(line)
    _run_here(line)


def _refuse_unless_portable(line: Invocation) -> None:
    """Exit as for misuse if this command needs Linux. Its help is still shown."""
    asks_for_help = list(line.arguments) in (["-h"], ["--help"])
    if not line.command or line.command in PORTABLE or asks_for_help:
        return
    advice = "run it on the job's machine. Here, `preflight fit` and `preflight explain` work."
    fallback.after_misuse(f"{line.command} needs Linux: {advice}", line)


def _run_supervised(line: Invocation) -> None:
    """Run the command in a worker, and do what that leaves to us. Returns only where no worker can be had."""
    if line.command == "run":
        from preflight.system import port_claim

        port_claim.prepare()
    try:
        message = supervise(lambda: _run_here(line), fallback.first_timeout(line))
    except WorkerLost as lost:
        message = _recover(lost, line)
    if message is None:
        return
    kind, *details = message
    if kind == "exit":
        os._exit(details[0])
    port_claim.hand_to_job()  # only `run` leaves more than an exit to us
    launching.WAYS_TO_LAUNCH[kind](*details)


def _recover(lost: WorkerLost, line: Invocation) -> Message:
    """Check again without other people's plugins, or else say what happened. Either may hang in its turn."""

    def work() -> NoReturn:
        was_checking = "argv" in supervision.noted and "verdict" not in supervision.noted
        if was_checking:
            from preflight import catalog

            if catalog.leave_plugins_out(f"left out: with plugins, {lost.event}"):
                supervision.allow(fallback.first_timeout(line))
                _run_here(line)
        supervision.detach_stdio()
        fallback.after_a_bug(str(lost), line)

    with contextlib.suppress(WorkerLost):
        if message := supervise(work, 0):
            return message
    return fallback.after_a_bug(str(lost), line, to_file=False)


def _run_here(line: Invocation) -> NoReturn:
    try:
        sys.exit(_exit_code_of(line))
    except Misuse as error:
        fallback.after_misuse(str(error), line)
    except Exception as error:
        fallback.after_a_bug(f"internal error: {type(error).__name__}: {error}", line)


def _exit_code_of(line: Invocation) -> int:
    if not line.command:
        from preflight.cli import overview

        return overview.main(line.arguments)

    subcommand = importlib.import_module(f"preflight.cli.{line.command}").app
    if subcommand.needs_no_typer(line):
        return int(subcommand.call(line.flags, line.argv))

    from preflight.cli import parser

    return parser.run(parser.build(subcommand), line.arguments, f"preflight {line.command}")
