"""GPUs whose memory other processes hold."""

from collections.abc import Sequence

from preflight.core.edits import Edit
from preflight.core.findings import Finding, warned
from preflight.core.text import count, size
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.job import Job
from preflight.facts.processes import GpuHolders, Leftover, Processes
from preflight.memory.room import free_of, possible_file_cache, total_of

from .._memory import FixSteps

GPUS_NAMED = 2  # whose holders the cause describes
DROP_CACHES = "Root can drop the file cache:\n  sync && echo 1 | sudo tee /proc/sys/vm/drop_caches"
END_OR_WAIT = "End that work if it is yours and idle, or wait for it:\n  preflight run --wait 2h -- ..."


def occupied(
    summary: str,
    job: Job,
    gpus: Gpus,
    short: Sequence[Gpu],
    need: int,
    holders: GpuHolders | None,
    processes: Processes | None,
) -> Finding:
    """Warn that others hold what the job needs on the GPUs in `short`."""
    leftovers = _leftovers(short, holders, processes)
    only_leftovers = bool(leftovers) and len(leftovers) == sum(len(gpu.users) for gpu in short)
    fix: FixSteps = []
    if job.devices_note:
        fix.append(job.devices_note)
    if processes and leftovers:
        fix.append(f"End the ranks that an earlier run left behind:\n  {processes.clean_command(leftovers)}")
    if any(map(possible_file_cache, short)):
        fix.append(DROP_CACHES)
    if not only_leftovers:
        fix += _move_or_wait(job, gpus, need)
    holding = [describe_holder(gpu, holders) for gpu in short[:GPUS_NAMED]]
    if len(short) > GPUS_NAMED:
        holding.append(f"{count(len(short) - GPUS_NAMED, 'more GPU')} too.")
    return warned(
        summary,
        cause=f'With so little left, expect "CUDA out of memory". {" ".join(holding)}',
        fix=fix,
        fault="node" if only_leftovers else "environment",
        transient=True,
    )


def describe_holder(gpu: Gpu, holders: GpuHolders | None) -> str:
    """Say who holds the most of a GPU."""
    cache = possible_file_cache(gpu)
    if cache and not gpu.users:
        return f"On GPU {gpu.index}, {size(cache)} is in use by no process that can be seen."
    held = total_of(gpu) - free_of(gpu)
    who = "a process that can't be seen from here, perhaps another container's"
    if gpu.users:
        largest = max(gpu.users, key=lambda user: user.used or 0)
        held = largest.used or held
        process = holders.get(largest.pid) if holders else None
        if process:
            who = process.describe()
    return f"On GPU {gpu.index}, {size(held)} is held by {who}."


def _leftovers(gpus: Sequence[Gpu], holders: GpuHolders | None, processes: Processes | None) -> list[Leftover]:
    """List the users of these GPUs that an earlier run left behind. A matching id alone may be a namesake's."""
    if holders is None or processes is None:
        return []
    found = []
    for gpu in gpus:
        for user in gpu.users:
            leftover = processes.leftover(user.pid)
            if leftover and holders.get(user.pid):
                found.append(leftover)
    return found


def _move_or_wait(job: Job, gpus: Gpus, need: int) -> FixSteps:
    ranks = job.nproc_per_node or 1
    roomy = [str(gpu.index) for gpu in gpus.devices if free_of(gpu) >= need]
    may_choose = "SLURM_JOB_ID" not in job.env
    if may_choose and len(roomy) >= ranks:
        return ["These GPUs are free:", Edit("devices", ",".join(roomy[:ranks]))]
    return [END_OR_WAIT]
