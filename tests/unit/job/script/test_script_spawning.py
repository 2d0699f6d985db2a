"""A script that plain Python runs, and that starts its own ranks."""

import math
import os
import subprocess
import sys

import pytest

from preflight.facts.job import Launch
from preflight.job.launchers.descriptors import PLAIN_PYTHON
from preflight.job.script import read_spawn
from preflight.probes.job import job
from tests.support.scripts import Project

GPUS = 4
START = """\
import argparse, os, subprocess, torch
import torch.distributed as dist
import torch.multiprocessing as mp
def work(rank, world):
    dist.init_process_group("gloo", init_method="file://" + os.path.abspath("store"), rank=rank, world_size=world)
    open(f"rank{rank}", "w").close()
    dist.barrier()
def tokenize(rank):
    print(rank)
parser = argparse.ArgumentParser()
parser.add_argument("--world", type=int, default=3)
options = parser.parse_args()
count = torch.cuda.device_count()
"""
BY_FLAG = "if __name__ == '__main__':\n mp.spawn(work, args=(options.world,), nprocs=options.world)"


def read(folder, body, line=""):
    project = Project(folder, lightning="2.4.0")
    project.read(START, body, line=line, launcher=PLAIN_PYTHON, nproc_per_node=1)
    spawn = read_spawn(project.job, project.arguments, project.environ, project.python, math.inf, GPUS)
    return job(Launch(job=project.job), spawn)


@pytest.mark.parametrize(
    ("body", "ranks"),
    [
        ("mp.spawn(work, args=(count,), nprocs=count)", GPUS),
        (BY_FLAG, 3),
        ("mp.spawn(work, args=(16,), nprocs=8)", None),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '0,1'\nn = torch.cuda.device_count()\nmp.spawn(work, (n,), n)", None),
        ("if os.path.exists('x'):\n mp.spawn(work, (2,), 2)", None),
        ("def main(rank=None):\n if rank is None:\n  mp.spawn(main, nprocs=2)\nmain()", None),
        ("import house\nmp.spawn(house.work, nprocs=2)", None),
        ("for rank in range(2):\n mp.Process(target=work, args=(rank, 2)).start()", None),
        ("import accelerate\naccelerate.notebook_launcher(tokenize, (0,), num_processes=2)", 2),
        ("import lightning\nlightning.Trainer(devices=2)", 2),
        ("import lightning\nlightning.Fabric()", GPUS),
        ("import lightning\nlightning.Trainer(devices=2, num_nodes=2)", None),
        ("import lightning, hydra\nhydra.utils.instantiate(options)", None),
        ("from ray.train.torch import TorchTrainer\nTorchTrainer(work).fit()", None),
        ("subprocess.run(['torchrun', 'other.py'])", None),
        ("import lightning\nlightning.Trainer(devices=1)", 1),
        ("mp.spawn(tokenize, nprocs=8)", 1),
        ("mp.Process(target=tokenize, args=(0,)).start()", 1),
        ("subprocess.run(['nvidia-smi'])", 1),
    ],
)
def test_the_number_of_ranks(tmp_path, body, ranks):
    assert read(tmp_path, body).nproc_per_node == ranks


def test_against_a_real_spawn(tmp_path):
    pytest.importorskip("torch")
    seen = read(tmp_path, BY_FLAG, "--world 2")
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "train.py", "--world", "2"], cwd=tmp_path, env=env, check=True, timeout=300)
    assert seen.nproc_per_node == len(list(tmp_path.glob("rank*"))) == 2
    assert seen.launcher.with_ranks(4) == "--world 4"
