"""JUnit XML, Prometheus metrics and the Nagios line."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from junitparser import Failure, JUnitXml, Skipped

from preflight import Options, Report, passed, warned
from tests.support.reports import AWKWARD, FINDINGS, REPORT, holding


def cases_of(report):
    (suite,) = JUnitXml.fromstring(report.render("junit", verbose=True).encode())
    return suite, {case.name: case for case in suite}


def series_of(report):
    return dict(line.rsplit(" ", 1) for line in report.render("prometheus").splitlines() if line[0] != "#")


def test_junit_has_a_case_for_each_check_and_only_failures_fail():
    suite, cases = cases_of(REPORT)
    assert (suite.tests, suite.failures, suite.skipped, suite.time) == (6, 2, 2, 0.25)
    outcomes = {name: [type(result) for result in case.result] for name, case in cases.items()}
    assert outcomes == {
        "shm": [Failure],
        "gpu-health": [Failure],
        "stale-processes": [],
        "gpu-memory": [Skipped],
        "port": [],
        "infiniband": [Skipped],
    }
    assert cases["shm"].result[0].message == "64 MiB free"
    assert "df | tail" in cases["shm"].result[0].text
    assert cases["stale-processes"].system_out == "warn stale-processes: 1 rank is alive\n  clean\n  a note"


def test_junit_fails_what_stops_the_job():
    _, cases = cases_of(replace(REPORT, options=Options(fail_on=FINDINGS[3].status)))
    assert not cases["stale-processes"].is_passed


@settings(max_examples=100)
@given(st.just(AWKWARD) | st.text(st.characters(), min_size=1))
def test_any_text_stays_text(text):
    report = holding(text)
    assert cases_of(report)[0].failures == 1
    nagios = report.render("nagios", verbose=True)
    assert nagios.count("|") == 1
    assert all(line.isprintable() for line in (nagios + report.render("prometheus")).split("\n"))
    assert len(nagios.partition("\n")[0].encode()) < 1024


def test_the_metrics_tell_the_worst_finding_of_each_check():
    series = series_of(REPORT)
    assert series['preflight_verdict{status="fail"}'] == series["preflight_node_fault"] == "1"
    assert series['preflight_check_status{check="shm",status="fail"}'] == "1"
    assert series['preflight_check_status{check="shm",status="pass"}'] == "0"
    assert {name: n for name, n in series.items() if "value" in name} == {
        'preflight_check_value{check="shm",name="free"}': "64"
    }


def test_another_outcome_makes_no_new_time_series():
    healed = Report(findings=tuple(passed("pid 7", check=each.check, data=each.data) for each in FINDINGS))
    assert series_of(healed).keys() == series_of(REPORT).keys()
    assert series_of(healed)["preflight_node_fault"] == "0"


@pytest.mark.parametrize(
    ("start", "line"),
    [
        (0, "CRITICAL - gpu-health: GPU 5 is lost; shm: 64 MiB free"),
        (3, "WARNING - stale-processes: 1 rank is alive"),
        (4, "UNKNOWN - gpu-memory: no model"),
        (5, "OK - 1 check passed"),
    ],
)
def test_nagios_leads_with_the_state_and_its_reasons(start, line):
    text, data = replace(REPORT, findings=FINDINGS[start:]).render("nagios").splitlines()[0].split(" | ")
    assert text == f"PREFLIGHT {line}"
    assert re.fullmatch(r"(\w+=[\d.]+s?;;;0 ?){5}", data)


def test_under_fault_node_the_nagios_state_is_that_of_the_exit_code():
    sick = replace(REPORT, options=Options(fault="node"))
    assert sick.render("nagios").startswith("PREFLIGHT CRITICAL - gpu-health: GPU 5 is lost |")
    busy = replace(sick, findings=FINDINGS[:2])
    assert busy.render("nagios").startswith("PREFLIGHT OK - no certain fault of the node |")


@pytest.mark.parametrize("fault", [None, "node"])
@pytest.mark.parametrize("others", [(), FINDINGS])
def test_every_warning_of_the_node_is_in_the_line_and_the_metrics(fault, others):
    sick = [warned(f"GPU {n}: {'hot ' * 50}", check="gpu-health", fix="", fault="node") for n in range(8)]
    report = Report(findings=(*others, *sick), options=Options(fault=fault))
    line = report.render("nagios").splitlines()[0]
    assert all(f"GPU {n}: hot" in line for n in range(8))
    assert len(line) < 1024
    assert series_of(report)['preflight_node_warnings{check="gpu-health"}'] == "8"
