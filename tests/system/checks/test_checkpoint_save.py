"""The `checkpoint-save` check against real FSDP ranks."""

import os
import subprocess
import sys

import pytest

from preflight.core.findings import Status
from preflight_checks.checkpoint_save import all_ranks_gather
from tests.support.scripts import Project

REAL = """
    import datetime, torch
    import torch.distributed as dist
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    dist.init_process_group("gloo")
    group = dist.new_group(timeout=datetime.timedelta(seconds={patience}))
    model = FSDP(torch.nn.Linear(4, 4), process_group=group, device_id=torch.device("cpu"))
    dist.barrier()
    {before}
    if dist.get_rank() == 0:
        torch.save({inside}, "weights.pt")
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("corrected", [False, True])
def test_against_real_fsdp_on_gloo(tmp_path, corrected):
    pytest.importorskip("torch")
    project = Project(tmp_path)
    before, inside = ("weights = model.state_dict()", "weights") if corrected else ("", "model.state_dict()")
    project.read(REAL.format(before=before, inside=inside, patience=120 if corrected else 4))
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    ran = subprocess.run(
        [*command, "--nproc-per-node=2", "train.py"],
        cwd=project.folder,
        env=env,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (project.folder / "weights.pt").exists() == (ran.returncode == 0) == corrected, ran.stderr
    assert corrected or ("Timed out" in ran.stderr and "all_gather" in ran.stderr), ran.stderr
    statuses = [finding.status for finding in project.findings(all_ranks_gather)]
    assert statuses == [Status.PASS if corrected else Status.FAIL]
