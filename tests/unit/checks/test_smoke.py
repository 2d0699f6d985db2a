"""What the check `smoke` says of a run."""

import math

import pytest

from preflight.facts.smoke import Batch, Crash, Diagnosis, Learning, Repository, Schedule, Smoke, Update
from preflight_checks.smoke import smoke

MOVED = Update(rate=1e-4, peak_rate=1e-4, changed=True, has_gradients=True, has_signal=True)
BATCH = Batch(rows=2, length=9, highest_id=5, labels=10, ends=2, ends_learnt=2)
HEALTHY = {"batches": (BATCH, BATCH), "losses": (2.0, 1.9), "updates": (MOVED, MOVED), "tokenised": ((9, 0),) * 10}


def warnings(**changes):
    run = Smoke(outcome="passed", steps=2, learning=Learning(**HEALTHY | changes), changes={"steps": ("fewer",)})
    return [finding.summary for finding in smoke(run) if finding.status == "warn"]


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"batches": (BATCH._replace(labels=0, ends=0),) * 2}, "no label survives"),
        ({"losses": (2.0, math.nan)}, "not finite"),
        ({"updates": (MOVED._replace(rate=0, peak_rate=0, changed=False),)}, "learning rate is 0"),
        ({"updates": (MOVED._replace(has_signal=False),)}, "every gradient is 0"),
        ({"batches": (BATCH._replace(ends_learnt=0),)}, "always masked"),
        ({"tokenised": ((9, 4),) * 6 + ((5, 0),) * 4}, "60% of the first are truncated to 9"),
        ({"loader_lengths": {0: 101, 1: 100}}, "101 and 100"),
    ],
)
def test_a_job_that_learns_nothing(changes, says):
    (summary,) = warnings(**changes)
    assert says in summary


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"updates": (MOVED._replace(rate=0, changed=False), MOVED._replace(rate=1e-9, changed=False))},  # a warm-up
        {"updates": (MOVED._replace(has_signal=False),), "generates": True},  # equal rewards for our short texts
        {"batches": (BATCH, BATCH._replace(labels=0)), "losses": (2.0, math.nan)},  # only the longest row is cut
        {"tokenised": ((9, 4),) * 5 + ((5, 0),) * 5},
    ],
)
def test_a_healthy_look_alike(changes):
    assert warnings(**changes) == []


@pytest.mark.parametrize(
    ("fields", "when"),
    [
        ({"stage": "model"}, "before its first step"),
        ({"stage": "evaluation", "steps": 2}, "at step 5,000"),
        ({"stage": "save", "steps": 2}, "after its first epoch"),
        ({"stage": "end", "steps": 2, "after_training": True}, "after about 20,000 steps"),
    ],
)
def test_when_the_real_job_would_die(fields, when):
    schedule = Schedule(20_000, exact=False, due={"evaluation": 5000, "save": 0})
    (finding,) = smoke(Smoke(outcome="crashed", schedule=schedule, crash=Crash(kinds=("KeyError",), **fields)))
    assert finding.status == "fail"
    assert f"would die {when}." in finding.cause


def test_a_mistyped_folder_is_not_put_down_to_the_network():
    crash = Crash(kinds=("OSError",), message="We couldn't connect", wanted=Repository("model", "models/lama"))
    (finding,) = smoke(Smoke(outcome="crashed", crash=crash, diagnosis=Diagnosis("hub"), folder="/job"))
    assert "There is no folder models/lama." in finding.cause
    assert finding.fix == "Correct the path, which counts from /job."
