"""The command line: one module per command, of which only the one that is used is loaded."""

import gc
import importlib
import itertools
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from preflight.cli.exits import Exit

COMMANDS = ("check", "run", "fit", "explain", "clean", "snapshot", "compare", "fleet", "list")
USAGE_ERROR = 2  # typer's


def main() -> NoReturn:
    gc.freeze()
    gc.set_threshold(50_000)  # start-up makes many objects and frees few
    arguments = sys.argv[1:]
    name = arguments[0] if arguments else ""
    if (
        name == "run"
        and "--" in arguments
        and os.environ.get("PREFLIGHT_DISABLE", "0").lower() not in ("", "0", "false")
    ):
        _launch_unchecked(arguments)
    try:
        _dispatch(name, arguments)
    except KeyboardInterrupt:
        _die_of_interrupt()
    except Exception as error:
        _after_trouble(error, name, arguments)


def _dispatch(name: str, arguments: Sequence[str]) -> NoReturn:
    import typer

    module = importlib.import_module(f"{__name__}.{name if name in COMMANDS else 'overview'}")
    try:
        code = typer.main.get_command(module.app).main(
            [*arguments[name in COMMANDS :]],
            prog_name=f"preflight {name}" if name in COMMANDS else "preflight",
            standalone_mode=False,
        )
    except typer.Abort:
        raise KeyboardInterrupt from None
    if code == Exit.INTERRUPTED:
        raise KeyboardInterrupt
    sys.exit(code or Exit.OK)


def _die_of_interrupt() -> NoReturn:
    """By the signal itself, so that a shell's loop stops too."""
    from preflight.child import end_children

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    end_children()
    os.kill(os.getpid(), signal.SIGINT)
    sys.exit(Exit.INTERRUPTED)


def _after_trouble(error: Exception, name: str, arguments: Sequence[str]) -> NoReturn:
    """Misuse, or a bug of ours."""
    from preflight.cli.console import complain, emit
    from preflight.settings import Misuse
    from preflight.text import printable

    usage = getattr(error, "exit_code", None) == USAGE_ERROR and hasattr(error, "format_message")
    misuse = usage or isinstance(error, Misuse)
    message = error.format_message() if usage else str(error)  # type: ignore[attr-defined]
    message = message if misuse else f"internal error, so nothing was checked: {type(error).__name__}: {message}"
    complain(message)
    lenient = _asked("fault", "node", arguments) or not misuse
    if name == "run":
        if lenient and "--" in arguments:
            _launch_unchecked(arguments)
        sys.exit(Exit.STOPPED)
    if _asked("format", "nagios", arguments):
        emit(f"PREFLIGHT UNKNOWN - {printable(message).replace('|', '/')}\n")
        sys.exit(Exit.OK if _asked("fault", "node", arguments) else Exit.NAGIOS_UNKNOWN)
    sys.exit(Exit.OK if lenient and (misuse or name == "check") else Exit.MISUSE)


def _asked(name: str, value: str, arguments: Sequence[str]) -> bool:
    """Whether an option was given, when the options as a whole can't be read."""
    from preflight.settings.files import mentions

    ours = arguments[: arguments.index("--")] if "--" in arguments else arguments
    words = [part for word in ours for part in word.split("=", 1)]
    typed = [following for word, following in itertools.pairwise(words) if word == f"--{name}"]
    given = typed[-1] if typed else os.environ.get(f"PREFLIGHT_{name.upper()}")
    return given.lower() == value if given else mentions(name, value)


def _launch_unchecked(arguments: Sequence[str]) -> None:
    from preflight.cli.launching import become, program_and_environment

    start = 1 if not arguments[1].startswith("-") else arguments.index("--") + 1
    words, env = program_and_environment(arguments[start:])
    if words:
        become(words, env)
