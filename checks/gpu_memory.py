"""Whether each rank fits in what its GPU has free."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.host import HostMemory
from preflight.facts.job import Job
from preflight.facts.processes import GpuHolders, Leftover, Processes
from preflight.facts.workload import Workload
from preflight.findings import Finding, Status, flagged, passed, skipped, unknown, warned
from preflight.memory.assumptions import assumptions
from preflight.memory.estimate import GpuNeed, gpu_need
from preflight.memory.gpu import PARTS
from preflight.memory.room import cards, free_of, is_spread
from preflight.memory.suggest import Room
from preflight.plugins import check
from preflight.text import GiB, count, listing, size

from ._memory import figures, needs, settling, share, smallest_change, undecided

DRIVER_RESERVE = GiB  # an idle GPU shows up to this much in use
MORE = "`preflight fit` shows the whole breakdown."
NEARLY_FULL = 0.1  # the share that is still free
USUAL_TOKENS = 2048  # a job whose length was not seen passes only if this many would fit


@check("gpu-memory")
def ranks_fit(
    job: Job,
    workload: Workload,
    gpus: Gpus,
    memory: HostMemory | None,
    holders: GpuHolders | None,
    processes: Processes | None,
) -> Iterator[Finding]:
    """Each rank's peak must fit in what its GPU has free."""
    if job.on_cpu:
        yield skipped("the job runs on the CPU")
        return
    if not (used := cards(job, workload, gpus, memory, holders)):
        hidden = gpus.devices and not gpus.visible_to(job)  # gpu-count says how to mend that
        yield unknown("no GPU's free memory was seen", fix="" if hidden else "try `preflight fit --gpus`")
        return
    need, free = gpu_need(workload), free_of(used[0])
    status = need.free.within(free)
    when_idle = min(gpu.total or 0 if _held(gpu) else free_of(gpu) for gpu in used)
    if status is Status.PASS and not workload.training.unmodelled:
        finding = _fitting(workload, need, free)
    elif status is not Status.FAIL and (doubt := undecided(workload)):
        finding = doubt
    elif need.free.high <= when_idle or free < need.free.expected <= when_idle:  # others are the only obstacle
        short = [gpu for gpu in used if _held(gpu) and free_of(gpu) < need.free.high]
        summary = f"GPU {used[0].index} has {size(free)} free; a rank {needs(need.free, free)}"
        finding = _occupied(summary, job, gpus, short, need.free.high, holders, processes)
        finding = replace(finding, status=Status.WARN if job.per_task else status)  # a sibling may be unseen
    else:
        finding = _too_large(job, workload, need, used[0], memory, holders, sum(not _held(g) for g in gpus.devices))
    if finding.status is Status.FAIL and _might_get_others(job, gpus, len(used), need.free.low):
        finding = replace(finding, status=Status.WARN)
    data = {**figures(need.free, free), "allocated": need.allocated, "gpu": used[0].index}
    yield replace(finding, data=data, notes=tuple(assumptions(workload)))


@check("gpu-memory")
def free_memory(
    job: Job | None, workload: Workload | None, gpus: Gpus, holders: GpuHolders | None, processes: Processes | None
) -> Iterator[Finding]:
    """With no estimate to go by: what is free."""
    seen = [gpu for gpu in (gpus.used_by(job) if job else gpus.devices) if gpu.free is not None and gpu.total]
    if workload or not seen:
        return
    least = min(seen, key=free_of)
    if job is None:
        free, total = sum(map(free_of, seen)), sum(gpu.total or 0 for gpu in seen)
        data = {"free": free, "total": total, "least_free": least.free}
        yield passed(f"{size(free)} of {size(total)} free on {count(len(seen), 'GPU')}", data=data, notable=True)
    elif not job.per_task and (full := [gpu for gpu in seen if free_of(gpu) < NEARLY_FULL * (gpu.total or 0)]):
        summary = f"GPU {least.index} has only {size(free_of(least))} of {size(least.total or 0)} free"
        finding = _occupied(summary, job, gpus, full, (least.total or 0) - DRIVER_RESERVE, holders, processes)
        yield replace(finding, data={"free": least.free, "gpu": least.index})


def _held(gpu: Gpu) -> bool:
    return bool(gpu.users) or (gpu.total or 0) - free_of(gpu) > DRIVER_RESERVE


