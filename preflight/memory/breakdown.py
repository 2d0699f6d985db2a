"""All that `preflight fit` says of a job."""

from dataclasses import fields, replace
from typing import NamedTuple

from preflight.facts.job import Job
from preflight.facts.training import Source
from preflight.facts.workload import Workload
from preflight.memory.assumptions import TUNINGS, assumptions
from preflight.memory.estimate import GpuNeed, HostNeed, gpu_need, host_need
from preflight.memory.setup import loaded_dtype, setup_of
from preflight.memory.suggest import MemoryBudget, Suggestion, fits, largest_micro_batch, suggestions


class Breakdown(NamedTuple):
    room: MemoryBudget
    reading: str  # what was estimated, as in "a full finetune under DDP"
    least_as_read: int  # what a GPU surely needs if every guess is right
    gpu: GpuNeed | None  # None for a job on the CPU
    host: HostNeed
    tokens: int  # in a sequence
    largest_micro_batch: int | None  # None where there is no room to judge by
    suggestions: tuple[Suggestion, ...]
    assumptions: tuple[str, ...]


def _reading(workload: Workload) -> str:
    training = workload.training
    words = TUNINGS[training.tuning]
    if workload.world > 1 or training.strategy != "ddp":
        words += " under " + training.strategy.upper().replace("ZERO", "ZeRO-")
    if training.offload != "none":
        words += " with offload"
    return words


def _with_guesses_believed(workload: Workload) -> Workload:
    training = workload.training
    believed = {field.name: Source("default") for field in fields(training) if not training.certain(field.name)}
    settled = replace(training, sources={**training.sources, **believed}, weights_dtype=loaded_dtype(workload))
    return replace(workload, training=settled)


def breakdown(workload: Workload, job: Job, room: MemoryBudget) -> Breakdown:
    modelled = not workload.training.unmodelled
    limited = modelled and (room.host if workload.on_cpu else room.gpu) is not None
    return Breakdown(
        room=room,
        reading=_reading(workload),
        least_as_read=gpu_need(_with_guesses_believed(workload)).free.low,
        gpu=None if workload.on_cpu else gpu_need(workload),
        host=host_need(workload),
        tokens=setup_of(workload).length,
        largest_micro_batch=largest_micro_batch(workload, room) if limited else None,
        suggestions=tuple(suggestions(workload, job, room)) if modelled and not fits(workload, room) else (),
        assumptions=tuple(assumptions(workload)),
    )
