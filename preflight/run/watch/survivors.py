"""Names the processes that outlived the job. They are never signalled: one may be saving, or meant to stay."""

import os
import time
from collections.abc import Iterator, Mapping, Set

from preflight.clean.ending import is_alive
from preflight.core.text import count
from preflight.probes._describe import describe
from preflight.report.layout import wrap
from preflight.run.watch.process_tree import rank_of
from preflight.system import proc
from preflight.system.proc import Stat

LINGERING = 1.0  # seconds that a process may take to follow its launcher
MOST_NAMED = 8


def descendants(excluded: Set[int] = frozenset()) -> list[Stat]:
    """List the processes below ours, parents first. Orphans are among them, since we adopt them."""
    children: dict[int, list[Stat]] = {}
    for status in proc.stats(proc.pids()):
        if status.pid not in excluded:
            children.setdefault(status.parent, []).append(status)
    found = children.pop(os.getpid(), [])
    for status in found:
        found += children.pop(status.pid, [])
    return found


def survivor_lines(not_the_jobs: Set[int], env: Mapping[str, str]) -> Iterator[str]:
    """Give the job's last processes a moment to end, and then name those that are left."""
    until = time.monotonic() + LINGERING
    left = descendants(not_the_jobs)
    while any(map(is_alive, left)) and time.monotonic() < until:
        time.sleep(0.05)
    described = (describe(status.pid, env) for status in descendants(not_the_jobs))
    survivors = [process for process in described if process]
    if not survivors:
        return
    yield from wrap(f"{count(len(survivors), 'process')} outlived the job, and got no signal from preflight:")
    ranks = {process.pid: rank_of(process.pid) for process in survivors}
    for process in survivors[:MOST_NAMED]:
        rank = f"of rank {ranks[process.pid]}, " if ranks[process.pid] else ""
        yield from wrap(rank + process.describe(), "  ", "    ")
    if len(survivors) > MOST_NAMED:
        yield f"  and {len(survivors) - MOST_NAMED} more"
    if any(ranks.values()):
        yield "A rank may still be saving. To see later what is left over:"
        yield "  preflight clean --dry-run"