def _might_get_others(job: Job, gpus: Gpus, ranks: int, need: int) -> bool:
    """Among GPUs of several models, CUDA's order is a guess."""
    return not gpus.order_known(job.env) and sum(free_of(gpu) >= need for gpu in gpus.devices) >= ranks


def _fitting(workload: Workload, need: GpuNeed, free: int) -> Finding:
    if workload.training.seq_len is None:
        usual = replace(workload.training, seq_len=min(workload.shape.context or USUAL_TOKENS, USUAL_TOKENS))
        if gpu_need(replace(workload, training=usual), with_low=False).free.expected > free:
            return unknown(f"short sequences fit, but not {usual.seq_len} tokens", fix="pass --seq-len")
    return passed(f"{share(need.free, free)} {'over the GPUs' if is_spread(workload) else 'per GPU'}", notable=True)


def _too_large(
    job: Job,
    workload: Workload,
    need: GpuNeed,
    gpu: Gpu,
    memory: HostMemory | None,
    holders: GpuHolders | None,
    idle: int,
) -> Finding:
    free = free_of(gpu)
    certain = need.free.low > (gpu.total or free if job.per_task else free)
    largest = sorted(PARTS, key=need.parts.__getitem__, reverse=True)[:3]
    parts = listing(f"{name} {size(need.parts[name])}" for name in largest)
    outcome = "would" if certain else "will probably" if need.free.expected > free else "may"
    cause = f'The job {outcome} end in "CUDA out of memory". Its peak is in the {need.phase}: {parts}.'
    training = workload.training
    limited = training.seq_len and training.certain("seq_len") and not training.packed
    if not certain and limited and largest[0] in ("activations", "logits"):
        cause += f" That is if sequences reach the limit of {training.seq_len} tokens."
    fix = smallest_change(workload, job, Room(free, memory.headroom if memory else None), Room(gpu=free), idle)
    where = "the GPUs have" if is_spread(workload) else f"GPU {gpu.index} has"
    return flagged(
        f"a rank {needs(need.free, free)}; {where} {size(free)} free",
        certain=certain,
        cause=f"{cause} {_holder(gpu, holders)}" if _held(gpu) and not is_spread(workload) else cause,
        fix=f"{'' if certain else settling(workload)}{fix or 'It needs larger GPUs, or a smaller model.'}\n{MORE}",
    )


def _occupied(
    summary: str,
    job: Job,
    gpus: Gpus,
    short: Sequence[Gpu],
    need: int,
    holders: GpuHolders | None,
    processes: Processes | None,
) -> Finding:
    """A warning that others hold what the job needs."""
    users = [(gpu, user) for gpu in short for user in gpu.users]
    found = [
        processes.leftover(user.pid) if processes and holders and holders.get(user.pid) else None for _, user in users
    ]
    leftovers: list[Leftover] = list(filter(None, found))
    only_leftovers = bool(leftovers) and all(found)
    fixes = []
    if processes and leftovers:
        fixes.append(f"End the ranks that an earlier run left behind:\n  {processes.clean_command(leftovers)}")
    roomy = [str(gpu.index) for gpu in gpus.devices if free_of(gpu) >= need]
    if not only_leftovers and len(roomy) >= (ranks := job.nproc_per_node or 1) and "SLURM_JOB_ID" not in job.env:
        fixes.append(f"These GPUs are free:\n  {job.launcher.with_devices(','.join(roomy[:ranks]))}")
    elif not only_leftovers:
        fixes.append("End that work if it is yours and idle, or wait for it:\n  preflight run --wait 2h -- ...")
    holding = [_holder(gpu, holders) for gpu in short[:2]] + [f"{count(len(short) - 2, 'more GPU')} too."] * (
        len(short) > 2
    )
    return warned(
        summary,
        cause=f'With so little left, expect "CUDA out of memory". {" ".join(holding)}',
        fix="\n".join(filter(None, (job.devices_note, *fixes))),
        fault="node" if only_leftovers else "environment",
        transient=True,
    )


def _holder(gpu: Gpu, holders: GpuHolders | None) -> str:
    user = max(gpu.users, key=lambda user: user.used or 0, default=None)
    process = holders.get(user.pid) if holders and user else None
    held = size(user.used if user and user.used else (gpu.total or 0) - free_of(gpu))
    who = process.describe() if process else "a process that can't be seen from here, perhaps another container's"
    return f"On GPU {gpu.index}, {held} is held by {who}."
