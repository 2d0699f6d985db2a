"""A Nagios plugin's output, which Icinga, Sensu and Checkmk read too: one line with performance data, then details."""

from collections import Counter

from preflight.core.findings import Finding, Status
from preflight.core.text import count, printable
from preflight.report import Report
from preflight.report.plain import lines, worst_first

STATES = {Status.FAIL: "CRITICAL", Status.WARN: "WARNING", Status.UNKNOWN: "UNKNOWN"}
HEADLINE = 400  # NRPE 2 passes on only 1,024 bytes, and the performance data must be among them


def render(report: Report, verbose: bool = False) -> str:
    findings = worst_first(report.findings)
    problems = [finding for finding in findings if finding.status in STATES]
    totals = Counter(finding.status for finding in findings)
    state, headline = _state(report, problems)
    headline = _without_bars(printable(headline)).encode()[:HEADLINE].decode(errors="ignore")
    data = " ".join(f"{status}={totals[status]};;;0" for status in (*STATES, Status.PASS))
    first = f"PREFLIGHT {state} - {headline} | {data} time={report.seconds:.3f}s;;;0"
    shown = findings if verbose else problems
    details = [_without_bars(line) for line in lines(shown, verbose)]
    return "\n".join([first, *details]) + "\n"


def _state(report: Report, problems: list[Finding]) -> tuple[str, str]:
    """Return the state that the exit code has, and its reasons. Under --fault node, only blockers count."""
    if report.options.fault:
        reasons = list(report.blockers)
    else:
        reasons = [finding for finding in problems if finding.status is report.verdict]
    if not reasons:
        return "OK", _why_ok(report, problems)
    return STATES[reasons[0].status], "; ".join(f"{finding.check}: {finding.summary}" for finding in reasons)


def _why_ok(report: Report, problems: list[Finding]) -> str:
    if not report.options.fault:
        passes = list(report.by_check().values()).count(Status.PASS)
        return f"{count(passes, 'check')} passed"
    text = "no certain fault of the node"
    if unseen := {finding.check for finding in problems if finding.status is Status.UNKNOWN}:
        text += f"; {len(unseen)} not checked"
    return text


def _without_bars(line: str) -> str:
    """Escape each bar, which on any line would begin performance data."""
    return line.replace("|", r"\x7c")
