"""The machine, its memory, and the control groups above this process [kernel admin-guide/cgroup-v1, cgroup-v2]."""

import os
import re
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from preflight.core.plugins import Unavailable, probe
from preflight.facts.host import Cgroups, GpuShare, Host, HostMemory, Login, MemoryLimit
from preflight.facts.request import Environ
from preflight.system import proc
from preflight.system.files import read_kernel, read_number

UNLIMITED = 2**62  # version 1 writes nearly 2**63 for no limit
SCHEDULERS = {"PBS_JOBID": "PBS job", "LSB_JOBID": "LSF job", "_CONDOR_JOB_AD": "HTCondor job"}
SLURM_BINDS_TASKS = ("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_NTASKS_PER_GPU", "SLURM_GPU_BIND")


@probe
def host(environ: Environ) -> Host:
    env, system = environ.variables, os.uname()
    signs: dict[Any, object] = {
        "kubernetes": "KUBERNETES_SERVICE_HOST" in env or os.path.exists("/run/secrets/kubernetes.io"),
        "apptainer": "APPTAINER_CONTAINER" in env or "SINGULARITY_CONTAINER" in env,
        "podman": os.path.exists("/run/.containerenv"),
        "docker": os.path.exists("/.dockerenv"),
        "other": "container" in env or "ENROOT_PID" in env or "RUNPOD_POD_ID" in env,
    }
    container = next((name for name, seen in signs.items() if seen), None)
    return Host(
        name=system.nodename,
        container=container,
        slurm_job=env.get("SLURM_JOB_ID"),
        uid=os.geteuid(),
        architecture=system.machine,
        gpu_share=_container_share(env, container) or _scheduler_share(env),
    )


def _container_share(env: Mapping[str, str], container: str | None) -> GpuShare | None:
    """NVIDIA's runtime lists the container's GPUs in a variable, or leaves a word such as "void" there."""
    listed = env.get("NVIDIA_VISIBLE_DEVICES")
    owner = "pod" if container == "kubernetes" else "container"
    if listed and re.match(r"\d|GPU-", listed):
        return GpuShare(owner=owner, granted=len(set(listed.strip(",").split(","))))
    if container == "kubernetes":
        return GpuShare(owner=owner, asked_for_all=listed == "all")
    if listed not in (None, "all"):
        return GpuShare(owner=owner)
    return None


def _scheduler_share(env: Mapping[str, str]) -> GpuShare | None:
    """Slurm's Prolog and Epilog have a job's variables, but run outside its cgroup and see the whole node."""
    outside_the_job = env.get("SLURM_SCRIPT_CONTEXT", "").endswith("_slurmd")
    if "SLURM_JOB_ID" in env and not outside_the_job:
        on_node = env.get("SLURM_GPUS_ON_NODE", "")
        told = re.fullmatch(r"[0-9]{1,4}", on_node) and not any(name in env for name in SLURM_BINDS_TASKS)
        return GpuShare(owner="Slurm job", granted=int(on_node) if told else None)
    return next((GpuShare(owner=owner) for name, owner in SCHEDULERS.items() if name in env), None)


@probe
def cgroups() -> Cgroups:
    return read_cgroups(read_kernel("/proc/self/cgroup") or "", read_kernel("/proc/self/mountinfo") or "")


def read_cgroups(membership: str, mounts: str) -> Cgroups:
    groups: dict[str, PurePosixPath] = {}
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    mounted: dict[str, tuple[str, Path]] = {}
    for line in mounts.splitlines():
        fields, _, system = line.partition(" - ")
        kind, *_, options = system.split(" ")
        if kind in ("cgroup", "cgroup2"):
            root, point = map(proc.unescape, fields.split(" ")[3:5])
            mounted |= dict.fromkeys(options.split(",") if kind == "cgroup" else [""], (root, Path(point)))

    def folders(controller: str) -> tuple[Path, ...]:
        key = controller if controller in groups else ""  # on a hybrid host, version 1 has the controllers
        if key not in groups or key not in mounted:
            return ()
        (root, point), group = mounted[key], groups[key]
        tails = [str(group.relative_to(root))] if group.is_relative_to(root) and ".." not in group.parts else []
        leaves = (point / tail for tail in (*tails, str(group).lstrip("/")) if ".." not in tail)
        leaf = next(filter(os.path.isdir, leaves), point)
        return tuple(folder for folder in (leaf, *leaf.parents) if folder.is_relative_to(point))

    return Cgroups(memory=folders("memory"), cpu=folders("cpu"), pids=folders("pids"))


