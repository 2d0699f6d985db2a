"""JUnit XML for CI systems: a test case for each check."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from preflight.core.findings import Finding, Status
from preflight.core.text import printable
from preflight.facts.request import Options
from preflight.report import Report
from preflight.report.plain import by_check, lines


def render(report: Report, verbose: bool = False) -> str:
    cases = [_case(check, findings, report.options, verbose) for check, findings in by_check(report.findings).items()]
    totals = {
        "name": "preflight",
        "tests": str(len(cases)),
        "failures": str(sum(case.find("failure") is not None for case in cases)),
        "errors": "0",
        "time": f"{report.seconds:.3f}",
    }
    skipped = sum(case.find("skipped") is not None for case in cases)
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals, skipped=str(skipped), hostname=printable(report.host or ""))
    suite.extend(cases)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root).decode()}\n'


def _case(check: str, findings: list[Finding], options: Options, verbose: bool) -> Element:
    """Make a check's test case. JUnit has no warning, so one passes with its text as output; an unknown is skipped."""
    case = Element("testcase", classname="preflight", name=printable(check))
    text = "\n".join(lines(findings, verbose))
    blockers = [finding for finding in findings if options.stops(finding)]
    if blockers:
        failure = SubElement(
            case, "failure", message=printable(blockers[0].summary), type=blockers[0].fault or "unknown"
        )
        failure.text = text
        return case
    if findings[0].status in (Status.UNKNOWN, Status.SKIP):
        SubElement(case, "skipped", message=printable(f"{findings[0].status}: {findings[0].summary}"))
    SubElement(case, "system-out").text = text
    return case
