"""The memory that this process may use: the machine's, and its control groups' [kernel admin-guide/cgroup-v2]."""

import re
from collections.abc import Iterator
from pathlib import Path

from preflight.core.plugins import Unavailable, probe
from preflight.core.text import KiB
from preflight.facts.host import Cgroups, HostMemory, MemoryLimit
from preflight.system.files import read_kernel, read_number

UNLIMITED = 2**62  # version 1 writes nearly 2**63 for no limit
RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")  # of version 2's memory.stat


@probe
def host_memory(cgroups: Cgroups) -> HostMemory:
    meminfo = counters("/proc/meminfo")
    if "MemAvailable" not in meminfo:
        raise Unavailable("/proc/meminfo can't be read")
    total = meminfo.get("MemTotal", 0) * KiB
    available = meminfo["MemAvailable"] * KiB + _zfs_cache()
    return HostMemory(
        total=total,
        available=min(available, total),
        swap_free=meminfo.get("SwapFree", 0) * KiB,
        limits=tuple(_limits(cgroups.memory)),
    )


def counters(path: Path | str) -> dict[str, int]:
    """Read a file with a name and a number on each line."""
    rows = re.findall(r"(?m)^([^\s:]+):?\s+(\d+)", read_kernel(path) or "")
    return {name: int(value) for name, value in rows}


def _zfs_cache() -> int:
    """Measure the cache that ZFS gives back under pressure, which MemAvailable doesn't count."""
    text = read_kernel("/proc/spl/kstat/zfs/arcstats") or ""
    found = dict(re.findall(r"(?m)^(size|c_min) +\d+ +(\d+)", text))
    return max(int(found.get("size", 0)) - int(found.get("c_min", 0)), 0)


def _number(folder: Path, name: str) -> int | None:
    """Read a cgroup's number. None if the file is missing or sets no limit."""
    number = read_number(folder / name)
    if number is None or number >= UNLIMITED:
        return None
    return number


def _limits(folders: tuple[Path, ...]) -> Iterator[MemoryLimit]:
    for folder in folders:
        if folder != folders[0] and _number(folder, "memory.use_hierarchy") == 0:
            continue  # in version 1, such a group's limit doesn't reach its children
        usage = _number(folder, "memory.current")
        if usage is None:
            yield from _version_1_limits(folder, topmost=folder == folders[-1])
        else:
            yield from _version_2_limits(folder, usage)


def _version_2_limits(folder: Path, usage: int) -> Iterator[MemoryLimit]:
    stat = counters(folder / "memory.stat")
    used = usage - sum(stat.get(name, 0) for name in RECLAIMABLE)
    limit = _number(folder, "memory.max")
    high = _number(folder, "memory.high")
    if high is not None and (limit is None or high < limit):
        yield MemoryLimit(path=str(folder), limit=high, used=max(used, 0), throttles=True)
    if limit is None:
        return
    swap = _number(folder, "memory.swap.max")
    if swap:
        swap -= _number(folder, "memory.swap.current") or 0
    yield _hard_limit(folder, limit, used, swap)


def _version_1_limits(folder: Path, topmost: bool) -> Iterator[MemoryLimit]:
    stat = counters(folder / "memory.stat")
    limit = _number(folder, "memory.limit_in_bytes")
    inherited = stat.get("hierarchical_memory_limit", UNLIMITED)
    if topmost and inherited < (limit or UNLIMITED):
        limit = inherited  # set above what this container may see
    if limit is None:
        return
    usage = _number(folder, "memory.usage_in_bytes") or 0
    cache = stat.get("total_active_file", 0) + stat.get("total_inactive_file", 0)
    cache += _number(folder, "memory.kmem.usage_in_bytes") or 0  # where large, it is dentries and inodes
    with_swap = _number(folder, "memory.memsw.limit_in_bytes")
    swap = None if with_swap is None else with_swap - limit
    yield _hard_limit(folder, limit, usage - cache, swap)


def _hard_limit(folder: Path, limit: int, used: int, swap: int | None) -> MemoryLimit:
    if swap is None:
        swap = UNLIMITED
    return MemoryLimit(path=str(folder), limit=limit, used=max(used, 0), swap=max(swap, 0))
