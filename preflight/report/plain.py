"""Findings as plain data and text, for the formats that monitoring systems read."""

from collections.abc import Iterable

from preflight.core.findings import Finding
from preflight.core.text import printable


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    """Among equals a node's fault leads, since that is what an admin is called for."""
    return sorted(findings, key=lambda finding: (-finding.status.severity, finding.fault != "node"))


def by_check(findings: Iterable[Finding]) -> dict[str, list[Finding]]:
    """Each check's findings, the worst first."""
    checks: dict[str, list[Finding]] = {}
    for finding in findings:
        checks.setdefault(finding.check, []).append(finding)
    return {check: worst_first(own) for check, own in checks.items()}


def lines(finding: Finding, verbose: bool) -> list[str]:
    """The summary, then the cause and the fix, indented. No line holds a control character."""
    details = (line for text in (finding.cause, finding.fix, *finding.notes * verbose) for line in text.split("\n"))
    summary = f"{finding.status} {finding.check}: {finding.summary}"
    return [printable(summary), *(f"  {printable(line)}" for line in details if line)]


def figures(findings: Iterable[Finding]) -> dict[str, int | float]:
    """The numbers in the findings' data. Where two findings share a name, the first has it."""
    numbers: dict[str, int | float] = {}
    for finding in findings:
        numbers = {name: value for name, value in finding.data.items() if type(value) in (int, float)} | numbers
    return numbers
