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
    SubElement(root, "testsuite", totals, skipped=str(skipped), hostname=printable(report.host or "")).extend(cases)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root).decode()}\n'


def _case(check: str, findings: list[Finding], options: Options, verbose: bool) -> Element:
    """JUnit has no warning, so what doesn't stop the job passes, with its text as output. What wasn't seen doesn't."""
    case = Element("testcase", classname="preflight", name=printable(check))
    text = "\n".join(line for finding in findings for line in lines(finding, verbose))
    if blocker := next(filter(options.stops, findings), None):
        SubElement(case, "failure", message=printable(blocker.summary), type=blocker.fault or "unknown").text = text
        return case
    if findings[0].status in (Status.UNKNOWN, Status.SKIP):
        SubElement(case, "skipped", message=printable(f"{findings[0].status}: {findings[0].summary}"))
    SubElement(case, "system-out").text = text
    return case
