"""Searches for the least invasive changes with which a job fits."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from preflight.facts.job import Job
from preflight.facts.workload import Workload
from preflight.memory import changes
from preflight.memory.changes import Change, Plan
from preflight.memory.estimate import gpu_need, host_need
from preflight.text import listing

LARGEST_BATCH = 4096
GPUS_IN_A_NODE, MOST_NODES = 8, 16


class Room(NamedTuple):
    """What the job may take. What is None is not judged."""

    gpu: int | None = None
    host: int | None = None


class Suggestion(NamedTuple):
    change: str
    lines: tuple[str, ...]  # to paste
    gpu: int  # the expected need of each GPU, after the change
    host: int
    changes_result: bool
    more_gpus: bool


def fits(workload: Workload, room: Room) -> bool:
    """Whether it would pass, with nothing tight."""
    if room.gpu is not None and gpu_need(workload, with_low=False).free.high > room.gpu:
        return False
    return room.host is None or max(need.high for need in host_need(workload)[:2]) <= room.host


def largest_micro_batch(workload: Workload, room: Room) -> int:
    """0 where not even one sequence fits."""
    room = room if workload.on_cpu else Room(gpu=room.gpu)
    fitting, too_large = 0, LARGEST_BATCH + 1
    while too_large - fitting > 1:
        middle = (fitting + too_large) // 2
        if fits(replace(workload, training=replace(workload.training, micro_batch=middle)), room):
            fitting = middle
        else:
            too_large = middle
    return fitting


def suggestions(workload: Workload, job: Job, room: Room) -> Iterator[Suggestion]:
    """From the least invasive to the most. None repeats an earlier one with more added."""
    offered: list[set[str]] = []
    for alternatives in _ladder(workload):
        for plan in filter(None, (_completed(Plan(workload, job), steps, room) for steps in alternatives)):
            kinds = {words for words in plan.words if not words.startswith("a micro batch")} or {"a micro batch"}
            if not any(earlier <= kinds for earlier in offered):
                offered.append(kinds)
                host = max(need.expected for need in host_need(plan.workload)[:2])
                gpu = gpu_need(plan.workload, with_low=False).free.expected
                grown = plan.workload.world > workload.world
                yield Suggestion(listing(plan.words), plan.lines, gpu, host, plan.changes_result, grown)
            break


def _ladder(workload: Workload) -> Iterator[list[tuple[Change, ...]]]:
    """Each rung is one idea, as a list of ways to carry it out."""
    shard, offload = changes.full_sharding, changes.offload
    yield [()]
    harmless = changes.smaller_evaluation, changes.fused_attention, changes.checkpointing, changes.fused_loss
    for change in (*harmless, changes.lean_load):
        yield [(change,)]
    if workload.training.strategy != "ddp" or workload.training.tuning != "full":
        yield [(changes.sixteen_bit_load,)]
    yield [(changes.no_offload,)]
    yield [(shard,)]
    yield [(offload,), (shard, offload), (offload, offload), (shard, offload, offload)]
    if not workload.on_cpu:
        grown = [partial(changes.more_gpus, ranks=ranks, nodes=nodes) for ranks, nodes in _larger(workload)]
        yield [(more, shard) if workload.training.strategy in ("ddp", "zero1", "zero2") else (more,) for more in grown]
    yield [(changes.sixteen_bit_load,)]
    yield [(changes.eight_bit_optimizer,), (changes.sixteen_bit_load, changes.eight_bit_optimizer)]
    yield [(changes.lora,), (changes.sixteen_bit_load, changes.lora), (shard, changes.lora)]
    yield [(changes.qlora,)]


def _larger(workload: Workload) -> Iterator[tuple[int, int]]:
    ranks, nodes = workload.ranks, workload.nodes
    while nodes < MOST_NODES:
        ranks, nodes = (min(2 * ranks, GPUS_IN_A_NODE), nodes) if ranks < GPUS_IN_A_NODE else (ranks, 2 * nodes)
        yield ranks, nodes


def _completed(start: Plan, steps: tuple[Change, ...], room: Room) -> Plan | None:
    """The steps, with as little else as it takes to fit: a smaller batch, then checkpointing, then a lean load."""
    plan: Plan | None = start
    for step in steps:
        plan = plan and step(plan)
    if plan is None:
        return None
    extras = changes.checkpointing, changes.smaller_evaluation, changes.lean_load
    for extra in (lambda same: same, *extras[: len(extras) * bool(steps)]):
        if changed := extra(plan):
            plan = changed
            if fitting := _with_fitting_batch(plan, room):
                return fitting if fitting.words else None
    return None


def _with_fitting_batch(plan: Plan, room: Room) -> Plan | None:
    batch = plan.workload.training.micro_batch
    if fits(plan.workload, room):
        return plan
    if batch == 1 or not fits(changes.smaller_batch(plan, 1).workload, room):
        return None
    divisors = (each for each in range(min(batch // 2, LARGEST_BATCH), 0, -1) if batch % each == 0)
    return next(smaller for each in divisors if fits((smaller := changes.smaller_batch(plan, each)).workload, room))
