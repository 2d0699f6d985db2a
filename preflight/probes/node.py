"""Shared memory, RDMA ports, resource limits and CPUs."""

import contextlib
import itertools
import os
import re
import resource
from pathlib import Path

from preflight.core.plugins import probe
from preflight.facts.host import Cgroups
from preflight.facts.node import Cpus, Limits, Rdma, RdmaPort, SharedMemory
from preflight.facts.request import Environ
from preflight.system import elf
from preflight.system.files import read_kernel, read_number

SHM = Path("/dev/shm")
MOST_SHM_FILES = 10_000
CAP_IPC_LOCK, CAP_SYS_NICE = 1 << 14, 1 << 23


@probe
def shared_memory() -> SharedMemory:
    """Segments in use are unlinked, so only the file system's own count sees them."""
    if not SHM.is_dir():
        return SharedMemory(total=0, free=0, writable=False)
    space = os.statvfs(SHM)
    writable = os.access(SHM, os.W_OK)
    if not space.f_blocks:
        return SharedMemory(total=None, free=None, writable=writable)
    total, free = space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize
    return SharedMemory(total=total, free=free, writable=writable, leftovers=_leftovers() if free < total else 0)


def _leftovers() -> int:
    held = 0
    with contextlib.suppress(PermissionError), os.scandir(SHM) as entries:
        for entry in itertools.islice(entries, MOST_SHM_FILES):
            with contextlib.suppress(FileNotFoundError):
                held += 512 * entry.stat().st_blocks if entry.name.startswith(("nccl-", "torch_")) else 0
    return held


@probe
def rdma(environ: Environ) -> Rdma:
    found = map(_port, sorted(Path("/sys/class/infiniband").glob("*/ports/[0-9]*")))
    # NCCL takes no other kind; AWS's EFA has a plugin of its own [transport/net_ib/init.cc].
    ports = tuple(port for port in found if port.link_layer in ("InfiniBand", "Ethernet"))
    openable = any(os.access(device, os.R_OK | os.W_OK) for device in Path("/dev/infiniband").glob("uverbs*"))
    return Rdma(ports=ports, openable=openable, verbs=not ports or any(elf.locate("libibverbs.so.1", environ)))


def _port(folder: Path) -> RdmaPort:
    def read(name: str) -> str:
        return (read_kernel(folder / name) or "").rpartition(": ")[2]

    return RdmaPort(
        device=folder.parent.parent.name,
        number=int(folder.name),
        state=read("state"),
        physical=read("phys_state"),
        link_layer=read("link_layer"),
        rate=read("rate"),
    )


@probe
def limits(cgroups: Cgroups | None) -> Limits:
    status = dict(re.findall(r"(?m)^(CapEff|Seccomp|Threads):\s*(\w+)", read_kernel("/proc/self/status") or ""))
    capabilities = int(status.get("CapEff", "0"), 16)
    memlock, memlock_hard = _rlimit(resource.RLIMIT_MEMLOCK)
    open_files, open_files_hard = _rlimit(resource.RLIMIT_NOFILE)
    groups = [
        (most, read_number(folder / "pids.current") or 0)
        for folder in (cgroups.pids if cgroups else ())
        if (most := read_number(folder / "pids.max")) is not None
    ]
    pids_max, pids_used = min(groups, key=lambda group: group[0] - group[1]) if groups else (None, 0)
    return Limits(
        memlock=memlock,
        memlock_hard=memlock_hard,
        open_files=open_files,
        open_files_hard=open_files_hard,
        user_threads=_rlimit(resource.RLIMIT_NPROC)[0] if os.getuid() else None,
        pids_max=pids_max,
        pids_used=max(pids_used - int(status.get("Threads", 0)), 0),  # ours are gone before the job starts
        may_lock=bool(capabilities & CAP_IPC_LOCK),
        numa_filtered=status.get("Seccomp") == "2" and not capabilities & CAP_SYS_NICE,
    )


def _rlimit(kind: int) -> list[int | None]:
    return [None if value == resource.RLIM_INFINITY else value for value in resource.getrlimit(kind)]


@probe
def cpus(cgroups: Cgroups | None) -> Cpus:
    allowed = len(os.sched_getaffinity(0))
    quotas = filter(None, map(_quota, cgroups.cpu if cgroups else ()))
    return Cpus(total=os.cpu_count() or allowed, allowed=allowed, quota=min(quotas, default=None))


def _quota(folder: Path) -> float | None:
    """Version 2 of cgroups writes "max" for none, and version 1 writes -1."""
    version_1 = (read_kernel(folder / name) or "" for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
    found = re.fullmatch(r"(\d+) ([1-9]\d*)", read_kernel(folder / "cpu.max") or " ".join(version_1))
    return int(found[1]) / int(found[2]) if found else None
