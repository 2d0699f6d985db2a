"""What the memory checks say in common."""

from typing import TYPE_CHECKING

from preflight.core.edits import AnyEdit, Edit, option_name, texts
from preflight.core.findings import Finding, unknown, warned
from preflight.core.text import listing, size
from preflight.facts.host import HostMemory
from preflight.facts.workload import Workload
from preflight.memory.assumptions import TUNINGS, guesses
from preflight.memory.estimate import Range
from preflight.memory.unfavourable import SAVINGS
from preflight.memory.unmodelled import Estimate, affecting

if TYPE_CHECKING:
    from preflight.memory.suggest import Suggestion

GUESSES_NAMED = 4  # in a fix; --verbose lists them all

FixSteps = list[str | AnyEdit]


def figures(need: Range, free: int) -> dict[str, int]:
    """Give a finding's numbers for programs."""
    return {"free": free, "needed": need.expected, "low": need.low, "high": need.high}


def needs(need: Range, free: int) -> str:
    """Word a need, as in "needs about 19 GiB". Where only the high end is too much, that is the figure."""
    if need.expected > free:
        return f"needs about {size(need.expected)}"
    return f"may need up to {size(need.high)}"


def host_room(memory: HostMemory) -> str:
    if memory.binding:
        return f"the cgroup leaves {size(memory.headroom)}"
    return f"{size(memory.headroom)} is available"


def settling(workload: Workload) -> FixSteps:
    """Say which options would settle the guesses that a warning rests on, if there are any."""
    guessed = guesses(workload)
    fields = list(guessed)[:GUESSES_NAMED]
    if not fields:
        return []
    assumed = listing(guessed[field] for field in fields)
    return [f"This assumes {assumed}; if not, say so with {listing(map(option_name, fields))}."]


def not_modelled(workload: Workload, estimate: Estimate) -> Finding | None:
    """Say so if the job uses something that makes this estimate wrong."""
    if features := affecting(workload.training, estimate):
        return unknown(f"not modelled: {listing(features)}")
    return None


def resting_on(workload: Workload, fields: list[str], summary: str, outcome: str) -> Finding:
    """Warn that the job fits only if these guessed savings are really made."""
    from preflight.job.edits import lines_for

    training = workload.training
    savings, places, settings = [], [], []
    for field in fields:
        value = getattr(training, field)
        saving = TUNINGS[value] if field == "tuning" else SAVINGS[field].words.format(value)
        where = training.sources[field].where
        savings.append(saving)
        places.append(f"{saving} ({where})" if where else saving)
        settings.append(Edit(field, value))
    fix = f"Make sure that the job uses {listing(savings)}."
    if our_options := texts(lines_for(settings, None, training, described=True)):
        fix += f" If it does, tell preflight:\n  {' '.join(our_options)}"
    return warned(
        f"fits only with {listing(savings)}; else {summary}",
        cause=f"The job may use {listing(places)}, but that could not be confirmed. If it doesn't, {outcome}.",
        fix=fix,
    )


def undecided(workload: Workload) -> Finding | None:
    """Say so, in place of a warning, if the job may not be the one that was estimated."""
    training = workload.training
    config_unread = training.deepspeed is not None and not training.deepspeed.config
    if config_unread and not training.certain("strategy"):
        return unknown("DeepSpeed's config was not read", fix="pass --strategy")
    return None


def offer(suggestion: "Suggestion", need: int, subject: str = "It") -> FixSteps:
    """Offer a change, with what the job would then need."""
    sentence = f"{subject} would take about {size(need)} with {suggestion.change}"
    if suggestion.changes_result:
        sentence += ", which changes the result"
    return [f"{sentence}:", *(f"  {command}" for command in suggestion.installs), *suggestion.edits]
