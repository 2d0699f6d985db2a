"""Words that the memory checks share."""

from preflight.core.findings import Finding, unknown, warned
from preflight.core.text import listing, quote, size
from preflight.facts.host import HostMemory
from preflight.facts.job import Job
from preflight.facts.workload import Workload
from preflight.memory.assumptions import TUNINGS, guesses
from preflight.memory.estimate import Range
from preflight.memory.suggest import MemoryBudget, Suggestion, suggestions
from preflight.memory.unfavourable import SAVINGS
from preflight.memory.unmodelled import Estimate, affecting


def figures(need: Range, free: int) -> dict[str, int]:
    return {"free": free, "needed": need.expected, "low": need.low, "high": need.high}


def needs(need: Range, free: int) -> str:
    """As in "needs about 19 GiB". Where only the high end is too much, that is the figure."""
    return f"needs about {size(need.expected)}" if need.expected > free else f"may need up to {size(need.high)}"


def host_room(memory: HostMemory) -> str:
    limit = memory.binding
    return f"the cgroup leaves {size(memory.headroom)}" if limit else f"{size(memory.headroom)} is available"


def settling(workload: Workload) -> str:
    """A line for a warning that rests on guesses, or nothing."""
    if not (guessed := dict(list(guesses(workload).items())[:4])):
        return ""
    return f"This assumes {listing(guessed.values())}; if not, say so with {listing(guessed)}.\n"


def not_modelled(workload: Workload, estimate: Estimate) -> Finding | None:
    """What to say where the job uses something that makes this estimate wrong."""
    if features := affecting(workload.training, estimate):
        return unknown(f"not modelled: {listing(features)}")
    return None


def resting_on(workload: Workload, fields: list[str], summary: str, outcome: str) -> Finding:
    """Warn that the job fits only if these guessed savings are really made."""
    training = workload.training
    savings, options, places = [], [], []
    for field in fields:
        saving, value, where = SAVINGS[field], getattr(training, field), training.sources[field].where
        words = TUNINGS[value] if field == "tuning" else saving.words.format(value)
        savings.append(words)
        places.append(f"{words} ({where})" if where else words)
        if field not in ("device_map", "low_cpu_mem_usage"):
            option = "--" + field.replace("_", "-")
            options.append(option if value is True else f"{option} {quote(str(value))}")
    fix = f"Make sure that the job uses {listing(savings)}."
    if options:
        fix += f" If it does, tell preflight:\n  {' '.join(options)}"
    return warned(
        f"fits only with {listing(savings)}; else {summary}",
        cause=f"The job may use {listing(places)}, but that could not be confirmed. If it doesn't, {outcome}.",
        fix=fix,
    )


def undecided(workload: Workload) -> Finding | None:
    """What to say in place of a warning, where the job is not the one that was estimated."""
    training = workload.training
    if training.deepspeed and not training.deepspeed.config and not training.certain("strategy"):
        return unknown("DeepSpeed's config was not read", fix="pass --strategy")
    return None


def smallest_change(workload: Workload, job: Job, whole: MemoryBudget, own: MemoryBudget, gpus_here: int = 0) -> str:
    """A fix that makes the whole job fit or, failing that, mends the shortage in `own`. Empty if there is none."""
    here = grown = None
    for room in (whole, own):
        for each in suggestions(workload, job, room):
            if not each.more_gpus:
                here = each
                break
            grown = grown or each
        if here:
            break
    if own.gpu is None:  # more ranks only take more of the host's RAM
        return _offer("It", here, here.host) if here else ""
    if grown and (not here or (workload.nodes == 1 and grown.ranks <= gpus_here)):
        fewer = "\n" + _offer("With no more GPUs, it", here, here.gpu) if here else ""
        return _offer("It", grown, grown.gpu) + fewer
    larger = f"\nFor the same result, run it with {grown.change}." if grown else ""
    return _offer("It", here, here.gpu) + larger if here else ""


def _offer(subject: str, offer: Suggestion, need: int) -> str:
    caveat = ", which changes the result" * offer.changes_result
    words = f"{subject} would take about {size(need)} with {offer.change}{caveat}"
    return "\n  ".join((words + (":" if offer.lines else "."), *offer.lines))
