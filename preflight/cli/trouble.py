"""How a command ends after misuse or a bug of ours, when its options as a whole can't be read."""

import itertools
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from preflight.cli.exits import Exit

FIRST_PATIENCE = 10.0  # until the settings have been read


def given(name: str, arguments: Sequence[str]) -> str:
    """An option's value, from the flags or the environment."""
    ours = itertools.takewhile(lambda word: word != "--", arguments)
    pairs = itertools.pairwise(part for word in ours for part in word.split("=", 1))
    typed = [value for flag, value in pairs if flag == f"--{name}"]
    return typed[-1] if typed else os.environ.get(f"PREFLIGHT_{name.upper().replace('-', '_')}", "")


def patience(arguments: Sequence[str]) -> float:
    timeout = given("timeout", arguments)
    return float(timeout) if timeout.isascii() and timeout.isdigit() and len(timeout) < 7 else FIRST_PATIENCE


def launch_unchecked(arguments: Sequence[str]) -> None:
    """Returns if the command can't be told from our own options."""
    from preflight.cli.launching import become, program_and_environment

    start = 0 if arguments and arguments[0][:1] != "-" else arguments.index("--") + 1 if "--" in arguments else None
    words, env = program_and_environment(() if start is None else arguments[start:])
    if words:
        become(words, env)


def after_misuse(message: str, name: str, arguments: Sequence[str]) -> NoReturn:
    from preflight.cli.console import complain
    from preflight.settings.files import mentions

    def asked(option: str, value: str) -> bool:
        return typed.lower() == value if (typed := given(option, arguments)) else mentions(option, value)

    complain(message)
    lenient, nagios = asked("fault", "node"), asked("format", "nagios")
    if name == "run":
        if lenient:
            launch_unchecked(arguments)
        sys.exit(Exit.STOPPED)
    if nagios:
        _report_unknown(message, "nagios", "")
    sys.exit(Exit.OK if lenient else Exit.NAGIOS_UNKNOWN if nagios else Exit.MISUSE)


def after_a_bug(message: str, name: str, arguments: Sequence[str]) -> NoReturn:
    from preflight.cli.console import complain

    if name == "run":
        complain(f"{message}. The job starts unchecked.")
        launch_unchecked(arguments)
        sys.exit(Exit.STOPPED)
    lenient, format = given("fault", arguments) == "node", given("format", arguments) or "table"
    if name != "check":
        complain(message)
        sys.exit(Exit.OK if lenient else Exit.MISUSE)
    _report_unknown(message, format, given("output", arguments))
    strict = given("fail-on", arguments) == "unknown"
    sys.exit(Exit.OK if lenient else Exit.NAGIOS_UNKNOWN if format == "nagios" else int(strict))


def _report_unknown(message: str, format: str, output: str) -> None:
    from preflight.cli.console import complain, emit
    from preflight.findings import unknown
    from preflight.redaction import redact
    from preflight.report import Report

    report = Report(findings=(unknown(redact(message), check="preflight"),), host=os.uname().nodename)
    try:
        emit(report.render(format), output)
    except ValueError:  # of the format or the file
        complain(message)
