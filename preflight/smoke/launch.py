"""Decides where a smoke run's ranks go, and rewrites the launch for this machine alone."""

import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from preflight.core.plugins import Unavailable
from preflight.core.text import GiB
from preflight.facts.command import Command
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.job import Job
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.request import Environ
from preflight.facts.script import Script
from preflight.job.assignments import split_assignments
from preflight.job.launchers import edits
from preflight.smoke.hook.plan import CPU_RANKS, Plan

MOST_CORES = 4
SMALL_MODEL = 50_000_000  # parameters
HELD_BY_THE_DRIVER = 1.5 * GiB  # of an idle GPU, at most
BOOT = Path(__file__).parent / "hook" / "boot"
VARIABLES = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
    "HYDRA_FULL_ERROR": "1",
    "TORCH_COMPILE_DISABLE": "1",
    # The sandbox lets nothing out. These only keep the job from waiting for an answer, or dying for want of one.
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_EVALUATE_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "UV_OFFLINE": "1",
}
# On a busy machine, threads that wait for each other make a miniature's many small operations far slower.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
HIDDEN_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": ""}


@dataclass(frozen=True, kw_only=True)
class SmokeSubject:
    """The job to try, as this machine reads it."""

    command: Command
    environ: Environ
    job: Job
    script: Script | None = None
    python: PythonEnv | None = None
    torch: Torch | None = None
    gpus: Gpus | None = None
    wants_gpus: bool = True
    runs_here: bool = True  # false on a login node


@dataclass(frozen=True, kw_only=True)
class SmokeLaunch:
    """What to start in the sandbox."""

    argv: tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)
    cwd: Path
    plan: Plan
    gpus: tuple[Gpu, ...] = ()
    fetched: Path | None = None  # a cache of the configs and tokenizers that we fetched
    hub_cache: Path | None = None  # the job's own
    data_cache: Path | None = None
    wants_gpus: bool = True

    def with_plan(self, **changes: object) -> "SmokeLaunch":
        return replace(self, plan=self.plan._replace(**changes))  # type: ignore[arg-type]


def prepare(subject: SmokeSubject) -> SmokeLaunch:
    """Make the launch of a first attempt."""
    job = subject.job
    gpus = free_gpus(subject)
    asked = job.nproc_per_node
    if job.per_task:  # srun or mpirun would start the others
        ranks = 1
    elif gpus:
        ranks = asked or len(gpus)
    else:
        ranks = min(job.world_size or CPU_RANKS, CPU_RANKS)
    plan = Plan(
        device="cuda" if gpus else "cpu",
        ranks=ranks,
        job_ranks=job.world_size,
        real_model_limit=SMALL_MODEL,
        cores=() if gpus else _cores(),
        port=_free_port(),
    )
    assigned, argv = split_assignments(_on_this_node(subject, plan))
    env = {**subject.environ.variables, **assigned, **VARIABLES, **_placement(subject, plan, gpus)}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(BOOT), env.get("PYTHONPATH")]))
    if subject.command.runner and subject.python:  # `uv run` and its like could install nothing in the sandbox
        env["PATH"] = f"{subject.python.prefix}/bin:{env.get('PATH', os.defpath)}"
    environ = subject.environ
    data_cache = env.get("HF_DATASETS_CACHE") or f"{environ.hugging_face_home}/datasets"
    return SmokeLaunch(
        argv=tuple(argv),
        env=env,
        cwd=environ.cwd,
        plan=plan,
        gpus=gpus,
        wants_gpus=subject.wants_gpus,
        data_cache=environ.path(environ.expand_user(data_cache)),
    )


def free_gpus(subject: SmokeSubject) -> tuple[Gpu, ...]:
    """Return the GPUs of the job's ranks, if it can have them all to itself; else none."""
    job, gpus, script = subject.job, subject.gpus, subject.script
    can_use_them = subject.torch is not None and bool(subject.torch.cuda)
    if not gpus or not subject.wants_gpus or not subject.runs_here or not can_use_them:
        return ()
    wanted = gpus.visible_to(job)
    if job.launcher.starts_ranks and job.nproc_per_node:
        if len(wanted) < job.nproc_per_node:
            return ()
        wanted = wanted[: job.nproc_per_node]
    script_chooses = script is not None and "CUDA_VISIBLE_DEVICES" in script.environment
    may_take_others = script_chooses or bool(job.devices_note) or not gpus.order_known(job.env)
    reachable = gpus.devices if may_take_others else wanted
    return wanted if all(map(_is_free, reachable)) else ()


def _is_free(gpu: Gpu) -> bool:
    """Whether nobody uses a GPU. In a container its users may be hidden, but not the memory that they hold."""
    if gpu.error or gpu.users or gpu.total is None or gpu.free is None:
        return False
    return gpu.unified or gpu.total - gpu.free <= HELD_BY_THE_DRIVER


def _on_this_node(subject: SmokeSubject, plan: Plan) -> tuple[str, ...]:
    """Rewrite the command, without its wrappers, for one node, the plan's ranks and a port of ours."""
    job = subject.job
    command = Command(words=subject.command.inner)
    if not command.words:
        raise Unavailable("the command names no program to try")
    settings: dict[str, object] = {}
    if job.launcher.starts_ranks and job.launcher.known:
        if (job.nproc_per_node, job.nnodes) != (plan.ranks, 1):
            settings["nproc_per_node"] = plan.ranks
        if job.nnodes > 1:
            settings.update(nnodes=1, master_addr="127.0.0.1")
        if job.nnodes > 1 or job.hosts:
            settings["hostfile"] = os.devnull
        if job.master_port:
            settings["master_port"] = plan.port
    # Where a flag has no known place, the hook makes the same change in torch's agent.
    return edits.apply(command, job, edits.spell(job, settings)) or command.words


def _placement(subject: SmokeSubject, plan: Plan, gpus: tuple[Gpu, ...]) -> dict[str, str]:
    """Return the variables that keep the job on its GPUs or cores, and on this node."""
    given = subject.environ.variables
    variables = {}
    if not gpus:
        variables = {**HIDDEN_GPUS, **ONE_THREAD}
    elif "CUDA_VISIBLE_DEVICES" not in given and "CUDA_VISIBLE_DEVICES" not in subject.job.env:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(str(gpu.index) for gpu in gpus)
    alone = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(plan.port), "NODE_RANK": "0"}
    alone |= {"SLURM_NNODES": "1", "SLURM_JOB_NUM_NODES": "1", "SLURM_NODEID": "0", "SLURM_PROCID": "0"}
    if not subject.job.launcher.starts_ranks:
        alone |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "SLURM_NTASKS": "1", "SLURM_LOCALID": "0"}
    return variables | {name: value for name, value in alone.items() if name in given}


def _cores() -> tuple[int, ...]:
    if not hasattr(os, "sched_getaffinity"):
        return ()
    allowed = sorted(os.sched_getaffinity(0))
    first = os.getpid() % len(allowed)  # so that the users of a login node don't all take the same
    return tuple((allowed[first:] + allowed[:first])[:MOST_CORES])


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