def counters(path: Path | str) -> dict[str, int]:
    """A file with a name and a number on each line."""
    return {name: int(value) for name, value in re.findall(r"(?m)^([^\s:]+):?\s+(\d+)", read_kernel(path) or "")}


@probe
def host_memory(cgroups: Cgroups) -> HostMemory:
    kibibytes = counters("/proc/meminfo")
    if "MemAvailable" not in kibibytes:
        raise Unavailable("/proc/meminfo can't be read")
    total, available, swap = (kibibytes.get(name, 0) * 1024 for name in ("MemTotal", "MemAvailable", "SwapFree"))
    available += _zfs_cache()
    return HostMemory(
        total=total, available=min(available, total), swap_free=swap, limits=tuple(_limits(cgroups.memory))
    )


def _zfs_cache() -> int:
    """ZFS gives its cache back under pressure, but MemAvailable doesn't count it."""
    found = dict(re.findall(r"(?m)^(size|c_min) +\d+ +(\d+)", read_kernel("/proc/spl/kstat/zfs/arcstats") or ""))
    return max(int(found.get("size", 0)) - int(found.get("c_min", 0)), 0)


def _number(folder: Path, name: str) -> int | None:
    number = read_number(folder / name)
    return number if number is not None and number < UNLIMITED else None


def _limits(folders: tuple[Path, ...]) -> Iterator[MemoryLimit]:
    for folder in folders:
        if folder != folders[0] and _number(folder, "memory.use_hierarchy") == 0:
            continue  # in version 1, such a group's limit doesn't reach its children
        if (usage := _number(folder, "memory.current")) is not None:
            yield from _version_2_limits(folder, usage)
        else:
            yield from _version_1_limits(folder, topmost=folder == folders[-1])


def _version_2_limits(folder: Path, usage: int) -> Iterator[MemoryLimit]:
    stat, limit = counters(folder / "memory.stat"), _number(folder, "memory.max")
    used = usage - sum(stat.get(name, 0) for name in ("active_file", "inactive_file", "slab_reclaimable"))
    if (high := _number(folder, "memory.high")) is not None and (limit is None or high < limit):
        yield MemoryLimit(path=str(folder), limit=high, used=max(used, 0), throttles=True)
    if limit is not None:
        swap = _number(folder, "memory.swap.max")
        yield _hard_limit(folder, limit, used, swap and swap - (_number(folder, "memory.swap.current") or 0))


def _version_1_limits(folder: Path, topmost: bool) -> Iterator[MemoryLimit]:
    stat, limit = counters(folder / "memory.stat"), _number(folder, "memory.limit_in_bytes")
    inherited = stat.get("hierarchical_memory_limit", UNLIMITED)
    if topmost and inherited < (limit or UNLIMITED):
        limit = inherited  # set above what this container may see
    if limit is not None:
        cache = stat.get("total_active_file", 0) + stat.get("total_inactive_file", 0)
        cache += _number(folder, "memory.kmem.usage_in_bytes") or 0  # where large, it is dentries and inodes
        usage, both = _number(folder, "memory.usage_in_bytes") or 0, _number(folder, "memory.memsw.limit_in_bytes")
        yield _hard_limit(folder, limit, usage - cache, both and limit and both - limit)


def _hard_limit(folder: Path, limit: int, used: int, swap: int | None) -> MemoryLimit:
    swap = UNLIMITED if swap is None else max(swap, 0)
    return MemoryLimit(path=str(folder), limit=limit, used=max(used, 0), swap=swap)


@probe
def login(environ: Environ) -> Login:
    env = environ.variables
    terminal = (read_kernel("/proc/self/stat") or "").rpartition(") ")[2].split()[4:5] not in ([], ["0"])
    over_ssh = "SSH_TTY" in env and os.getsid(0) not in (os.getpid(), os.getppid())  # as after setsid
    outlives_logout = "TMUX" in env or "STY" in env or (not terminal and "SLURM_JOB_ID" in env)
    return Login(
        terminal=(terminal or over_ssh) and not outlives_logout,
        ignores_hangup=signal.getsignal(signal.SIGHUP) == signal.SIG_IGN,
    )
