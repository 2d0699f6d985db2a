"""The rules that raise, lower and overrule findings."""

from dataclasses import replace

import pytest

from preflight import Options, Status, failed, passed, unknown, warned
from preflight.core.findings import Trial, unless_rehearsed
from preflight.verdict import Circumstances, settle
from tests.support.judging import rehearsal

FAILURE = failed("no room", check="shm", fix="make room")
OBSTACLE = Trial(between_nodes=True, obstacle_seen=True)


def settled(finding, **circumstances):
    [result] = settle([finding], Circumstances(**circumstances))
    return result


@pytest.mark.parametrize(
    ("finding", "circumstances", "status"),
    [
        (FAILURE, {}, "fail"),
        (FAILURE, {"rehearsal": rehearsal()}, "fail"),
        (unless_rehearsed(FAILURE), {}, "fail"),
        (unless_rehearsed(FAILURE), {"rehearsal": rehearsal()}, "pass"),
        (unless_rehearsed(unknown("unseen")), {"rehearsal": rehearsal()}, "pass"),
        (unless_rehearsed(FAILURE), {"rehearsal": rehearsal("gloo")}, "fail"),
        (unless_rehearsed(FAILURE, between_nodes=True), {"rehearsal": rehearsal()}, "fail"),
        (replace(FAILURE, trial=OBSTACLE), {"rehearsal": rehearsal(nodes=2)}, "warn"),
        (warned("blocked", fix="", trial=OBSTACLE), {"rehearsal": rehearsal(nodes=2, stage="device")}, "fail"),
        (warned("blocked", fix="", trial=OBSTACLE), {"rehearsal": rehearsal(stage="device")}, "warn"),
        (FAILURE, {"elsewhere": "srun"}, "warn"),
        (FAILURE, {"elsewhere": "docker"}, "unknown"),
        (passed("fine"), {"elsewhere": "docker"}, "pass"),
        (FAILURE, {"job_doubt": "this host is not listed"}, "warn"),
        (replace(FAILURE, check="launch"), {"job_doubt": "this host is not listed"}, "fail"),
        (FAILURE, {"from_snapshot": True, "files_elsewhere": True}, "fail"),
        (replace(FAILURE, transient=True), {"from_snapshot": True}, "warn"),
        (replace(FAILURE, check="launch"), {"from_snapshot": True, "files_elsewhere": True}, "warn"),
        (FAILURE, {"options": Options(warn_only=("shm",))}, "warn"),
    ],
)
def test_the_status_that_counts(finding, circumstances, status):
    assert settled(finding, **circumstances).status == status


def test_an_overruled_prediction_keeps_its_words_and_offers_no_fix():
    finding = settled(unless_rehearsed(FAILURE), rehearsal=rehearsal())
    assert (finding.notes, finding.fix, finding.fault) == (("Predicted without it: no room",), "", None)


def test_a_failure_is_lowered_once_with_its_reason():
    finding = settled(FAILURE, elsewhere="srun", job_doubt="a doubt", options=Options(warn_only=("shm",)))
    assert finding.notes == ("only a warning, since the job runs behind srun",)


def test_warn_only_has_the_last_word():
    raised = warned("blocked", check="peers", fix="", trial=OBSTACLE)
    hung = rehearsal(nodes=2, stage="device")
    assert settled(raised, rehearsal=hung, options=Options(warn_only=("peers",))).status is Status.WARN


@pytest.mark.parametrize(
    ("fault", "options", "stops"),
    [
        ("environment", {}, True),
        ("environment", {"fault": "node"}, False),
        ("node", {"fault": "node"}, True),
        ("node", {"warn_only": ("shm",)}, False),
        ("node", {"strict": ("port",)}, False),
    ],
)
def test_strict_makes_a_warning_count_but_never_drains_a_busy_node(fault, options, stops):
    options = Options(**{"strict": ("shm",), **options})
    assert options.stops(settled(warned("tight", check="shm", fix="", fault=fault), options=options)) is stops
    assert settled(unknown("unseen", check="shm"), options=options).status is Status.UNKNOWN
