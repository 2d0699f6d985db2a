"""Exit codes."""

from enum import IntEnum

from preflight.core.findings import Status
from preflight.report import Report


class Exit(IntEnum):
    OK = 0
    NOT_READY = 1
    MISUSE = 2
    NAGIOS_WARNING = 1
    NAGIOS_CRITICAL = 2
    NAGIOS_UNKNOWN = 3
    STOPPED = 125  # these three are those of env(1)
    CANNOT_RUN = 126
    NOT_FOUND = 127
    INTERRUPTED = 130


NAGIOS_CODES = {
    Status.FAIL: Exit.NAGIOS_CRITICAL,
    Status.WARN: Exit.NAGIOS_WARNING,
    Status.UNKNOWN: Exit.NAGIOS_UNKNOWN,
}


def exit_code(report: Report, format: str) -> Exit:
    """Return the exit code of a report in this format."""
    if format != "nagios":
        return Exit.OK if report.ready else Exit.NOT_READY
    if report.options.fault:
        return Exit.OK if report.ready else Exit.NAGIOS_CRITICAL
    return NAGIOS_CODES.get(report.verdict, Exit.OK)
