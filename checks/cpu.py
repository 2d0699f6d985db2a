"""cpu: CPUs for the ranks and their loaders. Too few make a job slow, never stop it."""

import math
from collections.abc import Iterator

from preflight.core.edits import Edit, Fix, Variable
from preflight.core.findings import Finding, passed, warned
from preflight.core.plugins import check
from preflight.core.text import count
from preflight.facts.batch import Submission
from preflight.facts.gpus import Gpus
from preflight.facts.host import Host
from preflight.facts.job import Job
from preflight.facts.node import Cpus
from preflight.facts.training import Training

from ._request import request_findings

PER_CPU = 2  # loader workers and OpenMP threads mostly wait, so this many may share a CPU
CPUS_FOR_A_RANK = 4  # the fewest that a fix asks for
MOST_DIGITS = 5  # of a number of threads that is believed


@check("cpu")
def enough_cpus(
    cpus: Cpus, host: Host | None, gpus: Gpus | None, job: Job | None, training: Training | None
) -> Iterator[Finding]:
    """Each rank has a CPU, and loader workers don't crowd them."""
    devices = len(gpus.devices) if gpus else 0
    workers = training.loader_workers if training else 0
    ranks = _ranks(job, cpus, devices)
    threads = _openmp_threads(job)
    usable = _describe(cpus.usable)
    per_rank = cpus.usable / max(ranks, 1)
    most = max(math.floor(PER_CPU * per_rank), PER_CPU)  # workers or threads, for each rank
    advised = max(math.floor(per_rank), 1)
    feeds_gpus = devices > 0 and not (job and job.on_cpu)
    is_confined = cpus.usable < cpus.total
    data = {"usable": cpus.usable, "total": cpus.total, "ranks": ranks, "workers": workers}
    fix: Fix
    if feeds_gpus and is_confined and ranks > max(cpus.usable, 1):
        crowd = count(ranks, "rank" if job else "GPU")
        fix = _more_cpus(cpus, host, job, ranks * max(1 + workers, CPUS_FOR_A_RANK))
    elif workers > most:
        crowd = count(ranks * workers, "loader worker")
        fix = [Edit("loader_workers", advised)]
    elif threads > most:
        crowd = count(ranks * threads, "OpenMP thread")
        fix = [Variable("OMP_NUM_THREADS", advised)]
    elif job and job.nproc_per_node is None:
        yield passed(f"{usable}; the number of ranks was not seen", data=data)
        return
    else:
        yield passed(usable, data=data)
        return
    yield warned(f"{crowd} share {usable}", cause=_cause(cpus, job), fix=fix, fault="environment", data=data)


@check("cpu")
def request_fits_a_node(submission: Submission | None) -> Iterator[Finding]:
    yield from request_findings(submission, "cpu")


def _ranks(job: Job | None, cpus: Cpus, devices: int) -> int:
    """Count the ranks to judge by. With no job, a quota must serve one for each GPU."""
    if job:
        return job.nproc_per_node or 1
    if cpus.quota:
        return devices
    return 0


def _openmp_threads(job: Job | None) -> int:
    """Read the number of threads that each rank is told to start: 0 if it is not told."""
    threads = job.env.get("OMP_NUM_THREADS", "") if job else ""
    if threads.isdecimal() and len(threads) <= MOST_DIGITS:
        return int(threads)
    return 0


def _describe(cpus: float) -> str:
    if cpus == 1:
        return "1 CPU"
    if cpus < 100:
        return f"{cpus:.3g} CPUs"
    return f"{cpus:.0f} CPUs"


def _cause(cpus: Cpus, job: Job | None) -> str:
    cause = "A rank that waits for a CPU leaves its GPU idle, and holds up the others."
    if cpus.usable >= cpus.total:
        return cause
    bound = "the cgroup's quota" if cpus.usable < cpus.allowed else "the affinity mask"
    if job and job.allocation:
        bound = "the request"
    return f"{cause} The node has {cpus.total}, but {bound} allows no more."


def _more_cpus(cpus: Cpus, host: Host | None, job: Job | None, wanted: int) -> Fix:
    """Say how to get more CPUs, from where the user is."""
    wanted = min(wanted, cpus.total)
    if job and job.allocation:
        return ["Ask for more:", Edit("cpus_per_node", wanted)]
    host = host or Host(name="")
    if host.slurm_job:
        return f"Ask for more, from both sbatch and srun:\n  --cpus-per-task={wanted}"
    if host.container == "kubernetes":
        return f"Raise the container's limit:\n  resources: {{limits: {{cpu: {wanted}}}}}"
    if host.container and cpus.quota:
        return f"Start the container with this, or ask its provider to:\n  --cpus={wanted}"
    if cpus.quota:
        return "An admin raises CPUQuota for this unit or slice."
    return f"Widen the mask (under mpirun, pass --bind-to none):\n  taskset -cp 0-{cpus.total - 1} $$"
