"""--wait: inspects again while every obstacle may pass by itself."""

import time
from collections.abc import Callable

from preflight.cli.console import complain
from preflight.cli.supervision import allow
from preflight.core.text import age
from preflight.inspection import Inspection
from preflight.report import Report

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 15.0


def inspect_patiently(prepare: Callable[[], Inspection], patience: float | None) -> tuple[Inspection, Report]:
    end, pause, said = time.monotonic() + (patience or 0), FIRST_PAUSE, set[str]()
    while True:
        inspection = prepare()
        report = inspection.report()
        left = end - time.monotonic()
        if report.ready or left <= 0 or not all(finding.transient for finding in report.blockers):
            return inspection, report
        for finding in report.blockers:
            if finding.check not in said:
                complain(f"waiting up to {age(left + 0.5)} for {finding.check}: {finding.summary}")
        said = {finding.check for finding in report.blockers}
        allow(pause)
        time.sleep(min(pause, left))
        pause = min(pause * 1.5, LONGEST_PAUSE)
