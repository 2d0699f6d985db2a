"""Words that the memory checks share."""

from preflight.facts.host import HostMemory
from preflight.facts.job import Job
from preflight.facts.workload import Workload
from preflight.memory.assumptions import guesses
from preflight.memory.estimate import Range
from preflight.memory.suggest import Room, suggestions
from preflight.text import listing, size


def figures(need: Range, free: int) -> dict[str, int]:
    return {"free": free, "needed": need.expected, "low": need.low, "high": need.high}


def needs(need: Range, free: int) -> str:
    """As in "needs about 19 GiB". Where only the high end is too much, that is the figure."""
    return f"needs about {size(need.expected)}" if need.expected > free else f"may need up to {size(need.high)}"


def share(need: Range, free: int) -> str:
    """As in "about 19 of 31.7 GiB"."""
    number, unit = size(need.expected).split()
    return f"about {number if size(free).endswith(unit) else size(need.expected)} of {size(free)}"


def host_room(memory: HostMemory) -> str:
    limit = memory.binding
    return f"the cgroup leaves {size(memory.headroom)}" if limit else f"{size(memory.headroom)} is available"


def settling(workload: Workload) -> str:
    """A line for a warning that rests on guesses, or nothing."""
    if not (guessed := dict(list(guesses(workload).items())[:4])):
        return ""
    return f"This assumes {listing(guessed.values())}; if not, say so with {listing(guessed)}.\n"


def smallest_change(workload: Workload, job: Job, whole: Room, own: Room) -> str:
    """A fix that makes the whole job fit or, failing that, mends the shortage in `own`. Empty if there is none."""
    offers: list[str] = []
    for room in (whole, own):
        for each in suggestions(workload, job, room):
            need = size(each.host if own.gpu is None else each.gpu)
            lead = "With no more GPUs, it" if offers else "It"
            words = (
                f"{lead} would take about {need} with {each.change}{', which changes the result' * each.changes_result}"
            )
            offers.append("\n  ".join((words + (":" if each.lines else "."), *each.lines)))
            if not each.more_gpus:
                break
        if offers:
            break
    return "\n".join(offers)
