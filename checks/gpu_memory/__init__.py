"""gpu-memory: each rank fits in what its GPU has free."""

from collections.abc import Iterator
from dataclasses import replace

from preflight.core.findings import Finding, Status, passed, skipped, unknown
from preflight.core.plugins import check
from preflight.core.text import count, size
from preflight.facts.gpus import Gpus
from preflight.facts.host import HostMemory
from preflight.facts.job import Job
from preflight.facts.processes import GpuHolders, Processes
from preflight.facts.script import Script
from preflight.facts.workload import Workload
from preflight.memory.assumptions import assumptions
from preflight.memory.estimate import gpu_need
from preflight.memory.room import DRIVER_RESERVE, cards, free_of, free_when_idle, is_held, total_of, without_file_cache
from preflight.memory.unmodelled import has_gpu_floor

from .._gpus import not_read
from .._memory import figures, needs, not_modelled, undecided
from ._demand import GpuDemand
from ._fitting import fitting
from ._way_out import way_out

NEARLY_FULL = 0.1  # the share that is still free


@check("gpu-memory")
def ranks_fit(
    job: Job,
    workload: Workload,
    gpus: Gpus,
    memory: HostMemory | None,
    holders: GpuHolders | None,
    processes: Processes | None,
    script: Script | None,
) -> Iterator[Finding]:
    """Each rank's peak must fit in what its GPU has free."""
    if job.on_cpu:
        yield skipped("the job runs on the CPU")
        return
    if job.accelerator:
        yield not_read(job.accelerator)
        return
    usable = without_file_cache(gpus)
    used = cards(job, workload, usable, memory, holders)
    if not used:
        all_hidden = gpus.devices and not gpus.visible_to(job)  # gpu-count says how to mend that
        yield unknown("no GPU's free memory was seen", fix="" if all_hidden else "try `preflight fit --gpus`")
        return
    demand = GpuDemand(job, workload, usable, memory, holders, used, gpu_need(workload))
    escape = way_out(demand, script)
    finding = _judge(demand, processes, may_escape=bool(escape))
    if escape and finding.status is not Status.UNKNOWN:
        finding = replace(finding, status=Status.WARN, cause=f"{finding.cause} {escape}")
    notes = list(assumptions(workload))
    if usable != gpus:
        notes.append("GPU memory that no process holds is taken to be file cache, which gives way.")
    data = {**figures(demand.need.free, demand.free), "allocated": demand.need.allocated, "gpu": demand.fullest.index}
    yield replace(finding, data=data, notes=tuple(notes))


@check("gpu-memory")
def free_memory(
    job: Job | None, workload: Workload | None, gpus: Gpus, holders: GpuHolders | None, processes: Processes | None
) -> Iterator[Finding]:
    """With no estimate to go by: what is free."""
    gpus = without_file_cache(gpus)
    judged = gpus.used_by(job) if job else gpus.devices
    seen = [gpu for gpu in judged if gpu.free is not None and gpu.total]
    if workload or not seen:
        return
    fullest = min(seen, key=free_of)
    if job is None:
        free, total = sum(map(free_of, seen)), sum(map(total_of, seen))
        data = {"free": free, "total": total, "least_free": fullest.free}
        yield passed(f"{size(free)} of {size(total)} free on {count(len(seen), 'GPU')}", data=data, notable=True)
        return
    nearly_full = [gpu for gpu in seen if free_of(gpu) < NEARLY_FULL * total_of(gpu)]
    if nearly_full and not job.per_task:
        summary = f"GPU {fullest.index} has only {size(free_of(fullest))} of {size(total_of(fullest))} free"
        from ._occupied import occupied

        finding = occupied(summary, job, gpus, nearly_full, total_of(fullest) - DRIVER_RESERVE, holders, processes)
        yield replace(finding, data={"free": fullest.free, "gpu": fullest.index})


def _judge(demand: GpuDemand, processes: Processes | None, may_escape: bool) -> Finding:
    workload, status = demand.workload, demand.status
    surely_too_large = status is Status.FAIL and has_gpu_floor(workload.training)
    gap = not_modelled(workload, "gpu")
    if gap and not surely_too_large:
        return gap
    if status is Status.PASS:
        return fitting(demand)
    doubt = undecided(workload)
    if doubt and status is not Status.FAIL:
        return doubt
    if _others_are_the_obstacle(demand):
        return _held_by_others(demand, processes)
    from ._too_large import too_large

    return too_large(demand, may_escape)


def _others_are_the_obstacle(demand: GpuDemand) -> bool:
    """Tell whether the job would fit, or at least probably fit, once other processes have left."""
    need = demand.need.free
    when_idle = min(map(free_when_idle, demand.used))
    return need.high <= when_idle or demand.free < need.expected <= when_idle


def _held_by_others(demand: GpuDemand, processes: Processes | None) -> Finding:
    need = demand.need.free
    short = [gpu for gpu in demand.used if is_held(gpu) and free_of(gpu) < need.high]
    summary = f"GPU {demand.fullest.index} has {size(demand.free)} free; a rank {needs(need, demand.free)}"
    from ._occupied import occupied

    finding = occupied(summary, demand.job, demand.gpus, short, need.high, demand.holders, processes)
    if demand.job.per_task:  # the holder may be a sibling that was not seen, so it stays a warning
        return finding
    return replace(finding, status=demand.status)
