"""How a command ends after misuse or a bug of ours, when its options as a whole can't be read."""

import itertools
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from preflight.cli.exits import Exit
from preflight.cli.supervision import noted

FIRST_PATIENCE = 10.0  # until the settings have been read


def given(name: str, arguments: Sequence[str]) -> str:
    """An option's value, from the flags, the environment, or the settings files that were read in time."""
    ours = itertools.takewhile(lambda word: word != "--", arguments)
    pairs = itertools.pairwise(part for word in ours for part in word.split("=", 1))
    typed = [value for flag, value in pairs if flag == f"--{name}"]
    key = name.replace("-", "_")
    value = typed[-1] if typed else os.environ.get(f"PREFLIGHT_{key.upper()}") or str(noted.get(key, ""))
    return value if name == "output" else value.strip().lower()


def patience(arguments: Sequence[str]) -> float:
    seconds = re.fullmatch(r"([0-9]*\.?[0-9]+)s?", given("timeout", arguments))
    return float(seconds[1]) if seconds else FIRST_PATIENCE


def launch_unchecked(arguments: Sequence[str]) -> None:
    """Returns if the command can't be told from our own options."""
    from preflight.cli.launching import become, program_and_environment

    start = 0 if arguments and arguments[0][:1] != "-" else arguments.index("--") + 1 if "--" in arguments else None
    words, env = program_and_environment(noted.get("words", () if start is None else arguments[start:]))
    if words:
        become(words, env)


def after_misuse(message: str, name: str, arguments: Sequence[str]) -> NoReturn:
    from preflight.cli.console import complain
    from preflight.settings.files import mentions

    def asked(option: str, value: str) -> bool:
        return typed == value if (typed := given(option, arguments)) else mentions(option, value)

    complain(message)
    if noted.get("verdict"):  # only the report could not be written
        sys.exit(noted["verdict"])
    lenient, nagios = asked("fault", "node"), asked("format", "nagios")
    if name == "run":
        if lenient:
            launch_unchecked(arguments)
        sys.exit(Exit.STOPPED)
    if nagios:
        _report_unknown(message, "nagios", "")
    sys.exit(Exit.OK if lenient else Exit.NAGIOS_UNKNOWN if nagios else Exit.MISUSE)


def after_a_bug(message: str, name: str, arguments: Sequence[str], to_file: bool = True) -> NoReturn:
    """A stop that was already decided stands. Otherwise the whole check is one unknown."""
    from preflight.cli.console import complain

    lenient, format = given("fault", arguments) == "node", given("format", arguments) or "table"
    strict, decided = given("fail-on", arguments) == "unknown" and not lenient, noted.get("verdict")
    if name == "run":
        if decided is not None:
            complain(f"{message}, after the job was found {'not ' * bool(decided)}ready.")
        else:
            complain(f"{message}. " + ("--fail-on unknown stops the job." if strict else "The job starts unchecked."))
        if not (strict if decided is None else decided):
            launch_unchecked(arguments)
        sys.exit(Exit.STOPPED)
    if name != "check":
        complain(message)
        sys.exit(decided or (Exit.OK if lenient else Exit.MISUSE))
    message += ", after the job was found not ready" * bool(decided)
    _report_unknown(message, format, given("output", arguments) if to_file else "")
    sys.exit(decided or (Exit.OK if lenient else Exit.NAGIOS_UNKNOWN if format == "nagios" else int(strict)))


def _report_unknown(message: str, format: str, output: str) -> None:
    from preflight.cli.console import complain, emit
    from preflight.core.findings import unknown
    from preflight.core.redaction import redact, secrets_in
    from preflight.report import Report

    message = redact(message, secrets_in(os.environ, sys.argv))
    report = Report(findings=(unknown(message, check="preflight"),), host=os.uname().nodename)
    try:
        emit(report.render(format), output)
    except Exception:  # of the format or the file
        complain(message)
