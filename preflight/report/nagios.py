"""A Nagios plugin's output, which Icinga, Sensu and Checkmk read too: one line with performance data, then details."""

from collections import Counter

from preflight.core.findings import Finding, Status
from preflight.core.text import count, printable
from preflight.report import Report
from preflight.report.plain import lines, worst_first

STATES = {Status.FAIL: "CRITICAL", Status.WARN: "WARNING", Status.UNKNOWN: "UNKNOWN"}
SHORTEST_PHRASE = 40
HEADLINE = 800  # NRPE 2 passes on only 1,024 bytes, and the performance data must be among them


def render(report: Report, verbose: bool = False) -> str:
    findings = worst_first(report.findings)
    problems = [finding for finding in findings if finding.status in STATES]
    totals = Counter(finding.status for finding in findings)
    state, phrases = _state(report, problems)
    headline = _headline(phrases)
    data = " ".join(f"{status}={totals[status]};;;0" for status in (*STATES, Status.PASS))
    first = f"PREFLIGHT {state} - {headline} | {data} time={report.seconds:.3f}s;;;0"
    shown = findings if verbose else problems
    details = [_without_bars(line) for line in lines(shown, verbose)]
    return "\n".join([first, *details]) + "\n"


def _state(report: Report, problems: list[Finding]) -> tuple[str, list[str]]:
    """Return the state that the exit code has, with its reasons and then the node's other warnings.

    Under --fault node, only blockers count for the state.
    """
    if report.options.fault:
        reasons = list(report.blockers)
    else:
        reasons = [finding for finding in problems if finding.status is report.verdict]
    warnings = [f"warning: {_phrase(finding)}" for finding in report.node_warnings if finding not in reasons]
    if not reasons:
        return "OK", [_why_ok(report, problems), *warnings]
    return STATES[reasons[0].status], [*map(_phrase, reasons), *warnings]


def _phrase(finding: Finding) -> str:
    return f"{finding.check}: {finding.summary}"


def _headline(phrases: list[str]) -> str:
    """Join the phrases. Where they are too long, each is cut, so that the first ones don't crowd out the last."""
    parts = [_without_bars(printable(phrase)).encode() for phrase in phrases]
    line = b"; ".join(parts)
    if len(line) > HEADLINE:
        share = max(HEADLINE // len(parts) - len("; "), SHORTEST_PHRASE)
        line = b"; ".join(part[:share] for part in parts)
    return line[:HEADLINE].decode(errors="ignore")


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
