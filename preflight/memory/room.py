"""How much memory a job will find on its GPUs."""

import re
from collections.abc import Sequence
from dataclasses import replace

from preflight.core.text import GiB, size
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.host import HostMemory
from preflight.facts.job import Job
from preflight.facts.processes import GpuHolders
from preflight.facts.workload import Workload
from preflight.knowledge import versions
from preflight.memory.estimate import host_need

SPREADING = ("auto", "balanced", "balanced_low_0", "sequential")  # values of device_map
DRIVER_RESERVE = GiB  # an idle GPU shows up to this much in use
# Their memory is a NUMA node, into which Linux puts file cache [eth-cscs/cscs-docs, running/known-issues.md].
COHERENT_GPUS = re.compile(r"\bG[HB][23]00\b")


def free_of(gpu: Gpu) -> int:
    return gpu.free or 0


def total_of(gpu: Gpu) -> int:
    """Give a GPU's whole memory or, where that was not seen, what is free."""
    return gpu.total or free_of(gpu)


def is_held(gpu: Gpu) -> bool:
    """Tell whether anything but the driver has memory on a GPU."""
    return bool(gpu.users) or total_of(gpu) - free_of(gpu) > DRIVER_RESERVE


def free_when_idle(gpu: Gpu) -> int:
    """Give the memory that would be free once other processes have left."""
    if is_held(gpu):
        return total_of(gpu)
    return free_of(gpu)


def share(need: int, free: int) -> str:
    """Set a need against what is free, as in "about 19 of 31.7 GiB"."""
    number, unit = size(need).split()
    if size(free).endswith(unit):
        return f"about {number} of {size(free)}"
    return f"about {size(need)} of {size(free)}"


def possible_file_cache(gpu: Gpu) -> int:
    """Count what is in use on a GH200 or GB200 without a process that is seen to hold it."""
    if not COHERENT_GPUS.search(gpu.name) or gpu.free is None or gpu.total is None:
        return 0
    held = sum(user.used or 0 for user in gpu.users)
    return max(gpu.total - gpu.free - held - DRIVER_RESERVE, 0)


def without_file_cache(gpus: Gpus) -> Gpus:
    """Count the file cache as free, where the driver is seen to take that memory back for an allocation."""
    if not versions.DRIVER_EVICTS_FILE_CACHE.surely_holds_for(gpus.driver):
        return gpus
    devices = []
    for gpu in gpus.devices:
        cache = possible_file_cache(gpu)
        users_known = all(user.used is not None for user in gpu.users)
        if cache and users_known:
            devices.append(replace(gpu, free=free_of(gpu) + cache))
        else:
            devices.append(gpu)
    return replace(gpus, devices=tuple(devices))


def is_spread(workload: Workload) -> bool:
    """Tell whether one process lays the model over all its GPUs."""
    return workload.ranks == 1 and workload.training.device_map in SPREADING


def cards(job: Job, workload: Workload, gpus: Gpus, memory: HostMemory | None, holders: GpuHolders | None) -> list[Gpu]:
    """List the job's GPUs whose memory is known, the one with the least free first."""
    gpus = without_file_cache(gpus)
    may_use_any = job.per_task or is_spread(workload)
    candidates = gpus.visible_to(job) if may_use_any else gpus.used_by(job)
    found = [_without_siblings(gpu, holders) for gpu in candidates]
    if memory and any(gpu.unified for gpu in found):  # one pool, which the processes themselves draw on too
        left = max(memory.headroom - host_need(workload).train.low, 0) // len(found)
        found = [replace(gpu, free=left, total=left) for gpu in found]
    found = sorted((gpu for gpu in found if gpu.free is not None), key=free_of)
    if is_spread(workload) and len(found) > 1:
        return [_pooled(found)]
    return found[-workload.ranks :]


def least_free(
    job: Job, workload: Workload, gpus: Gpus | None, memory: HostMemory | None, holders: GpuHolders | None = None
) -> int | None:
    """Give what the fullest of the job's GPUs has free. None if no GPU's memory is known."""
    if gpus is None:
        return None
    return min(map(free_of, cards(job, workload, gpus, memory, holders)), default=None)


def _without_siblings(gpu: Gpu, holders: GpuHolders | None) -> Gpu:
    """Count as free what another task of the same job holds, which is part of what the job needs."""
    if holders is None or gpu.free is None:
        return gpu
    siblings, others = [], []
    for user in gpu.users:
        process = holders.get(user.pid)
        if process and process.sibling:
            siblings.append(user)
        else:
            others.append(user)
    if not siblings:
        return gpu
    if not others:
        return replace(gpu, free=gpu.total, users=())
    return replace(gpu, free=gpu.free + sum(user.used or 0 for user in siblings), users=tuple(others))


def _pooled(gpus: Sequence[Gpu]) -> Gpu:
    """Make one GPU that has the memory and the users of them all."""
    users = sum((gpu.users for gpu in gpus), ())
    return replace(gpus[0], free=sum(map(free_of, gpus)), total=sum(gpu.total or 0 for gpu in gpus), users=users)
