"""Locked memory, open files and threads."""

from collections.abc import Iterator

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
FILES_WITH_NCCL, FILES_WITHOUT, FILES_PER_PEER, FILES_PER_WORKER = 512, 128, 2, 16
THREADS_WITH_GPU, THREADS_WITHOUT, THREADS_PER_WORKER = 32, 12, 4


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
    workers = max(training.loader_workers, 0) if training else 0
    ranks = (job and job.nproc_per_node) or 1
    nccl, between_nodes = uses_nccl(job, script), job is None or job.nnodes > 1
    files = (FILES_WITH_NCCL if nccl else FILES_WITHOUT) + FILES_PER_PEER * ((job and job.world_size) or 1)
    threads = THREADS_WITH_GPU if uses_gpus(job, script) else THREADS_WITHOUT
    to_start = 0 if job and job.per_task else ranks  # a task and its siblings are running already
    problems = []
    if nccl and between_nodes and rdma and settings and in_use(rdma, settings):
        problems += [unless_rehearsed(each, between_nodes=True) for each in _memlock(limits, host)]
    guesses = [
        *_open_files(limits, host, files + FILES_PER_WORKER * workers),
        *_threads(limits, host, to_start, ranks * (threads + THREADS_PER_WORKER * workers)),
    ]
    if not workers:  # a rehearsal starts no loader
        guesses = [unless_rehearsed(each, between_nodes=job is not None and between_nodes) for each in guesses]
    problems += guesses
    memlock = "unlimited" if limits.memlock is None else size(limits.memlock)
    yield from problems or [passed(f"{limits.open_files or 'unlimited'} open files, memlock {memlock}")]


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
    ours = limits.open_files_hard is None or limits.open_files_hard >= needed
    yield warned(
        f"{limits.open_files} open files allowed; a rank may need {needed}",
        cause='Sockets, GPUs and each batch in flight take one. Ranks would stop with "Too many open files".',
        fix="  ulimit -n hard" if ours else _from_outside(host, "nofile", "65536"),
        fault="environment",
        data={"open_files": limits.open_files, "needed": needed},
    )


def _from_outside(host: Host, name: str, value: str) -> str:
    if host.container in ("docker", "podman", "other"):
        number = value.replace("unlimited", "-1")
        return f"Start the container with this, or ask its provider to:\n  --ulimit {name}={number}"
    slurm = "Slurm passes on the limits of the shell that submits, unless sbatch has --propagate=NONE. "
    return f"{slurm if host.slurm_job else ''}An admin adds this to /etc/security/limits.conf:\n  * - {name} {value}"


def _threads(limits: Limits, host: Host, ranks: int, needed: int) -> Iterator[Finding]:
    cause = 'Ranks would stop with "Resource temporarily unavailable" or "can\'t start new thread".'
    if limits.pids_max is not None and (room := max(limits.pids_max - limits.pids_used, 0)) < needed:
        outside = {
            None: "An admin raises TasksMax for this unit or slice.",
            "kubernetes": "An admin raises the kubelet's podPidsLimit.",
        }.get(host.container, "Or start the container with --pids-limit=-1.")
        yield flagged(
            f"pids.max leaves {room} threads; the job may need {needed}",
            certain=room < ranks,
            cause=f"The cgroup allows {limits.pids_max}, and {limits.pids_used} are in use. {cause}",
            fix=f"Start fewer threads:\n  export OMP_NUM_THREADS=1 TOKENIZERS_PARALLELISM=false\n{outside}",
            fault="environment",
            data={"pids_max": limits.pids_max, "pids_used": limits.pids_used, "needed": needed},
        )
    elif limits.user_threads is not None and limits.user_threads < needed:
        summary = f"ulimit -u allows {limits.user_threads} threads; the job may need {needed}"
        fix = f"  ulimit -u hard\nIf that is no more: {_from_outside(host, 'nproc', '65536')}"
        yield warned(summary, cause=cause, fix=fix, fault="environment")
