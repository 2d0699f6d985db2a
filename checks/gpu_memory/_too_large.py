"""A job that is too large for its GPUs, or may be."""

from collections.abc import Iterable

from preflight.core.findings import Finding, flagged
from preflight.core.text import listing, size
from preflight.memory.breakdown import SEE_FIT
from preflight.memory.budget import MemoryBudget, whole_budget
from preflight.memory.gpu import PARTS
from preflight.memory.room import is_held, is_spread, total_of
from preflight.memory.suggest import Suggestion, suggestions

from .._memory import FixSteps, needs, offer, settling
from ._demand import GpuDemand
from ._occupied import describe_holder

PARTS_NAMED = 3  # the largest, in the cause


def too_large(demand: GpuDemand, may_escape: bool) -> Finding:
    """Report a job that other processes' leaving would not make fit."""
    gpu, need = demand.fullest, demand.need.free
    room = total_of(gpu) if demand.job.per_task else demand.free  # a task's siblings may hold the rest
    certain = need.low > room and not may_escape
    fix = [*_smallest_change(demand), SEE_FIT]
    if not certain:
        fix = settling(demand.workload) + fix
    where = "the GPUs have" if is_spread(demand.workload) else f"GPU {gpu.index} has"
    return flagged(
        f"a rank {needs(need, demand.free)}; {where} {size(demand.free)} free",
        certain=certain,
        cause=_cause(demand, certain),
        fix=fix,
    )


def _cause(demand: GpuDemand, certain: bool) -> str:
    need, training = demand.need, demand.workload.training
    if certain:
        outcome = "would"
    elif need.free.expected > demand.free:
        outcome = "will probably"
    else:
        outcome = "may"
    largest = sorted(PARTS, key=lambda name: need.parts[name], reverse=True)[:PARTS_NAMED]
    parts = listing(f"{name} {size(need.parts[name])}" for name in largest if need.parts[name])
    cause = f'The job {outcome} end in "CUDA out of memory". Its peak is in the {need.phase}: {parts}.'
    may_be_shorter = training.seq_len and training.certain("seq_len") and not training.packed
    length_decides = largest[0] in ("activations", "logits")
    if length_decides and training.is_observed("seq_len"):
        cause += f" The longest row has {training.seq_len} tokens."
    elif may_be_shorter and length_decides and not certain:
        cause += f" That is if sequences reach the limit of {training.seq_len} tokens."
    if is_held(demand.fullest) and not is_spread(demand.workload):
        cause += f" {describe_holder(demand.fullest, demand.holders)}"
    return cause


def _smallest_change(demand: GpuDemand) -> FixSteps:
    """Offer what makes the whole job fit. What would fit only the GPUs is offered with the RAM that it lacks."""
    workload, job = demand.workload, demand.job
    ram = demand.memory.headroom if demand.memory else None
    same_gpus, more_gpus = _first_of_each_kind(suggestions(workload, job, whole_budget(demand.free, ram)))
    offers = _offers(demand, same_gpus, more_gpus)
    keeps_the_result = same_gpus is not None and not same_gpus.changes_result
    if more_gpus or keeps_the_result:
        return offers
    if ram is not None:
        same_gpus, more_gpus = _first_of_each_kind(suggestions(workload, job, MemoryBudget(gpu=demand.free)))
        if offers and more_gpus:
            offers.append(f"For the same result, run it with {more_gpus.change}, and more RAM than this node has.")
        elif not offers and (same_gpus or more_gpus):
            offers = [*_offers(demand, same_gpus, more_gpus), f"It would also need more RAM than the {size(ram)} here."]
    return offers or ["It needs larger GPUs, or a smaller model."]


def _first_of_each_kind(found: Iterable[Suggestion]) -> tuple[Suggestion | None, Suggestion | None]:
    """Pick the first suggestion for the same GPUs, and one for more GPUs if that comes before it."""
    more_gpus = None
    for suggestion in found:
        if not suggestion.more_gpus:
            return suggestion, more_gpus
        more_gpus = more_gpus or suggestion
    return None, more_gpus


def _offers(demand: GpuDemand, same_gpus: Suggestion | None, more_gpus: Suggestion | None) -> FixSteps:
    """Lead with what can be done on this machine."""
    idle = [gpu for gpu in demand.gpus.devices if not is_held(gpu)]
    if same_gpus and more_gpus:
        node_has_them = demand.workload.nodes == 1 and more_gpus.ranks <= len(idle)
        if node_has_them:
            return offer(more_gpus, more_gpus.gpu) + offer(same_gpus, same_gpus.gpu, "With no more GPUs, it")
        return [*offer(same_gpus, same_gpus.gpu), f"For the same result, run it with {more_gpus.change}."]
    only = same_gpus or more_gpus
    return offer(only, only.gpu) if only else []
