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
CAP_IPC_LOCK = 1 << 14
CAP_SYS_NICE = 1 << 23
SECCOMP_FILTER = "2"


@probe
def shared_memory() -> SharedMemory:
    """Measure /dev/shm. Segments in use are unlinked, so only the file system's own count sees them."""
    if not SHM.is_dir():
        return SharedMemory(total=0, free=0, writable=False)
    space = os.statvfs(SHM)
    writable = os.access(SHM, os.W_OK)
    if not space.f_blocks:
        return SharedMemory(total=None, free=None, writable=writable)
    total = space.f_blocks * space.f_frsize
    free = space.f_bavail * space.f_frsize
    leftovers = _leftovers() if free < total else 0
    return SharedMemory(total=total, free=free, writable=writable, leftovers=leftovers)


def _leftovers() -> int:
    """Sum the bytes in files that NCCL and torch made."""
    held = 0
    with contextlib.suppress(PermissionError), os.scandir(SHM) as entries:
        for entry in itertools.islice(entries, MOST_SHM_FILES):
            if entry.name.startswith(("nccl-", "torch_")):
                with contextlib.suppress(FileNotFoundError):
                    held += 512 * entry.stat().st_blocks
    return held


@probe
def rdma(environ: Environ) -> Rdma:
    found = map(_port, sorted(Path("/sys/class/infiniband").glob("*/ports/[0-9]*")))
    # NCCL takes no other kind; AWS's EFA has a plugin of its own [transport/net_ib/init.cc].
    ports = tuple(port for port in found if port.link_layer in ("InfiniBand", "Ethernet"))
    openable = any(os.access(device, os.R_OK | os.W_OK) for device in Path("/dev/infiniband").glob("uverbs*"))
    verbs = not ports or any(any(elf.locate(name, environ)) for name in ("libibverbs.so.1", "libibverbs.so"))
    return Rdma(ports=ports, openable=openable, verbs=verbs)


def _port(folder: Path) -> RdmaPort:
    def read(name: str) -> str:
        """Read a file of the port's, without the number in "4: ACTIVE"."""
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
    user_threads, _ = _rlimit(resource.RLIMIT_NPROC)
    pids_max, pids_used = _tightest_pids(cgroups or Cgroups())
    return Limits(
        memlock=memlock,
        memlock_hard=memlock_hard,
        open_files=open_files,
        open_files_hard=open_files_hard,
        user_threads=user_threads if os.getuid() else None,
        pids_max=pids_max,
        pids_used=max(pids_used - int(status.get("Threads", 0)), 0),  # ours are gone before the job starts
        may_lock=bool(capabilities & CAP_IPC_LOCK),
        numa_filtered=status.get("Seccomp") == SECCOMP_FILTER and not capabilities & CAP_SYS_NICE,
    )


def _tightest_pids(cgroups: Cgroups) -> tuple[int | None, int]:
    """Find the limit and the use of the cgroup that has room for the fewest threads."""
    groups = []
    for folder in cgroups.pids:
        most = read_number(folder / "pids.max")
        if most is not None:
            groups.append((most, read_number(folder / "pids.current") or 0))
    if not groups:
        return None, 0
    return min(groups, key=lambda group: group[0] - group[1])


def _rlimit(kind: int) -> list[int | None]:
    """Read a soft and a hard limit. None is no limit."""
    return [None if value == resource.RLIM_INFINITY else value for value in resource.getrlimit(kind)]


@probe
def cpus(cgroups: Cgroups | None) -> Cpus:
    allowed = len(os.sched_getaffinity(0))
    quotas = [_quota(folder) for folder in (cgroups or Cgroups()).cpu]
    tightest = min((quota for quota in quotas if quota), default=None)
    return Cpus(total=os.cpu_count() or allowed, allowed=allowed, quota=tightest)


def _quota(folder: Path) -> float | None:
    """Read a cgroup's quota, in CPUs. Version 2 writes "max" for none, and version 1 writes -1."""
    text = read_kernel(folder / "cpu.max")
    if not text:
        text = f"{read_kernel(folder / 'cpu.cfs_quota_us')} {read_kernel(folder / 'cpu.cfs_period_us')}"
    found = re.fullmatch(r"(\d+) ([1-9]\d*)", text)
    if not found:
        return None
    return int(found[1]) / int(found[2])
