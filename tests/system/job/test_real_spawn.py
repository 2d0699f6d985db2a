"""The ranks that are read from a script are those that it starts."""

import os
import subprocess
import sys

import pytest

from preflight.job.launchers.edits import spell
from tests.support.spawning import BY_FLAG, read


def test_against_a_real_spawn(tmp_path):
    pytest.importorskip("torch")
    seen = read(tmp_path, BY_FLAG, "--world 2")
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "train.py", "--world", "2"], cwd=tmp_path, env=env, check=True, timeout=300)
    assert seen.nproc_per_node == len(list(tmp_path.glob("rank*"))) == 2
    assert spell(seen, {"nproc_per_node": 4})[0].line == "--world 4"
