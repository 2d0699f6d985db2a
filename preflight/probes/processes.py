"""Ranks whose launcher is gone or suspended, and the processes that hold the GPUs."""

import fnmatch
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from preflight.facts.gpus import Gpus
from preflight.facts.processes import GpuHolders, Leftover, Processes
from preflight.facts.request import Environ, Options
from preflight.plugins import Unavailable, probe
from preflight.probes import _proc
from preflight.probes._proc import Stat

# Only a launcher sets all of one row. RANK alone may come from Kubeflow, srun or a person.
MARKS = (
    (b"\0TORCHELASTIC_RUN_ID=", b"\0TORCHELASTIC_RESTART_COUNT=", b"\0LOCAL_RANK="),
    (b"\0CROSS_RANK=", b"\0CROSS_SIZE=", b"\0LOCAL_SIZE=", b"\0LOCAL_RANK="),
)
IDENTITY = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE", "MASTER_ADDR", "MASTER_PORT", "RANK")
REAPERS = (
    "systemd",
    "init",
    "tini",
    "dumb-init",
    "docker-init",
    "catatonit",
    "conmon",
    "containerd-shim",
    "slurmstepd",
)
NOTEBOOKS = ("ipykernel", "jupyter")


@probe
def processes(environ: Environ, options: Options) -> Processes:
    marked, closed = {}, []
    if not (pids := _proc.pids()):
        raise Unavailable("/proc is not mounted")
    for pid in pids:
        if (block := _proc.read(pid, "environ")) is None:
            closed.append(pid)
        elif b"LOCAL_RANK=" in block and any(all(mark in b"\0" + block for mark in row) for row in MARKS):
            marked[pid] = _proc.stat(pid)
    found = {pid: status for pid, status in marked.items() if status and pid != os.getpid()}
    leftovers = tuple(_leftovers(found, environ.variables, options.never_stale)) if found else ()
    return Processes(
        leftovers=leftovers, ranks=tuple(found), hidden=sum(map(_may_be_an_orphan, closed)), only_ours=1 not in pids
    )


def _leftovers(marked: dict[int, Stat], ours: Mapping[str, str], spared: tuple[str, ...]) -> Iterator[Leftover]:
    children = defaultdict(list)
    for status in marked.values():
        children[status.parent].append(status)
    orphans: list[Stat] = []
    live: list[Stat] = []
    stopped: list[Stat] = []
    for pid in children.keys() - marked.keys():
        parent = _proc.stat(pid)
        for rank in children[pid]:
            (orphans if parent and _adopted(rank, parent) else live).append(rank)
        if parent and parent.state == "T" and _proc.is_launcher(parent) and not _slurm_suspended(pid, ours):
            stopped.append(parent)
    ports = {socket.inode: socket.port for socket in _proc.sockets()} if orphans or stopped else {}

    def family(root: Stat) -> list[Stat]:
        members = [root]
        for member in members:
            members += children.get(member.pid, ())
        return members

    def listening(status: Stat) -> tuple[int, ...]:
        return tuple(sorted({ports[target] for target in _proc.descriptors(status.pid) if target in ports}))

    for root in sorted(orphans + stopped):
        members, suspended = family(root), root in stopped
        lines = [" ".join(_proc.command(member.pid)) for member in members]
        if any(fnmatch.fnmatchcase(line, f"*{pattern}*") for line in lines for pattern in (*spared, *NOTEBOOKS)):
            continue
        if not suspended and (_started_by(root, live) or not any(_does_ranks_work(m, listening(m)) for m in members)):
            continue
        for member in members:
            if process := _proc.describe(member.pid, ours):
                is_rank = member.parent == root.pid if suspended else member is root and not _is_loader(member)
                kind: Any = "launcher" if suspended and member is root else "rank" if is_rank else "worker"
                yield Leftover(process=process, kind=kind, suspended=suspended, ports=listening(member))


def _adopted(rank: Stat, parent: Stat) -> bool:
    """Whether the parent only inherited the rank. Any program that has torch loaded may be its launcher."""
    if _proc.is_launcher(parent):
        return False
    if parent.name.startswith(REAPERS):
        return True
    if "python" in os.path.basename(_proc.command(parent.pid)[0]):
        libraries = _proc.read(parent.pid, "maps")
        if libraries is None or b"libtorch" in libraries:
            return False
    return parent.pid == 1 or rank.session != parent.session


def _started_by(orphan: Stat, live: list[Stat]) -> bool:
    """A running rank's daemon, such as a tracker's service, inherits its marks and is adopted too."""
    theirs = _identity(orphan.pid)
    is_rank = _proc.command(orphan.pid)[1:2] == ["-u"] and orphan.session == orphan.pid
    return any(
        orphan.session == rank.pid or (not is_rank and _identity(rank.pid) == theirs)
        for rank in live
        if rank.started <= orphan.started
    )


def _identity(pid: int) -> tuple[str | None, ...]:
    return tuple(map(_proc.variables(pid).get, IDENTITY))


def _is_loader(status: Stat) -> bool:
    return status.name.startswith("pt_data_worker") or "--multiprocessing-fork" in _proc.command(status.pid)


def _does_ranks_work(status: Stat, ports: tuple[int, ...]) -> bool:
    """Launchers run `python -u`. Anything else with their marks may be a daemon that a rank once started."""
    if _proc.command(status.pid)[1:2] == ["-u"] or _is_loader(status) or _proc.has_gpu_open(status.pid):
        return True
    return _proc.variables(status.pid).get("MASTER_PORT", "") in map(str, ports)


def _slurm_suspended(pid: int, ours: Mapping[str, str]) -> bool:
    """Slurm stops the jobs that it preempts, and resumes or ends them itself."""
    return _proc.variables(pid).get("SLURM_JOB_ID") not in (None, ours.get("SLURM_JOB_ID"))


def _may_be_an_orphan(pid: int) -> bool:
    """For a process whose environment is closed to us: it looks like a rank, and process 1 is its parent."""
    words = _proc.command(pid)
    if words[1:2] != ["-u"] or "python" not in words[0] or not (status := _proc.stat(pid)) or status.parent != 1:
        return False
    init = _proc.stat(1)
    return not (init and _proc.is_launcher(init))


@probe
def gpu_holders(gpus: Gpus, environ: Environ) -> GpuHolders:
    named = sorted({user.pid for gpu in gpus.devices for user in gpu.users})
    described = (_proc.describe(pid, environ.variables) for pid in named)
    return GpuHolders(tuple(process for process in described if process and process.gpu_open is not False))
