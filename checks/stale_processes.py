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
    for suspended in (False, True):
        if group := [each for each in processes.leftovers if each.suspended == suspended]:
            yield _leftovers(group, processes, gpus)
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


def _leftovers(group: Sequence[Leftover], processes: Processes, gpus: Gpus | None) -> Finding:
    pids = {each.process.pid for each in group}
    on_gpus = gpus.held_by(pids) if gpus else {}
    ports = sorted({port for each in group for port in each.ports})
    held = [f"{size(sum(on_gpus.values()))} on GPU {listing(on_gpus)}"] if on_gpus else []
    held += [f"port {listing(ports, 3)}"] if ports else []
    held += [f"{size(sum(each.process.resident for each in group))} of RAM"]
    leaders = [each for each in group if each.kind == ("launcher" if each.suspended else "rank")] or group
    first, are = leaders[0], "is" if len(leaders) == 1 else "are"
    clean = f"  {processes.clean_command(group)}"
    if first.suspended:
        summary = f"{count(len(leaders), 'launcher')} {are} suspended, as by Ctrl-Z"
        fix = f"Resume it with `fg` in its shell, or end it:\n{clean}"
    else:
        summary = f"{count(len(leaders), first.kind)} of an earlier run {are} still alive"
        fix = f"End {'them' if leaders[1:] else 'it'}:\n{clean}"
    return warned(
        summary,
        cause=f"{'The run' if first.suspended else 'The launcher is gone, but the run'} still holds {listing(held)}. "
        f"{'One of them' if leaders[1:] else 'It'} is {first.process.describe()}.",
        fix=fix,
        fault="node",
        data={"pids": sorted(pids), "ports": ports, "gpu_memory": sum(on_gpus.values())},
    )
