"""Machines for the memory checks, and each check's one finding as a report would show it."""

from pathlib import Path

from preflight.core.text import GiB
from preflight.facts.gpus import Gpu, Gpus, GpuUser
from preflight.facts.host import HostMemory
from preflight.facts.job import Job
from preflight.facts.processes import Process
from preflight.facts.script import Script
from preflight.job.edits import write_fix
from preflight.job.launchers.descriptors import TORCHRUN
from preflight_checks.checkpoint_save.memory import save_fits, save_fits_on_gpus
from preflight_checks.gpu_memory import ranks_fit
from preflight_checks.host_memory import node_fits
from tests.support.edits import TRAINER_FLAGS

LORA = {"tuning": "lora", "gradient_checkpointing": True, "dialect": TRAINER_FLAGS}


HOLDER = Process(pid=41, started=1, age=9, uid=0, user="ann", mine=True, command="python old.py")


def job(ranks=1, **fields):
    return Job(launcher=TORCHRUN, nproc_per_node=ranks, **fields)


def cards(*free, total=80):
    def card(index, left):
        users = (GpuUser(HOLDER.pid, (total - left) * GiB),) * (left < total)
        return Gpu(index=index, total=total * GiB, free=left * GiB, users=users)

    return Gpus(devices=tuple(card(*each) for each in enumerate(free)))


def ram(size, **fields):
    return HostMemory(total=size * GiB, available=size * GiB, **fields)


def on_gpus(work, gpus, *, memory=None, holders=None, processes=None, **fields):
    launch = job(work.ranks, **fields)
    [finding] = ranks_fit(launch, work, gpus, memory, holders, processes, None)
    return write_fix(finding, launch, work.training)


def on_host(work, memory, machine=None):
    [finding] = node_fits(job(work.ranks), work, memory, None, machine)
    return write_fix(finding, job(work.ranks), work.training)


def saving(work, memory, *saves):
    facts = job(work.ranks), work, memory, cards(*[80] * work.ranks), Script(path=Path(), saves=saves)
    [finding] = (*save_fits_on_gpus(*facts), *save_fits(*facts))
    return write_fix(finding, job(work.ranks), work.training)


def with_source(work, field, source):
    return work._replace(training=work.training.with_source(source, field))
