"""--wait: inspects again while every obstacle may pass by itself."""

import time
from collections.abc import Callable
from dataclasses import replace

from preflight.cli.console import complain
from preflight.cli.supervision import allow
from preflight.core.text import age
from preflight.inspection import Inspection
from preflight.report import Report

FIRST_PAUSE = 1.0
LONGEST_PAUSE = 15.0


def inspect_patiently(prepare: Callable[[], Inspection], wait: float | None) -> tuple[Inspection, Report]:
    """Inspect until the job is ready, an obstacle is there to stay, or `wait` seconds have passed."""
    inspection = prepare()
    if wait and inspection.options.smoke:  # the job is tried once, after the wait
        _inspect_until_clear(_without_late_checks(inspection), lambda: _without_late_checks(prepare()), wait)
        inspection, wait = prepare(), None
    return _inspect_until_clear(inspection, prepare, wait)


def _without_late_checks(inspection: Inspection) -> Inspection:
    inspection.options = replace(inspection.options, smoke=False, live=False, peers=False)
    return inspection


def _inspect_until_clear(
    inspection: Inspection, prepare: Callable[[], Inspection], wait: float | None
) -> tuple[Inspection, Report]:
    end = time.monotonic() + (wait or 0)
    pause = FIRST_PAUSE
    announced: set[str] = set()
    while True:
        report = inspection.report()
        left = end - time.monotonic()
        may_clear = all(finding.transient for finding in report.blockers)
        if report.ready or left <= 0 or not may_clear:
            return inspection, report

        for finding in report.blockers:
            if finding.check not in announced:
                complain(f"waiting up to {age(left + 0.5)} for {finding.check}: {finding.summary}")
        announced = {finding.check for finding in report.blockers}
        allow(pause)
        time.sleep(min(pause, left))
        pause = min(pause * 1.5, LONGEST_PAUSE)
        inspection = prepare()
