"""How much memory a job will find on its GPUs."""

import re
from collections.abc import Sequence
from dataclasses import replace

from preflight.core.text import GiB, size, version_of
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.host import HostMemory
from preflight.facts.job import Job
from preflight.facts.processes import GpuHolders
from preflight.facts.workload import Workload
from preflight.memory.estimate import host_need

SPREADING = ("auto", "balanced", "balanced_low_0", "sequential")  # values of device_map
DRIVER_RESERVE = GiB  # an idle GPU shows up to this much in use
# Their memory is a NUMA node, into which Linux puts file cache [eth-cscs/cscs-docs, running/known-issues.md].
COHERENT_GPUS = re.compile(r"\bG[HB][23]00\b")
EVICTS_FILE_CACHE = (570,)  # from this driver, an allocation takes that memory back


def free_of(gpu: Gpu) -> int:
    return gpu.free or 0


def share(need: int, free: int) -> str:
    """As in "about 19 of 31.7 GiB"."""
    number, unit = size(need).split()
    return f"about {number if size(free).endswith(unit) else size(need)} of {size(free)}"


def possible_file_cache(gpu: Gpu) -> int:
    """What is in use on a GH200 or GB200 without a process that is seen to hold it."""
    if not COHERENT_GPUS.search(gpu.name) or gpu.free is None or gpu.total is None:
        return 0
    held = sum(user.used or 0 for user in gpu.users)
    return max(gpu.total - gpu.free - held - DRIVER_RESERVE, 0)


def without_file_cache(gpus: Gpus) -> Gpus:
    """Count the file cache as free, where the driver evicts it."""
    if not gpus.driver or version_of(gpus.driver) < EVICTS_FILE_CACHE:
        return gpus
    devices = []
    for gpu in gpus.devices:
        cache = possible_file_cache(gpu)
        users_known = all(user.used is not None for user in gpu.users)
        devices.append(replace(gpu, free=free_of(gpu) + cache) if cache and users_known else gpu)
    return replace(gpus, devices=tuple(devices))


def is_spread(workload: Workload) -> bool:
    """Whether one process lays the model over all its GPUs."""
    return workload.ranks == 1 and workload.training.device_map in SPREADING


def cards(job: Job, workload: Workload, gpus: Gpus, memory: HostMemory | None, holders: GpuHolders | None) -> list[Gpu]:
    """The job's GPUs whose memory is known, the one with the least free first."""
    gpus = without_file_cache(gpus)
    any_of_them = job.per_task or is_spread(workload)
    found = [_without_siblings(gpu, holders) for gpu in (gpus.visible_to(job) if any_of_them else gpus.used_by(job))]
    if memory and any(gpu.unified for gpu in found):  # one pool, which the processes themselves draw on too
        left = max(memory.headroom - host_need(workload).train.low, 0) // len(found)
        found = [replace(gpu, free=left, total=left) for gpu in found]
    found = sorted((gpu for gpu in found if gpu.free is not None), key=free_of)
    if is_spread(workload) and found[1:]:
        return [_pooled(found)]
    return found[-workload.ranks :]


def least_free(
    job: Job, workload: Workload, gpus: Gpus | None, memory: HostMemory | None, holders: GpuHolders | None = None
) -> int | None:
    return min(map(free_of, cards(job, workload, gpus, memory, holders)), default=None) if gpus else None


def _without_siblings(gpu: Gpu, holders: GpuHolders | None) -> Gpu:
    """What another task of the same job holds is part of what the job needs."""
    processes = {user: holders.get(user.pid) for user in gpu.users} if holders else {}
    siblings = [user for user, process in processes.items() if process and process.sibling]
    if not siblings or gpu.free is None:
        return gpu
    others = tuple(user for user in gpu.users if user not in siblings)
    return replace(gpu, free=gpu.free + sum(user.used or 0 for user in siblings) if others else gpu.total, users=others)


def _pooled(gpus: Sequence[Gpu]) -> Gpu:
    users = tuple(user for gpu in gpus for user in gpu.users)
    return replace(gpus[0], free=sum(map(free_of, gpus)), total=sum(gpu.total or 0 for gpu in gpus), users=users)
