"""All that `preflight fit` says of a job."""

from dataclasses import fields
from typing import NamedTuple

from preflight.facts.job import Job
from preflight.facts.training import Source
from preflight.facts.workload import Workload
from preflight.memory.assumptions import TUNINGS, assumptions
from preflight.memory.budget import MemoryBudget, fits, largest_micro_batch
from preflight.memory.estimate import GpuNeed, HostNeed, gpu_need, host_need
from preflight.memory.setup import loaded_dtype, setup_of
from preflight.memory.suggest import Suggestion, suggestions

SEE_FIT = "`preflight fit` shows the whole breakdown."  # the end of a check's fix, which `fit` itself leaves out
STRATEGIES = {"ddp": "DDP", "fsdp": "FSDP", "zero1": "ZeRO-1", "zero2": "ZeRO-2", "zero3": "ZeRO-3"}


class Breakdown(NamedTuple):
    """Where a job's memory goes, and what would fit."""

    job: Job
    workload: Workload
    budget: MemoryBudget
    reading: str  # what was estimated, as in "a full finetune under DDP"
    least_as_read: int  # what a GPU surely needs if every guess is right
    gpu: GpuNeed | None  # None for a job on the CPU
    host: HostNeed
    tokens: int  # in a sequence
    largest_micro_batch: int | None  # None where there is no budget to judge by
    suggestions: tuple[Suggestion, ...]
    assumptions: tuple[str, ...]


def breakdown(workload: Workload, job: Job, budget: MemoryBudget) -> Breakdown:
    """Estimate a job and, if it doesn't fit, search for what would."""
    modelled = not workload.training.unmodelled
    gpu, step_limit = None, budget.host
    if not workload.on_cpu:
        gpu, step_limit = gpu_need(workload), budget.gpu
    largest = None
    if modelled and step_limit is not None:
        largest = largest_micro_batch(workload, budget)
    offered: tuple[Suggestion, ...] = ()
    # A save that alone is too large has its fix in checkpoint-save's finding.
    if modelled and not fits(workload, budget._replace(save=None)):
        offered = tuple(suggestions(workload, job, budget))
    return Breakdown(
        job=job,
        workload=workload,
        budget=budget,
        reading=_reading(workload),
        least_as_read=gpu_need(_with_guesses_believed(workload)).free.low,
        gpu=gpu,
        host=host_need(workload),
        tokens=setup_of(workload).length,
        largest_micro_batch=largest,
        suggestions=offered,
        assumptions=tuple(assumptions(workload)),
    )


def _reading(workload: Workload) -> str:
    training = workload.training
    reading = TUNINGS[training.tuning]
    if workload.world > 1 or training.strategy != "ddp":
        reading += f" under {STRATEGIES[training.strategy]}"
    if training.offload != "none":
        reading += " with offload"
    return reading


def _with_guesses_believed(workload: Workload) -> Workload:
    training = workload.training
    guessed = [field.name for field in fields(training) if not training.certain(field.name)]
    believed = training.with_source(Source("default"), *guessed).with_values(weights_dtype=loaded_dtype(workload))
    return workload._replace(training=believed)
