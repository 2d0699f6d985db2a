"""JUnit XML for CI systems: a test case for each check."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from preflight.findings import Finding, Status
from preflight.report import Report
from preflight.report.plain import by_check, lines
from preflight.text import printable

# JUnit has no warning, so one passes, with its text in system-out. What wasn't seen must not pass.
OUTCOMES = {Status.FAIL: "failure", Status.UNKNOWN: "skipped", Status.SKIP: "skipped"}


def render(report: Report, verbose: bool = False) -> str:
    cases = [_case(check, findings, verbose) for check, findings in by_check(report.findings).items()]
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


def _case(check: str, findings: list[Finding], verbose: bool) -> Element:
    case = Element("testcase", classname="preflight", name=printable(check))
    text = "\n".join(line for finding in findings for line in lines(finding, verbose))
    worst = findings[0]
    if worst.status in OUTCOMES:
        prefix = "not checked: " if worst.status is Status.UNKNOWN else ""
        outcome = SubElement(case, OUTCOMES[worst.status], message=prefix + printable(worst.summary))
        if worst.status is Status.FAIL:
            outcome.set("type", worst.fault or "job")
            outcome.text = text
            return case
    SubElement(case, "system-out").text = text
    return case
