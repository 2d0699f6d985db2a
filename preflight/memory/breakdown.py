"""All that `preflight fit` says of a job."""

from typing import NamedTuple

from preflight.facts.job import Job
from preflight.facts.workload import Workload
from preflight.memory.assumptions import assumptions
from preflight.memory.estimate import GpuNeed, HostNeed, gpu_need, host_need
from preflight.memory.setup import setup_of
from preflight.memory.suggest import Room, Suggestion, fits, largest_micro_batch, suggestions


class Breakdown(NamedTuple):
    room: Room
    gpu: GpuNeed | None  # None for a job on the CPU
    host: HostNeed
    tokens: int  # in a sequence
    largest_micro_batch: int | None  # None where there is no room to judge by
    suggestions: tuple[Suggestion, ...]
    assumptions: tuple[str, ...]


def breakdown(workload: Workload, job: Job, room: Room) -> Breakdown:
    modelled = not workload.training.unmodelled
    limited = modelled and (room.host if workload.on_cpu else room.gpu) is not None
    return Breakdown(
        room=room,
        gpu=None if workload.on_cpu else gpu_need(workload),
        host=host_need(workload),
        tokens=setup_of(workload).length,
        largest_micro_batch=largest_micro_batch(workload, room) if limited else None,
        suggestions=tuple(suggestions(workload, job, room)) if modelled and not fits(workload, room) else (),
        assumptions=tuple(assumptions(workload)),
    )
