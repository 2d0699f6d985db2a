"""Where a smoke run's ranks go."""

from dataclasses import replace
from pathlib import Path

import pytest

from preflight.core.text import GiB
from preflight.facts.gpus import Gpu, Gpus, GpuUser
from preflight.facts.python import Torch
from preflight.job.command import read_command
from preflight.job.context import Context
from preflight.job.frameworks import read_framework_launch
from preflight.job.launchers import read_launch
from preflight.smoke.launch import SmokeSubject, prepare

IDLE = tuple(Gpu(index=index, name="A100", total=80 * GiB, free=79 * GiB) for index in range(4))


def launch(folder, line, devices=()):
    command, environ = read_command(line.split(), {}, folder)
    gpus = Gpus(devices=devices) if devices else None
    context = Context(environ=environ, python=None, gpus=gpus, hostname="here", addresses=())
    job = (read_framework_launch(command.inner, context) or read_launch(command.inner, context)).job
    torch = Torch(version="2.5.1", folder=Path("torch"), cuda=(12, 4))
    return prepare(SmokeSubject(command=command, environ=environ, job=job, torch=torch, gpus=gpus))


def test_free_gpus_get_the_jobs_own_ranks(tmp_path):
    made = launch(tmp_path, "torchrun --nproc_per_node=3 a.py", IDLE)
    assert (made.plan.device, made.plan.ranks, made.env["CUDA_VISIBLE_DEVICES"]) == ("cuda", 3, "0,1,2")


@pytest.mark.parametrize("in_use", [{"users": (GpuUser(1, GiB),)}, {"free": 40 * GiB}, {"error": "lost"}])
def test_a_gpu_in_use_is_never_taken(tmp_path, in_use):
    made = launch(tmp_path, "torchrun --nproc_per_node=4 a.py", (*IDLE[:3], replace(IDLE[3], **in_use)))
    assert (made.plan.device, made.plan.ranks, made.gpus) == ("cpu", 2, ())
    assert made.env["CUDA_VISIBLE_DEVICES"] == ""
    assert len(made.plan.cores) <= 4


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("nohup torchrun --nnodes 2 --nproc_per_node 8 a.py", "torchrun --nproc_per_node=2 --nnodes=1"),
        ("accelerate launch --multi_gpu --num_processes 8 a.py", "accelerate launch --multi_gpu --num_processes=2"),
        ("deepspeed --num_gpus 8 a.py", "deepspeed --num_gpus=2"),
    ],
)
def test_without_gpus_there_are_two_ranks_on_this_node(tmp_path, line, expected):
    assert " ".join(launch(tmp_path, line).argv).startswith(expected)


def test_a_frameworks_ranks_are_set_by_its_variables(tmp_path):
    made = launch(tmp_path, "NPROC_PER_NODE=8 NNODES=2 NODE_RANK=1 MASTER_ADDR=far swift sft --model m")
    assert [made.env[name] for name in ("NPROC_PER_NODE", "NNODES", "NODE_RANK")] == ["2", "1", "0"]
    assert made.plan.job_ranks == 16
