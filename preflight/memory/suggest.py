"""Searches for the least invasive changes with which a job fits."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from preflight.core.edits import AnyEdit
from preflight.core.text import listing
from preflight.facts.job import Job
from preflight.facts.workload import Workload
from preflight.memory import changes, placement
from preflight.memory.budget import LARGEST_BATCH, MemoryBudget, fits
from preflight.memory.estimate import gpu_need, host_need
from preflight.memory.plan import AdjustedJob, Adjuster, Adjustment, apply_all

SHORTER = (32768, 16384, 8192, 4096, 2048)
GPUS_IN_A_NODE, MOST_NODES = 8, 16

Idea = list[tuple[Adjuster, ...]]
"""The ways to carry out one idea, from the smallest. Only the first that fits is offered."""


class Suggestion(NamedTuple):
    """A change with which the job fits."""

    change: str  # in words
    edits: tuple[AnyEdit, ...]
    installs: tuple[str, ...]  # the commands that upgrade the packages which it needs
    gpu: int  # the expected need of each GPU, after the change
    host: int
    changes_result: bool
    more_gpus: bool
    ranks: int  # on all nodes together


def suggestions(workload: Workload, job: Job, budget: MemoryBudget) -> Iterator[Suggestion]:
    """Yield changes that fit the whole budget, from the least invasive. None is an earlier one with more added."""
    start = AdjustedJob(workload, job, original=workload)
    offered: list[AdjustedJob] = []
    for idea in _ideas(workload, budget):
        plan = _first_that_fits(start, idea, budget)
        if plan is None or any(_adds_nothing(plan, earlier) for earlier in offered):
            continue
        offered.append(plan)
        yield _suggestion(plan)


def _ideas(workload: Workload, budget: MemoryBudget) -> Iterator[Idea]:
    """Yield the ideas that could help, from the least invasive to the most."""
    shard, offload, halve = placement.full_sharding, placement.offload, changes.sixteen_bit_load
    training = workload.training
    steps_too_large = not fits(workload, budget.for_steps(workload))
    if steps_too_large:
        yield [()]  # a smaller micro batch alone
        yield [(changes.smaller_evaluation,)]
        yield [(changes.fused_attention,)]
        yield [(changes.checkpointing,)]
        yield [(changes.fused_loss,)]
    keeps_its_masters = training.strategy != "ddp" or training.tuning != "full"
    if keeps_its_masters:
        yield [(halve,)]
    if not fits(workload, MemoryBudget(host=budget.host)):
        yield [(placement.lean_load,), (halve, placement.lean_load)]
        yield [(placement.no_offload,)]
        yield [(placement.partitioned_load,)]
    yield [(shard,)]
    if steps_too_large and not workload.on_cpu:
        yield [(offload,), (shard, offload), (offload, offload), (shard, offload, offload)]
        yield _with_more_gpus(workload)
    yield [(halve,)]
    if steps_too_large:
        yield [(changes.eight_bit_optimizer,), (halve, changes.eight_bit_optimizer)]
    yield [(changes.lora,), (halve, changes.lora), (shard, changes.lora), (shard, halve, changes.lora)]
    yield [(changes.qlora,)]
    if steps_too_large and training.seq_len:
        lengths = [length for length in SHORTER if length < training.seq_len]
        yield [(partial(changes.shorter_sequences, length=length),) for length in lengths]


def _with_more_gpus(workload: Workload) -> Idea:
    """List ever larger jobs: first the node is filled, then the nodes are doubled."""
    shards_its_weights = workload.training.strategy in ("fsdp", "zero3")
    ranks, nodes = workload.ranks, workload.nodes
    ways: Idea = []
    while nodes < MOST_NODES:
        if ranks < GPUS_IN_A_NODE:
            ranks = min(2 * ranks, GPUS_IN_A_NODE)
        else:
            nodes *= 2
        grow = partial(placement.more_gpus, ranks=ranks, nodes=nodes)
        if shards_its_weights:
            ways.append((grow,))
        else:
            ways.append((grow, placement.full_sharding))
    return ways


def _first_that_fits(start: AdjustedJob, idea: Idea, budget: MemoryBudget) -> AdjustedJob | None:
    """Carry out an idea in the first way that fits, with as little else as it takes."""
    for adjusters in idea:
        plan = apply_all(start, adjusters)
        if plan:
            plan = _with_fitting_steps(plan, budget.for_steps(plan.workload))
        if plan:
            plan = _with_fitting_host(plan, budget)
        if plan and plan.adjustments:
            return plan
    return None


def _with_fitting_steps(plan: AdjustedJob, budget: MemoryBudget) -> AdjustedJob | None:
    """Shrink the micro batch until a step fits. Where none does, a job that is changed anyway saves more."""
    fitting = _with_fitting_batch(plan, budget)
    if fitting or not plan.adjustments:
        return fitting
    for adjust in (changes.checkpointing, changes.smaller_evaluation):
        plan = adjust(plan) or plan
        fitting = _with_fitting_batch(plan, budget)
        if fitting:
            return fitting
    return None


def _with_fitting_batch(plan: AdjustedJob, budget: MemoryBudget) -> AdjustedJob | None:
    """Take the largest divisor of the micro batch that fits."""
    batch = plan.workload.training.micro_batch
    if fits(plan.workload, budget):
        return plan
    if batch == 1:
        return None
    smallest = changes.smaller_batch(plan, 1)
    if not fits(smallest.workload, budget):
        return None
    for size in range(min(batch // 2, LARGEST_BATCH), 1, -1):
        if batch % size:
            continue
        smaller = changes.smaller_batch(plan, size)
        if fits(smaller.workload, budget):
            return smaller
    return smallest


def _with_fitting_host(plan: AdjustedJob, budget: MemoryBudget) -> AdjustedJob | None:
    """Load and save more leanly, where the RAM needs that. Any further node is taken to have as much as this one."""
    if not fits(plan.workload, MemoryBudget(host=budget.host)):
        plan = placement.lean_load(plan) or plan
    if not fits(plan.workload, MemoryBudget(save=budget.save)):
        plan = placement.sharded_saves(plan) or plan
    if fits(plan.workload, budget):
        return plan
    return None


def _adds_nothing(plan: AdjustedJob, earlier: AdjustedJob) -> bool:
    """Tell whether a plan is an earlier one with more added, or allows no larger batch than a plain split does."""
    substance = _beyond_the_batch(earlier)
    if not substance:
        return plan.workload.training.micro_batch <= earlier.workload.training.micro_batch
    return substance <= _beyond_the_batch(plan)


def _beyond_the_batch(plan: AdjustedJob) -> set[Adjustment]:
    return {adjustment for adjustment in plan.adjustments if not adjustment.splits_batch}


def _suggestion(plan: AdjustedJob) -> Suggestion:
    workload, adjustments = plan.workload, plan.adjustments
    host = host_need(workload)
    upgrades = [adjustment.upgrade for adjustment in adjustments if adjustment.upgrade]
    return Suggestion(
        change=listing(adjustment.description for adjustment in adjustments),
        edits=plan.edits,
        installs=tuple(f"pip install '{upgrade.package}>={upgrade.since}'" for upgrade in upgrades),
        gpu=gpu_need(workload, with_low=False).free.expected,
        host=max(host.load.expected, host.train.expected),
        changes_result=any(adjustment.changes_result for adjustment in adjustments),
        more_gpus=workload.world > plan.original.world,
        ranks=workload.world,
    )
