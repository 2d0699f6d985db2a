"""Findings as plain data and text, for the formats that monitoring systems read."""

from collections.abc import Iterable

from preflight.core.findings import Finding
from preflight.core.text import printable


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    """Sort by status. Among equals a node's fault leads, since that is what an admin is called for."""
    return sorted(findings, key=lambda finding: (-finding.status.severity, finding.fault != "node"))


def by_check(findings: Iterable[Finding]) -> dict[str, list[Finding]]:
    """Group the findings by check, the worst first."""
    checks: dict[str, list[Finding]] = {}
    for finding in findings:
        checks.setdefault(finding.check, []).append(finding)
    return {check: worst_first(own) for check, own in checks.items()}


def lines(findings: Iterable[Finding], verbose: bool) -> list[str]:
    """Write each finding's summary, then its cause and fix, indented. No line holds a control character."""
    written = []
    for finding in findings:
        written.append(printable(f"{finding.status} {finding.check}: {finding.summary}"))
        details = [finding.cause, finding.fix]
        if verbose:
            details += finding.notes
        for line in "\n".join(details).split("\n"):
            if line:
                written.append(f"  {printable(line)}")
    return written


def figures(findings: Iterable[Finding]) -> dict[str, int | float]:
    """Collect the numbers in the findings' data. Where two findings share a name, the first has it."""
    numbers: dict[str, int | float] = {}
    for finding in findings:
        for name, value in finding.data.items():
            if type(value) in (int, float):
                numbers.setdefault(name, value)
    return numbers
