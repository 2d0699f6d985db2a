"""CPUs for the ranks and their loaders. Too few make a job slow, never stop it."""

import math
from collections.abc import Iterator

from preflight.core.findings import Finding, passed, warned
from preflight.core.plugins import check
from preflight.core.text import count
from preflight.facts.gpus import Gpus
from preflight.facts.host import Host
from preflight.facts.job import Job
from preflight.facts.node import Cpus
from preflight.facts.training import Training

PER_CPU = 2  # loader workers and OpenMP threads mostly wait, so this many may share a CPU


@check("cpu")
def enough_cpus(
    cpus: Cpus, host: Host, gpus: Gpus | None, job: Job | None, training: Training | None
) -> Iterator[Finding]:
    """Each rank has a CPU, and loader workers don't crowd them."""
    usable = f"{cpus.usable:.3g} CPU{'s' * (cpus.usable != 1)}" if cpus.usable < 100 else f"{cpus.usable:.0f} CPUs"
    devices = len(gpus.devices) if gpus else 0
    ranks = (job.nproc_per_node or 1) if job else devices if cpus.quota else 0
    workers = training.loader_workers if training else 0
    threads = job.env.get("OMP_NUM_THREADS", "") if job else ""
    share = math.floor(PER_CPU * cpus.usable / max(ranks, 1))
    data = {"usable": cpus.usable, "total": cpus.total, "ranks": ranks, "workers": workers}
    if max(cpus.usable, 1) < ranks and cpus.usable < cpus.total and devices and not (job and job.on_cpu):
        summary = f"{count(ranks, 'rank' if job else 'GPU')} share {usable}"
        fix = _more_cpus(cpus, host, ranks * max(1 + workers, 4))
    elif workers > max(share, PER_CPU):
        summary = f"{count(ranks * workers, 'loader worker')} share {usable}"
        fix = f"  --dataloader_num_workers {max(share // PER_CPU, 1)}"
    elif threads.isdecimal() and len(threads) < 6 and int(threads) > max(share, PER_CPU):
        summary = f"{count(ranks * int(threads), 'OpenMP thread')} share {usable}"
        fix = f"  export OMP_NUM_THREADS={max(share // PER_CPU, 1)}"
    else:
        ranks_unseen = job is not None and job.nproc_per_node is None
        yield passed(f"{usable}; the number of ranks was not seen" if ranks_unseen else usable, data=data)
        return
    bound = "the cgroup's quota" if cpus.usable < cpus.allowed else "the affinity mask"
    why = f" The node has {cpus.total}, but {bound} allows no more." if cpus.usable < cpus.total else ""
    cause = f"A rank that waits for a CPU leaves its GPU idle, and holds up the others.{why}"
    yield warned(summary, cause=cause, fix=fix, fault="environment", data=data)


def _more_cpus(cpus: Cpus, host: Host, wanted: int) -> str:
    wanted = min(wanted, cpus.total)
    if host.slurm_job:
        return f"Ask for more, from both sbatch and srun:\n  --cpus-per-task={wanted}"
    if host.container == "kubernetes":
        return f"Raise the container's limit:\n  resources: {{limits: {{cpu: {wanted}}}}}"
    if host.container and cpus.quota:
        return f"Start the container with this, or ask its provider to:\n  --cpus={wanted}"
    if cpus.quota:
        return "An admin raises CPUQuota for this unit or slice."
    return f"Widen the mask (under mpirun, pass --bind-to none):\n  taskset -cp 0-{cpus.total - 1} $$"
