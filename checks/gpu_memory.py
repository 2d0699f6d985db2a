"""Whether each rank fits in what its GPU has free."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from preflight.core.findings import Finding, Status, flagged, passed, skipped, unknown, warned
from preflight.core.plugins import check
from preflight.core.text import count, listing, size
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.host import HostMemory
from preflight.facts.job import Job
from preflight.facts.processes import GpuHolders, Leftover, Processes
from preflight.facts.script import Script
from preflight.facts.training import Source
from preflight.facts.workload import Workload
from preflight.memory.assumptions import assumptions
from preflight.memory.estimate import GpuNeed, gpu_need
from preflight.memory.gpu import PARTS
from preflight.memory.room import (
    DRIVER_RESERVE,
    SPREADING,
    cards,
    free_of,
    is_spread,
    least_free,
    possible_file_cache,
    share,
    without_file_cache,
)
from preflight.memory.suggest import MemoryBudget
from preflight.memory.unfavourable import deciding_guesses, without
from preflight.memory.unmodelled import has_gpu_floor

from ._gpus import DEVICES, may_set, not_read
from ._memory import figures, needs, not_modelled, resting_on, settling, smallest_change, undecided

MORE = "`preflight fit` shows the whole breakdown."
NEARLY_FULL = 0.1  # the share that is still free
USUAL_TOKENS = 2048  # a job whose length was not seen passes only if this many would fit
USUAL_BATCH = 8  # the Trainer's default; likewise for a job whose batch was not seen
DROP_CACHES = "Root can drop the file cache:\n  sync && echo 1 | sudo tee /proc/sys/vm/drop_caches"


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
    notes = list(assumptions(workload))
    if (usable := without_file_cache(gpus)) != gpus:
        notes.append("GPU memory that no process holds is taken to be file cache, which gives way.")
    gpus = usable
    if not (used := cards(job, workload, gpus, memory, holders)):
        hidden = gpus.devices and not gpus.visible_to(job)  # gpu-count says how to mend that
        yield unknown("no GPU's free memory was seen", fix="" if hidden else "try `preflight fit --gpus`")
        return
    need, free = gpu_need(workload), free_of(used[0])
    status = need.free.within(free)
    when_idle = min(gpu.total or 0 if _held(gpu) else free_of(gpu) for gpu in used)
    escape = _way_out(job, script, workload, gpus, used, memory, need.free.low) if status is Status.FAIL else ""
    surely_too_large = status is Status.FAIL and has_gpu_floor(workload.training)
    if not surely_too_large and (gap := not_modelled(workload, "gpu")):
        finding = gap
    elif status is Status.PASS:
        finding = _only_if_guessed_right(job, workload, gpus, memory, holders) or _fitting(workload, need, free)
    elif status is not Status.FAIL and (doubt := undecided(workload)):
        finding = doubt
    elif need.free.high <= when_idle or free < need.free.expected <= when_idle:  # others are the only obstacle
        short = [gpu for gpu in used if _held(gpu) and free_of(gpu) < need.free.high]
        summary = f"GPU {used[0].index} has {size(free)} free; a rank {needs(need.free, free)}"
        finding = _occupied(summary, job, gpus, short, need.free.high, holders, processes)
        finding = replace(finding, status=Status.WARN if job.per_task else status)  # a sibling may be unseen
    else:
        finding = _too_large(job, workload, need, used[0], memory, holders, gpus, bool(escape))
    if escape and finding.status is not Status.UNKNOWN:
        finding = replace(finding, status=Status.WARN, cause=f"{finding.cause} {escape}")
    data = {**figures(need.free, free), "allocated": need.allocated, "gpu": used[0].index}
    yield replace(finding, data=data, notes=tuple(notes))


@check("gpu-memory")
def free_memory(
    job: Job | None, workload: Workload | None, gpus: Gpus, holders: GpuHolders | None, processes: Processes | None
) -> Iterator[Finding]:
    """With no estimate to go by: what is free."""
    gpus = without_file_cache(gpus)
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


def _way_out(
    job: Job,
    script: Script | None,
    workload: Workload,
    gpus: Gpus,
    used: Sequence[Gpu],
    memory: HostMemory | None,
    need: int,
) -> str:
    """Say how a rank that needs more than its GPU has free might still run. Empty if it can't."""
    training, visible = workload.training, gpus.visible_to(job)
    if gpus.wsl:
        return "Under WSL, Windows may serve the rest from host RAM instead, which is many times slower."
    if not training.certain("model"):
        return f"That is if it trains {workload.model.name}, which the script was not seen to load."
    if all(free_of(gpu) + possible_file_cache(gpu) >= need for gpu in used):
        return "That may be file cache, which drivers before R570 don't always evict."
    if memory and any(gpu.unified for gpu in used) and need * len(used) <= memory.available:
        return "The machine has that much, if the GPU's share isn't counted against the cgroup."
    enough_have_room = sum(free_of(gpu) >= need for gpu in gpus.devices) >= len(used)
    if enough_have_room and not gpus.order_known(job.env):
        return "Among GPUs of several models, CUDA may give it another."
    if enough_have_room and may_set(script, DEVICES):
        return f"The script may set {DEVICES} to other GPUs, which have room."
    picks_its_gpu = workload.ranks == 1 and not (training.uses_trainer or job.framework or workload.described)
    if picks_its_gpu and any(free_of(gpu) >= need for gpu in visible):
        return "The script may pick another GPU, which has room."
    placement_guessed = "device_map" in training.sources and not training.certain("device_map")
    may_spread = placement_guessed or training.device_map in SPREADING
    if may_spread and sum(map(free_of, visible)) >= need * workload.ranks:
        return "Its device_map may spread the model over the visible GPUs, which together have room."
    return ""


