"""`peers` on whole command lines. tests/system/cluster has the real meetings."""

import sys

import pytest

from preflight.core.findings import Status
from preflight.facts.request import Options
from preflight.inspection import prepare


@pytest.mark.parametrize(
    ("line", "status", "reason"),
    [
        ("torchrun --nproc_per_node=2 train.py", Status.SKIP, "one node"),
        ("deepspeed --hostfile hosts train.py", Status.SKIP, "preflight fleet"),
        ("torchrun --nnodes=2 --rdzv_backend=etcd --rdzv_endpoint=localhost:1 train.py", Status.UNKNOWN, "no TCP"),
    ],
)
def test_launches_whose_nodes_can_t_meet(tmp_path, line, status, reason):
    (tmp_path / "hosts").write_text("localhost slots=1\n127.0.0.2 slots=1\n")
    options = Options(peers=True, only=("peers",), python=sys.executable, timeout=30)
    [finding] = prepare(line.split(), options, env={}, cwd=tmp_path).report().findings
    assert finding.status is status and reason in finding.summary
