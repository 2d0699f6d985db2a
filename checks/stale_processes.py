"""stale-processes: what earlier runs left alive."""

from collections.abc import Iterator, Sequence

from preflight.core.findings import Finding, passed, unknown, warned
from preflight.core.plugins import check
from preflight.core.text import count, listing, size
from preflight.facts.gpus import Gpus
from preflight.facts.processes import Leftover, Processes

MOST_NAMED = 3


@check("stale-processes")
def no_leftovers(processes: Processes, gpus: Gpus | None) -> Iterator[Finding]:
    """No rank of an earlier run has outlived its launcher, and no launcher is suspended."""
    orphaned = [each for each in processes.leftovers if not each.suspended]
    if orphaned:
        yield _orphaned(orphaned, processes, gpus)
    suspended = [each for each in processes.leftovers if each.suspended]
    if suspended:
        yield _suspended(suspended, processes, gpus)
    unreadable = [each.process for each in processes.spared if each.unreadable]
    if unreadable:
        yield unknown(
            f"{count(len(unreadable), 'orphan')} with a changed title may be leftover ranks",
            fix="run as root",
            notes=tuple(process.describe() for process in unreadable),
        )
    if processes.hidden:
        yield unknown(f"{count(processes.hidden, 'process')} of other users may be leftover ranks", fix="run as root")
    if processes.leftovers or processes.hidden or unreadable:
        return
    if processes.spared:
        yield passed(
            f"no sure leftover; {count(len(processes.spared), 'process')} detached or paused",
            notable=True,
            notes=tuple(f"{each.process.describe()}; {each.reason}" for each in processes.spared[:MOST_NAMED]),
        )
    elif processes.only_ours:
        yield passed("no rank of yours is left; other users' are hidden", notable=True)
    else:
        yield passed("no rank of an earlier run is alive")


def _orphaned(group: Sequence[Leftover], processes: Processes, gpus: Gpus | None) -> Finding:
    leaders = _of_kind(group, "rank")
    verb, pronoun = ("is", "it") if len(leaders) == 1 else ("are", "them")
    return warned(
        f"{count(len(leaders), leaders[0].kind)} of an earlier run {verb} still alive",
        cause=f"The launcher is gone, but the run still holds {_holdings(group, gpus)}. {_example(leaders)}",
        fix=f"End {pronoun}:\n  {processes.clean_command(group)}",
        fault="node",
        data=_data(group, gpus),
    )


def _suspended(group: Sequence[Leftover], processes: Processes, gpus: Gpus | None) -> Finding:
    leaders = _of_kind(group, "launcher")
    verb = "is" if len(leaders) == 1 else "are"
    return warned(
        f"{count(len(leaders), 'launcher')} {verb} suspended, as by Ctrl-Z",
        cause=f"The run still holds {_holdings(group, gpus)}. {_example(leaders)}",
        fix=f"Resume it with `fg` in its shell, or end it:\n  {processes.clean_command(group)}",
        fault="node",
        data=_data(group, gpus),
    )


def _of_kind(group: Sequence[Leftover], kind: str) -> Sequence[Leftover]:
    """Pick those that the summary counts: the ones of this kind, or all if there is none."""
    return [each for each in group if each.kind == kind] or group


def _example(leaders: Sequence[Leftover]) -> str:
    subject = "It" if len(leaders) == 1 else "One of them"
    return f"{subject} is {leaders[0].process.describe()}."


def _holdings(group: Sequence[Leftover], gpus: Gpus | None) -> str:
    held = []
    if on_gpus := _gpu_memory(group, gpus):
        held.append(f"{size(sum(on_gpus.values()))} on GPU {listing(on_gpus)}")
    if ports := _ports(group):
        held.append(f"port {listing(ports, 3)}")
    held.append(f"{size(sum(each.process.resident for each in group))} of RAM")
    return listing(held)


def _data(group: Sequence[Leftover], gpus: Gpus | None) -> dict[str, object]:
    return {
        "pids": sorted({each.process.pid for each in group}),
        "ports": _ports(group),
        "gpu_memory": sum(_gpu_memory(group, gpus).values()),
    }


def _gpu_memory(group: Sequence[Leftover], gpus: Gpus | None) -> dict[int, int]:
    if gpus is None:
        return {}
    return gpus.held_by({each.process.pid for each in group})


def _ports(group: Sequence[Leftover]) -> list[int]:
    ports: set[int] = set()
    for each in group:
        ports.update(each.ports)
    return sorted(ports)
