"""Locked memory, open files and threads."""

from collections.abc import Iterator

from preflight.core.edits import Variable
from preflight.core.findings import Finding, flagged, passed, unless_rehearsed, warned
from preflight.core.plugins import check
from preflight.core.text import GiB, size
from preflight.facts.host import Host
from preflight.facts.job import Job
from preflight.facts.nccl import NcclSettings
from preflight.facts.node import Limits, Rdma
from preflight.facts.script import Script
from preflight.facts.training import Training

from ._gpus import uses_gpus, uses_nccl
from ._rdma import in_use

MEMLOCK = GiB
# Allowances, not measurements: they only decide where a warning begins.
FILES_WITH_NCCL = 512
FILES_WITHOUT_NCCL = 128
FILES_PER_PEER = 2
FILES_PER_WORKER = 16
THREADS_WITH_GPU = 32
THREADS_WITHOUT_GPU = 12
THREADS_PER_WORKER = 4
NO_THREAD = 'Ranks would stop with "Resource temporarily unavailable" or "can\'t start new thread".'


@check("limits")
def roomy_limits(
    limits: Limits,
    host: Host,
    rdma: Rdma | None,
    settings: NcclSettings | None,
    job: Job | None,
    training: Training | None,
    script: Script | None,
) -> Iterator[Finding]:
    """The limits on locked memory, open files and threads leave room for the job."""
    problems = []
    may_span_nodes = job is None or job.nnodes > 1
    has_rdma = rdma and settings and in_use(rdma, settings)
    if uses_nccl(job, script) and may_span_nodes and has_rdma:
        problems += [unless_rehearsed(each, between_nodes=True) for each in _memlock(limits, host)]

    workers = max(training.loader_workers, 0) if training else 0
    guesses = [
        *_open_files(limits, host, _files_of_a_rank(job, script, workers)),
        *_threads(limits, host, job, _threads_of_a_rank(job, script, workers)),
    ]
    if not workers:  # a rehearsal starts no loader
        between_nodes = job is not None and job.nnodes > 1
        guesses = [unless_rehearsed(each, between_nodes=between_nodes) for each in guesses]
    problems += guesses

    yield from problems
    if not problems:
        memlock = "unlimited" if limits.memlock is None else size(limits.memlock)
        yield passed(f"{limits.open_files or 'unlimited'} open files, memlock {memlock}")


def _files_of_a_rank(job: Job | None, script: Script | None, workers: int) -> int:
    own = FILES_WITH_NCCL if uses_nccl(job, script) else FILES_WITHOUT_NCCL
    peers = job.world_size if job and job.world_size else 1
    return own + FILES_PER_PEER * peers + FILES_PER_WORKER * workers


def _threads_of_a_rank(job: Job | None, script: Script | None, workers: int) -> int:
    own = THREADS_WITH_GPU if uses_gpus(job, script) else THREADS_WITHOUT_GPU
    return own + THREADS_PER_WORKER * workers


def _memlock(limits: Limits, host: Host) -> Iterator[Finding]:
    if limits.memlock is None or limits.memlock >= MEMLOCK or limits.may_lock:
        return
    if limits.memlock_hard is None or limits.memlock_hard >= MEMLOCK:
        fix = "  ulimit -l hard"
    elif host.container == "kubernetes":
        fix = "Give the container this:\n  securityContext: {capabilities: {add: [IPC_LOCK]}}"
    else:
        fix = _from_outside(host, "memlock", "unlimited")
    yield warned(
        f"memlock is {size(limits.memlock)}, too little for RDMA",
        cause='NCCL pins its network buffers, and would stop with "ibv_reg_mr failed" or "ibv_create_qp failed".',
        fix=fix,
        fault="environment",
        data={"memlock": limits.memlock, "needed": MEMLOCK},
    )


def _open_files(limits: Limits, host: Host, needed: int) -> Iterator[Finding]:
    if limits.open_files is None or limits.open_files >= needed:
        return
    if limits.open_files_hard is None or limits.open_files_hard >= needed:
        fix = "  ulimit -n hard"
    else:
        fix = _from_outside(host, "nofile", "65536")
    yield warned(
        f"{limits.open_files} open files allowed; a rank may need {needed}",
        cause='Sockets, GPUs and each batch in flight take one. Ranks would stop with "Too many open files".',
        fix=fix,
        fault="environment",
        data={"open_files": limits.open_files, "needed": needed},
    )


def _from_outside(host: Host, name: str, value: str) -> str:
    """Say how a hard limit is raised, which the job can't do for itself."""
    if host.container in ("docker", "podman", "other"):
        number = value.replace("unlimited", "-1")
        return f"Start the container with this, or ask its provider to:\n  docker run --ulimit {name}={number} ..."
    fix = f"An admin adds this to /etc/security/limits.conf:\n  * - {name} {value}"
    if host.slurm_job:
        return f"Slurm passes on the limits of the shell that submits, unless sbatch has --propagate=NONE. {fix}"
    return fix


def _threads(limits: Limits, host: Host, job: Job | None, per_rank: int) -> Iterator[Finding]:
    ranks = job.nproc_per_node if job and job.nproc_per_node else 1
    needed = ranks * per_rank
    room = needed
    if limits.pids_max is not None:
        room = max(limits.pids_max - limits.pids_used, 0)

    if room < needed:
        already_running = job is not None and job.per_task  # a task and its siblings need no room to start
        yield flagged(
            f"pids.max leaves {room} threads; the job may need {needed}",
            certain=room < ranks and not already_running,
            cause=f"The cgroup allows {limits.pids_max}, and {limits.pids_used} are in use. {NO_THREAD}",
            fix=[
                "Start fewer threads:",
                Variable("OMP_NUM_THREADS", 1),
                Variable("TOKENIZERS_PARALLELISM", "false"),
                _raise_pids_max(host),
            ],
            fault="environment",
            data={"pids_max": limits.pids_max, "pids_used": limits.pids_used, "needed": needed},
        )
    elif limits.user_threads is not None and limits.user_threads < needed:
        yield warned(
            f"ulimit -u allows {limits.user_threads} threads; the job may need {needed}",
            cause=NO_THREAD,
            fix=f"  ulimit -u hard\nIf that is no more: {_from_outside(host, 'nproc', '65536')}",
            fault="environment",
        )


def _raise_pids_max(host: Host) -> str:
    if host.container is None:
        return "An admin raises TasksMax for this unit or slice."
    if host.container == "kubernetes":
        return "An admin raises the kubelet's podPidsLimit."
    return "Or start the container with --pids-limit=-1."
