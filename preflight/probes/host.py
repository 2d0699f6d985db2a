"""The machine: its name, its container, who chose its GPUs, and our login to it."""

import os
import re
import signal
from collections.abc import Mapping

from preflight.core.plugins import probe
from preflight.facts.host import Container, GpuShare, Host, Login
from preflight.facts.request import Environ
from preflight.system import proc

SCHEDULERS = {"PBS_JOBID": "PBS job", "LSB_JOBID": "LSF job", "_CONDOR_JOB_AD": "HTCondor job"}
SLURM_BINDS_TASKS = ("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_NTASKS_PER_GPU", "SLURM_GPU_BIND")


@probe
def host(environ: Environ) -> Host:
    env = environ.variables
    system = os.uname()
    container = _container(env)
    return Host(
        name=system.nodename,
        container=container,
        slurm_job=env.get("SLURM_JOB_ID"),
        uid=os.geteuid(),
        architecture=system.machine,
        gpu_share=_container_share(env, container) or _scheduler_share(env),
    )


def _container(env: Mapping[str, str]) -> Container | None:
    if "KUBERNETES_SERVICE_HOST" in env or os.path.exists("/run/secrets/kubernetes.io"):
        return "kubernetes"
    if "APPTAINER_CONTAINER" in env or "SINGULARITY_CONTAINER" in env:
        return "apptainer"
    if os.path.exists("/run/.containerenv"):
        return "podman"
    if os.path.exists("/.dockerenv"):
        return "docker"
    if "container" in env or "ENROOT_PID" in env or "RUNPOD_POD_ID" in env:
        return "other"
    return None


def _container_share(env: Mapping[str, str], container: str | None) -> GpuShare | None:
    """Read the container's GPUs from the variable where NVIDIA's runtime lists them, or leaves a word like "void"."""
    listed = env.get("NVIDIA_VISIBLE_DEVICES")
    owner = "pod" if container == "kubernetes" else "container"
    if listed and re.match(r"\d|GPU-", listed):
        return GpuShare(owner=owner, granted=len(set(listed.strip(",").split(","))))
    if container == "kubernetes":
        return GpuShare(owner=owner, asked_for_all=listed == "all")
    if listed not in (None, "all"):
        return GpuShare(owner=owner)
    return None


def _scheduler_share(env: Mapping[str, str]) -> GpuShare | None:
    """Tell whether a scheduler chose our GPUs."""
    # Slurm's Prolog and Epilog have a job's variables, but run outside its cgroup and see the whole node.
    outside_the_job = env.get("SLURM_SCRIPT_CONTEXT", "").endswith("_slurmd")
    if "SLURM_JOB_ID" in env and not outside_the_job:
        on_node = env.get("SLURM_GPUS_ON_NODE", "")
        bound_to_tasks = any(name in env for name in SLURM_BINDS_TASKS)
        if re.fullmatch(r"[0-9]{1,4}", on_node) and not bound_to_tasks:
            return GpuShare(owner="Slurm job", granted=int(on_node))
        return GpuShare(owner="Slurm job")
    for name, owner in SCHEDULERS.items():
        if name in env:
            return GpuShare(owner=owner)
    return None


@probe
def login(environ: Environ) -> Login:
    env = environ.variables
    status = proc.stat(os.getpid())
    terminal = status is not None and status.has_terminal
    own_session = os.getsid(0) in (os.getpid(), os.getppid())  # as after setsid
    over_ssh = "SSH_TTY" in env and not own_session
    in_multiplexer = "TMUX" in env or "STY" in env
    in_batch_job = "SLURM_JOB_ID" in env and not terminal
    return Login(
        terminal=(terminal or over_ssh) and not in_multiplexer and not in_batch_job,
        ignores_hangup=signal.getsignal(signal.SIGHUP) == signal.SIG_IGN,
    )
