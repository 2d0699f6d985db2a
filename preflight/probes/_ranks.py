"""What shows that a process is a rank, a loader, or the one that adopted them."""

import os
import re
from collections.abc import Mapping

from preflight.job.launchers.descriptors import LAUNCHERS
from preflight.probes._describe import is_launcher
from preflight.system import proc
from preflight.system.proc import Stat

# Only a launcher sets all of one row. RANK alone may come from Kubeflow, srun or a person.
MARKS = {frozenset(launcher.rank_variables) for launcher in LAUNCHERS.values() if launcher.rank_variables}
IDENTITY = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE", "MASTER_ADDR", "MASTER_PORT", "RANK")
REAPERS = re.compile(r"systemd|init|tini(-static)?|dumb-init|docker-init|catatonit|conmon|containerd-shim.*|slurmstepd")
PROCESS_GROUP_THREADS = (b"pt_nccl_", b"pt_gloo_runloop", b"gloo_tcp_loop")
# Slurm, LSF, PBS, Grid Engine, Flux and HTCondor.
SCHEDULER_JOB_IDS = ("SLURM_JOB_ID", "LSB_JOBID", "PBS_JOBID", "SGE_JOB_SPOOL_DIR", "FLUX_JOB_ID", "_CONDOR_JOB_AD")


def has_marks(variables: Mapping[str, str]) -> bool:
    """Whether a launcher set these. All that a rank starts inherits them."""
    return any(row <= variables.keys() for row in MARKS)


def identity(variables: Mapping[str, str]) -> tuple[str | None, ...]:
    """Give what a rank has in common with the processes that it started."""
    return tuple(map(variables.get, IDENTITY))


def is_python(pid: int) -> bool:
    return "python" in os.path.basename(proc.executable(pid) or proc.command(pid)[0])


def is_loader(status: Stat) -> bool:
    return status.name == "pt_data_worker"


def is_in_process_group(pid: int) -> bool:
    """Whether it runs the threads of torch.distributed, which no child inherits."""
    return any(name.startswith(PROCESS_GROUP_THREADS) for name in proc.thread_names(pid))


def was_launched_as_rank(pid: int, variables: Mapping[str, str]) -> bool:
    """Whether its local rank follows the script's name, where deepspeed and torch.distributed.launch put it."""
    argv = proc.command(pid)
    flags = {f"--local_rank={variables['LOCAL_RANK']}", f"--local-rank={variables['LOCAL_RANK']}"}
    return argv[1:2] == ["-u"] and bool(flags.intersection(argv[3:5]))


def in_another_scheduler_job(theirs: Mapping[str, str], ours: Mapping[str, str]) -> bool:
    return any(name in theirs and theirs[name] != ours.get(name) for name in SCHEDULER_JOB_IDS)


def only_adopted(child: Stat, parent: Stat) -> bool:
    """Whether the parent is known to collect orphans. Any other may be a launcher, whatever it is called."""
    if _is_watcher(parent):
        return child.session != parent.session
    if is_launcher(parent):
        return False
    if is_python(parent.pid):
        return _is_first_process(parent.pid) and _is_plain_python(parent.pid)
    program = os.path.basename(proc.executable(parent.pid) or parent.name).removesuffix(" (deleted)")
    return bool(REAPERS.fullmatch(program)) or _is_first_process(parent.pid)


def _is_watcher(status: Stat) -> bool:
    """Whether it is `preflight run --watch`, which adopts its job's orphans."""
    return status.name == "preflight" and "run" in proc.command(status.pid)[:3]


def _is_first_process(pid: int) -> bool:
    """Whether it is process 1, here or in a container of its own."""
    return pid == 1 or bool(re.search(rb"\nNSpid:.*\t1\n", proc.read(pid, "status") or b""))


def _is_plain_python(pid: int) -> bool:
    """Whether it has kept its title and has not loaded torch."""
    libraries = proc.read(pid, "maps")
    has_own_title = "python" not in os.path.basename(proc.command(pid)[0])
    return libraries is not None and b"libtorch" not in libraries and not has_own_title
