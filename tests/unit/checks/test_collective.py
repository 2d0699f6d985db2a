"""How `collective` judges a rehearsal. tests/system/cluster/test_live.py runs real ones."""

import pytest

from preflight.core.findings import Status
from preflight.facts.job import Job, Launcher
from preflight.facts.rehearsal import Attempt, Rank, Rehearsal
from preflight_checks.collective import collective

JOB = Job(launcher=Launcher(name="torchrun"))


def judged(*ranks, job=JOB, backend="nccl", **fields):
    attempt = Attempt(ranks=tuple(Rank(rank=n, host="a", **rank) for n, rank in enumerate(ranks)), seconds=30)
    rehearsal = Rehearsal(
        backend=backend, world_size=len(ranks), nodes=1, whole_job=True, attempts=(attempt,), **fields
    )
    return collective(rehearsal, None, job)


@pytest.mark.parametrize(("stalled", "status"), [(1, Status.UNKNOWN), (20, Status.WARN), (21, Status.FAIL)])
def test_only_a_long_stall_is_a_certain_hang(stalled, status):
    assert judged(*[{"stage": "all-reduce", "stalled": stalled}] * 2)[0].status is status


def test_a_slow_driver_is_no_certain_hang():
    assert judged(*[{"stage": "device", "stalled": 30}] * 2)[0].status is Status.WARN


def test_a_failure_is_a_warning_where_the_script_may_steer_nccl():
    assert judged({"stage": "all-reduce", "error": "x"}, doubt="The script may.")[0].status is Status.WARN


def test_the_rank_that_died_is_blamed_and_not_those_that_noticed():
    noticed = {"stage": "all-reduce", "error": "Connection closed by peer"}
    [finding] = judged(noticed, {"stage": "all-gather", "error": "killed by SIGBUS"}, {"stage": "device"})
    assert finding.data["ranks"] == [1] and "NCCL_SHM_DISABLE=1" in finding.fix


def test_a_slower_model_of_gpu_is_no_slow_rank():
    done = {"stage": "done", "bus_bandwidth": 2e11}
    [finding] = judged(done | {"device": "H100", "work_seconds": 0.03}, done | {"device": "T4", "work_seconds": 0.3})
    assert finding.summary == "2 NCCL ranks, bus bandwidth 200.0 GB/s"


def test_a_busy_gpu_stops_a_job_for_now_but_fails_no_spot_check():
    full = {"stage": "device", "error": "CUDA error: out of memory"}
    assert judged(full)[0].status is Status.FAIL and judged(full)[0].transient
    assert judged(full, job=None)[0].status is Status.UNKNOWN


def test_a_delay_that_a_busy_cpu_explains_counts_only_on_a_gpu():
    ranks = [{"stage": "done", "work_seconds": seconds} for seconds in (0.004, 0.05)]
    assert [finding.status for finding in judged(*ranks, backend="gloo")] == [Status.PASS]
    assert [finding.status for finding in judged(*ranks)] == [Status.PASS, Status.WARN]
