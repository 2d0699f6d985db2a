"""Exit codes."""

from enum import IntEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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


def exit_code(report: "Report", format: str) -> Exit:
    if format != "nagios":
        return Exit.OK if report.ready else Exit.NOT_READY
    if report.options.fault:
        return Exit.OK if report.ready else Exit.NAGIOS_CRITICAL
    codes = {"fail": Exit.NAGIOS_CRITICAL, "warn": Exit.NAGIOS_WARNING, "unknown": Exit.NAGIOS_UNKNOWN}
    return codes.get(report.verdict.value, Exit.OK)
