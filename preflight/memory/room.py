"""How much memory a job will find on its GPUs."""

from collections.abc import Sequence
from dataclasses import replace

from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.host import HostMemory
from preflight.facts.job import Job
from preflight.facts.processes import GpuHolders
from preflight.facts.workload import Workload
from preflight.memory.estimate import host_need

SPREADING = ("auto", "balanced", "balanced_low_0", "sequential")  # values of device_map


def free_of(gpu: Gpu) -> int:
    return gpu.free or 0


def is_spread(workload: Workload) -> bool:
    """Whether one process lays the model over all its GPUs."""
    return workload.ranks == 1 and workload.training.device_map in SPREADING


def cards(job: Job, workload: Workload, gpus: Gpus, memory: HostMemory | None, holders: GpuHolders | None) -> list[Gpu]:
    """The job's GPUs whose memory is known, the one with the least free first."""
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
