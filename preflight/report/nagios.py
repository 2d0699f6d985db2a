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
    state, words = _state(report, problems)
    headline = _text(printable(words)).encode()[:HEADLINE].decode(errors="ignore")
    data = " ".join(f"{status}={totals[status]};;;0" for status in (*STATES, Status.PASS))
    first = f"PREFLIGHT {state} - {headline} | {data} time={report.seconds:.3f}s;;;0"
    details = (_text(line) for finding in (findings if verbose else problems) for line in lines(finding, verbose))
    return "\n".join([first, *details]) + "\n"


def _state(report: Report, problems: list[Finding]) -> tuple[str, str]:
    """As the exit code has it: under --fault node, nothing but a certain fault of the node counts."""
    if report.options.fault:
        reasons, otherwise = list(report.blockers), "no certain fault of the node"
        if unseen := {finding.check for finding in problems if finding.status is Status.UNKNOWN}:
            otherwise += f"; {len(unseen)} not checked"
    else:
        reasons = [finding for finding in problems if finding.status is report.verdict]
        otherwise = f"{count(sum(status is Status.PASS for status in report.by_check().values()), 'check')} passed"
    if not reasons:
        return "OK", otherwise
    return STATES[reasons[0].status], "; ".join(f"{finding.check}: {finding.summary}" for finding in reasons)


def _text(line: str) -> str:
    """On any line, a bar would begin performance data."""
    return line.replace("|", r"\x7c")
