"""A script that starts its own ranks, and the job that is read from it."""

import math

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
