"""Ranks whose launcher is gone or suspended, and the processes that hold the GPUs."""

import os

from preflight.core.plugins import Unavailable, probe
from preflight.facts.gpus import Gpus
from preflight.facts.processes import GpuHolders, Processes
from preflight.facts.request import Environ, Options
from preflight.probes import _ranks, _retitled
from preflight.probes._describe import describe, is_launcher
from preflight.probes._leftovers import LeftoverSearch, MarkedProcess
from preflight.system import proc


@probe
def processes(environ: Environ, options: Options) -> Processes:
    pids = proc.pids()
    if not pids:
        raise Unavailable("/proc is not mounted")
    marked: dict[int, MarkedProcess] = {}
    unreadable: list[proc.Stat] = []  # Pythons whose title hides their variables
    closed: list[int] = []  # other users'
    retitled = _retitled.EnvironmentReader()
    for pid in pids:
        if pid == os.getpid():
            continue
        block = proc.read(pid, "environ")
        if block is None:
            closed.append(pid)
            continue
        variables = proc.variables(pid) if b"LOCAL_RANK=" in block else {}
        if not _ranks.has_marks(variables) and _retitled.is_wiped(block) and _ranks.is_python(pid):
            variables = retitled.variables(pid)
            if not variables:
                unreadable += proc.stats([pid])
        if not _ranks.has_marks(variables):
            continue
        if status := proc.stat(pid):
            marked[pid] = MarkedProcess(status, variables)
    search = LeftoverSearch(marked, unreadable, environ.variables, options.never_stale)
    search.run()
    return Processes(
        leftovers=tuple(search.leftovers),
        spared=tuple(search.spared),
        ranks=tuple(marked),
        hidden=sum(map(_may_be_an_orphan, closed)),
        only_ours=1 not in pids,
    )


def _may_be_an_orphan(pid: int) -> bool:
    """Whether a process whose environment is closed to us looks like a rank that process 1 has adopted."""
    argv = proc.command(pid)
    looks_like_a_rank = "python" in argv[0] and argv[1:2] == ["-u"]
    if not looks_like_a_rank:
        return False
    status = proc.stat(pid)
    if not status or status.parent != 1:
        return False
    init = proc.stat(1)
    return not (init and is_launcher(init))


@probe
def gpu_holders(gpus: Gpus, environ: Environ) -> GpuHolders:
    named = sorted({user.pid for gpu in gpus.devices for user in gpu.users})
    described = (describe(pid, environ.variables) for pid in named)
    return GpuHolders(tuple(process for process in described if process and process.gpu_open is not False))
