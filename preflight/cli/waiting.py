"""--wait: inspects again while every obstacle may pass by itself."""

import time
from collections.abc import Callable

from preflight.cli.console import complain
from preflight.cli.supervision import allow
from preflight.core.text import age
from preflight.inspection import Inspection
from preflight.report import Report

FIRST_PAUSE = 1.0
LONGEST_PAUSE = 15.0


def inspect_patiently(prepare: Callable[[], Inspection], wait: float | None) -> tuple[Inspection, Report]:
    """Inspect until the job is ready, an obstacle is there to stay, or `wait` seconds have passed."""
    end = time.monotonic() + (wait or 0)
    pause = FIRST_PAUSE
    announced: set[str] = set()
    while True:
        inspection = prepare()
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
