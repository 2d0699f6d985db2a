"""Searches for the least invasive changes with which a job fits."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from preflight.core.text import listing
from preflight.facts.job import Job
from preflight.facts.workload import Workload
from preflight.memory import changes, placement
from preflight.memory.estimate import gpu_need, host_need
from preflight.memory.plan import Change, Plan

LARGEST_BATCH = 4096
SHORTER = (32768, 16384, 8192, 4096, 2048)
GPUS_IN_A_NODE, MOST_NODES = 8, 16


class MemoryBudget(NamedTuple):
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
    ranks: int  # on all nodes together


def fits(workload: Workload, room: MemoryBudget) -> bool:
    """Whether it would pass, with nothing tight."""
    if room.gpu is not None and gpu_need(workload, with_low=False).free.high > room.gpu:
        return False
    return room.host is None or max(need.high for need in host_need(workload)[:2]) <= room.host


def largest_micro_batch(workload: Workload, room: MemoryBudget) -> int:
    """0 where not even one sequence fits."""
    room = _for_steps(workload, room)
    fitting, too_large = 0, LARGEST_BATCH + 1
    while too_large - fitting > 1:
        middle = (fitting + too_large) // 2
        if fits(replace(workload, training=replace(workload.training, micro_batch=middle)), room):
            fitting = middle
        else:
            too_large = middle
    return fitting


def suggestions(workload: Workload, job: Job, room: MemoryBudget) -> Iterator[Suggestion]:
    """From the least invasive to the most. None repeats an earlier one with more added."""
    offered: list[tuple[set[str], int]] = []  # the changes of each but the micro batch, and that
    for ways in _ladder(workload, room):
        plan = next(filter(None, (_completed(Plan(workload, job), steps, room) for steps in ways)), None)
        if plan is None:
            continue
        kinds = {words for words in plan.words if not words.startswith("a micro batch")}
        batch = plan.workload.training.micro_batch
        if not any(earlier <= kinds if earlier else batch <= fitted for earlier, fitted in offered):
            offered.append((kinds, batch))
            host = max(need.expected for need in host_need(plan.workload)[:2])
            gpu = gpu_need(plan.workload, with_low=False).free.expected
            ranks = plan.workload.world
            yield Suggestion(
                listing(plan.words), plan.lines, gpu, host, plan.changes_result, ranks > workload.world, ranks
            )


def _ladder(workload: Workload, room: MemoryBudget) -> Iterator[list[tuple[Change, ...]]]:
    """Each rung is one idea, as a list of ways to carry it out."""
    shard, offload, halve = placement.full_sharding, placement.offload, changes.sixteen_bit_load
    training, steps_too_large = workload.training, not fits(workload, _for_steps(workload, room))
    if steps_too_large:
        yield [()]
        for change in (changes.smaller_evaluation, changes.fused_attention, changes.checkpointing, changes.fused_loss):
            yield [(change,)]
    if training.strategy != "ddp" or training.tuning != "full":  # no master copy is lost
        yield [(halve,)]
    if not fits(workload, MemoryBudget(host=room.host)):
        yield [(placement.lean_load,), (halve, placement.lean_load)]
        yield [(placement.no_offload,)]
        yield [(placement.partitioned_load,)]
    yield [(shard,)]
    if steps_too_large and not workload.on_cpu:
        yield [(offload,), (shard, offload), (offload, offload), (shard, offload, offload)]
        grown = [partial(placement.more_gpus, ranks=ranks, nodes=nodes) for ranks, nodes in _larger(workload)]
        yield [(more, shard) if training.strategy in ("ddp", "zero1", "zero2") else (more,) for more in grown]
    yield [(halve,)]
    if steps_too_large:
        yield [(changes.eight_bit_optimizer,), (halve, changes.eight_bit_optimizer)]
    yield [(changes.lora,), (halve, changes.lora), (shard, changes.lora), (shard, halve, changes.lora)]
    yield [(changes.qlora,)]
    if steps_too_large:
        lengths = (length for length in SHORTER if length < (training.seq_len or 0))
        yield [(partial(changes.shorter_sequences, length=length),) for length in lengths]


def _for_steps(workload: Workload, room: MemoryBudget) -> MemoryBudget:
    """The room that a training step takes up."""
    return room if workload.on_cpu else MemoryBudget(gpu=room.gpu)


def _larger(workload: Workload) -> Iterator[tuple[int, int]]:
    ranks, nodes = workload.ranks, workload.nodes
    while nodes < MOST_NODES:
        ranks, nodes = (min(2 * ranks, GPUS_IN_A_NODE), nodes) if ranks < GPUS_IN_A_NODE else (ranks, 2 * nodes)
        yield ranks, nodes


def _completed(start: Plan, steps: tuple[Change, ...], room: MemoryBudget) -> Plan | None:
    """The steps, with as little else as it takes to fit."""
    plan = start
    for step in steps:
        if (changed := step(plan)) is None:
            return None
        plan = changed
    if plan.workload.world > start.workload.world:  # on other hardware, whose RAM is not known
        room = MemoryBudget(gpu=room.gpu)
    extras = iter((changes.checkpointing, changes.smaller_evaluation) if steps else ())
    while (fitting := _with_fitting_batch(plan, _for_steps(plan.workload, room))) is None:
        if (extra := next(extras, None)) is None:
            return None
        plan = extra(plan) or plan
    if not fits(fitting.workload, room):
        fitting = placement.lean_load(fitting)
    return fitting if fitting and fitting.words and fits(fitting.workload, room) else None


def _with_fitting_batch(plan: Plan, room: MemoryBudget) -> Plan | None:
    batch = plan.workload.training.micro_batch
    if fits(plan.workload, room):
        return plan
    if batch == 1 or not fits(changes.smaller_batch(plan, 1).workload, room):
        return None
    divisors = (each for each in range(min(batch // 2, LARGEST_BATCH), 0, -1) if batch % each == 0)
    return next(smaller for each in divisors if fits((smaller := changes.smaller_batch(plan, each)).workload, room))