def _only_if_guessed_right(
    job: Job, workload: Workload, gpus: Gpus, memory: HostMemory | None, holders: GpuHolders | None
) -> Finding | None:
    def room(reading: Workload) -> int:
        return least_free(job, reading, gpus, memory, holders) or 0

    fields = deciding_guesses(workload, lambda reading: _expected(reading) - room(reading))
    if not fields:
        return None
    costly = without(workload, fields)
    summary = share(_expected(costly), room(costly))
    return resting_on(workload, fields, summary, 'expect "CUDA out of memory"')


def _expected(workload: Workload) -> int:
    return gpu_need(workload, with_low=False).free.expected


def _fitting(workload: Workload, need: GpuNeed, free: int) -> Finding:
    training = workload.training
    if training.seq_len is None:
        usual = replace(training, seq_len=min(workload.shape.context or USUAL_TOKENS, USUAL_TOKENS))
        if _expected(replace(workload, training=usual)) > free:
            return unknown(f"short sequences fit, but not {usual.seq_len} tokens", fix="pass --seq-len")
    source = training.sources.get("micro_batch", Source("guess"))
    batch_unseen = training.micro_batch == 1 and source.kind == "guess" and not source.asked
    if batch_unseen and not workload.described:
        usual = replace(training, micro_batch=USUAL_BATCH)
        if _expected(replace(workload, training=usual)) > free:
            return unknown(f"a micro batch of 1 fits, but not one of {USUAL_BATCH}", fix="pass --micro-batch")
    return passed(
        f"{share(need.free.expected, free)} {'over the GPUs' if is_spread(workload) else 'per GPU'}", notable=True
    )


def _too_large(
    job: Job,
    workload: Workload,
    need: GpuNeed,
    gpu: Gpu,
    memory: HostMemory | None,
    holders: GpuHolders | None,
    gpus: Gpus,
    may_escape: bool,
) -> Finding:
    free = free_of(gpu)
    idle = sum(not _held(each) for each in gpus.devices)
    certain = need.free.low > (gpu.total or free if job.per_task else free) and not may_escape
    largest = sorted(PARTS, key=need.parts.__getitem__, reverse=True)[:3]
    parts = listing(f"{name} {size(need.parts[name])}" for name in largest if need.parts[name])
    outcome = "would" if certain else "will probably" if need.free.expected > free else "may"
    cause = f'The job {outcome} end in "CUDA out of memory". Its peak is in the {need.phase}: {parts}.'
    training = workload.training
    limited = training.seq_len and training.certain("seq_len") and not training.packed
    if not certain and limited and largest[0] in ("activations", "logits"):
        cause += f" That is if sequences reach the limit of {training.seq_len} tokens."
    fix = smallest_change(
        workload, job, MemoryBudget(free, memory.headroom if memory else None), MemoryBudget(gpu=free), idle
    )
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
    if any(map(possible_file_cache, short)):
        fixes.append(DROP_CACHES)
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
    if (cache := possible_file_cache(gpu)) and not gpu.users:
        return f"On GPU {gpu.index}, {size(cache)} is in use by no process that can be seen."
    user = max(gpu.users, key=lambda user: user.used or 0, default=None)
    process = holders.get(user.pid) if holders and user else None
    held = size(user.used if user and user.used else (gpu.total or 0) - free_of(gpu))
    who = process.describe() if process else "a process that can't be seen from here, perhaps another container's"
    return f"On GPU {gpu.index}, {held} is held by {who}."
