from dataclasses import replace

import pytest

from preflight.facts.node import Cpus
from preflight.facts.training import Training
from preflight_checks.cpu import enough_cpus
from tests.support.judging import JOB, judge


@pytest.mark.parametrize(
    ("cpus", "workers", "threads", "summary"),
    [
        (Cpus(total=64, allowed=64), 8, "1", "64 CPUs"),
        (Cpus(total=64, allowed=64, quota=2.5), 0, "1", "4 ranks share 2.5 CPUs"),
        (Cpus(total=64, allowed=1), 0, "1", "4 ranks share 1 CPU"),
        (Cpus(total=8, allowed=8), 16, "1", "64 loader workers share 8 CPUs"),
        (Cpus(total=8, allowed=8), 0, "8", "32 OpenMP threads share 8 CPUs"),
    ],
)
def test_cpus(cpus, workers, threads, summary):
    (finding,) = judge(
        enough_cpus, cpus, Training(loader_workers=workers), replace(JOB, env={"OMP_NUM_THREADS": threads})
    )
    assert (finding.summary, finding.status) == (summary, "warn" if "share" in summary else "pass")
