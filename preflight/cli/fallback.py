"""How a command ends after misuse or a bug of ours, by those of its options that could be read."""

import os
import sys
from typing import Any, NoReturn

from preflight.cli import launching
from preflight.cli.console import complain, emit
from preflight.cli.exits import Exit
from preflight.cli.line import Invocation
from preflight.cli.supervision import note, noted
from preflight.core.findings import Status, unknown
from preflight.core.redaction import redact, secrets_in
from preflight.facts.request import TIMEOUT
from preflight.report import Report
from preflight.settings import variable_of
from preflight.settings.files import StoredSettings, read_stored
from preflight.settings.table import SETTINGS
from preflight.system.files import working_folder

ENDING = ("format", "output", "fault", "fail_on")  # the settings that decide how we end


def read_settings_files() -> StoredSettings:
    """Read the settings files, and keep what they say of our ending in case the worker is lost."""
    stored = read_stored(working_folder())
    values = stored.values
    note(stored={name: str(values[name]) for name in ENDING if name in values})
    return stored


def first_timeout(line: Invocation) -> float:
    """Return the seconds that the worker has for reading the settings."""
    return float(_setting("timeout", line) or TIMEOUT)


def launch_unchecked(line: Invocation) -> None:
    """Become the job. Returns if its command can't be told from our own options."""
    argv, env = launching.program_and_environment(noted.get("argv", line.argv))
    if argv:
        launching.become(argv, env)


def after_misuse(message: str, line: Invocation) -> NoReturn:
    """Say what is wrong, and exit as the caller's conventions ask."""
    complain(message)
    if noted.get("verdict"):  # only the report could not be written
        sys.exit(noted["verdict"])
    if "stored" not in noted:
        read_settings_files()
    only_node_faults = _setting("fault", line) == "node"
    for_nagios = _setting("format", line) == "nagios"

    if line.command == "run":
        if only_node_faults:
            launch_unchecked(line)
        sys.exit(Exit.STOPPED)
    if for_nagios:
        _report_unknown(message, "nagios", None)
    if only_node_faults:
        sys.exit(Exit.OK)
    if for_nagios:
        sys.exit(Exit.NAGIOS_UNKNOWN)
    sys.exit(Exit.MISUSE)


def after_a_bug(message: str, line: Invocation, to_file: bool = True) -> NoReturn:
    """End with the whole check as one unknown. A stop that was already decided stands."""
    if line.command == "run":
        _end_run(message, line)
    if line.command == "check":
        _end_check(message, line, to_file)
    complain(message)
    _exit_if_settled(line)
    sys.exit(Exit.MISUSE)


def _end_run(message: str, line: Invocation) -> NoReturn:
    verdict = noted.get("verdict")
    if verdict == Exit.OK:
        complain(f"{message}, after the job was found ready.")
        launch_unchecked(line)
    elif verdict is not None:
        complain(f"{message}, after the job was found not ready.")
    elif _unknown_stops(line):
        complain(f"{message}. --fail-on unknown stops the job.")
    else:
        complain(f"{message}. The job starts unchecked.")
        launch_unchecked(line)
    sys.exit(Exit.STOPPED)


def _end_check(message: str, line: Invocation, to_file: bool) -> NoReturn:
    if noted.get("verdict"):
        message += ", after the job was found not ready"
    format = _setting("format", line) or "table"
    output = _setting("output", line) if to_file else None
    _report_unknown(message, format, output)

    _exit_if_settled(line)
    if format == "nagios":
        sys.exit(Exit.NAGIOS_UNKNOWN)
    if _unknown_stops(line):
        sys.exit(Exit.NOT_READY)
    sys.exit(Exit.OK)


def _exit_if_settled(line: Invocation) -> None:
    """Exit where a bug can't change the code: a stop was decided, or only faults of the node count."""
    if noted.get("verdict"):
        sys.exit(noted["verdict"])
    if _setting("fault", line) == "node":
        sys.exit(Exit.OK)


def _unknown_stops(line: Invocation) -> bool:
    return _setting("fail_on", line) is Status.UNKNOWN and _setting("fault", line) != "node"


def _setting(name: str, line: Invocation) -> Any:
    """Return a setting from the flags, the variables or the files that were read in time; None if unset or bad."""
    given = line.flags.get(name) or os.environ.get(variable_of(name)) or noted.get("stored", {}).get(name)
    try:
        return SETTINGS[name].parse(given)
    except ValueError:
        return None


def _report_unknown(message: str, format: str, output: str | None) -> None:
    message = redact(message, secrets_in(os.environ, sys.argv))
    report = Report(findings=(unknown(message, check="preflight"),), host=os.uname().nodename)
    try:
        emit(report.render(format), output)
    except Exception:  # of the format or the file
        complain(message)
