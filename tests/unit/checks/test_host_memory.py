"""The `host-memory` check."""

import pytest

from preflight.core.findings import Status
from preflight.core.text import GiB
from preflight.facts.gpus import Gpus
from preflight.facts.host import Host, MemoryLimit
from preflight.facts.training import Source
from tests.support.memory import LORA, on_gpus, on_host, ram, with_source
from tests.support.workloads import workload, zero


def test_a_cgroup_limit_is_named_with_the_way_to_raise_it():
    memory = ram(1000, limits=(MemoryLimit(path="/job_7", limit=48 * GiB, used=GiB),))
    finding = on_host(workload(ranks=8, **LORA), memory, Host(name="n", slurm_job="7"))
    assert (finding.status, finding.fault) == (Status.FAIL, "environment")
    assert "exitcode -9" in finding.cause and "/job_7" in finding.fix and "#SBATCH --mem=" in finding.fix


@pytest.mark.parametrize("work", [workload(ranks=8, **LORA), workload(ranks=2, offload="all", **zero(3))])
def test_swap_or_a_throttling_limit_only_slows_a_job(work):
    throttled = ram(1000, limits=(MemoryLimit(path="/job", limit=64 * GiB, used=0, throttles=True),))
    assert on_host(work, ram(64)).status is Status.FAIL
    assert on_host(work, ram(64, swap_free=200 * GiB)).status is Status.WARN
    assert on_host(work, throttled).status is Status.WARN


def test_on_the_cpu_training_counts_against_the_host():
    work = workload(ranks=2)._replace(on_cpu=True)
    assert on_host(work, ram(64)).summary.startswith("training needs")
    assert on_gpus(work, Gpus(), on_cpu=True).status is Status.SKIP


def test_a_guessed_way_of_loading_neither_passes_nor_fails_the_host():
    lean = workload(ranks=8, **LORA, device_map="device", guessed=["device_map"])
    plain = workload(ranks=8, **LORA)
    for work in (lean, plain):
        assert on_host(with_source(work, "device_map", Source("guess", "train.py:9")), ram(64)).status is Status.WARN
