"""Says who a process is: whose, how old, and whether it is a launcher or a task of our own job."""

import os
import re
import time
from collections.abc import Mapping
from functools import cache

from preflight.core.redaction import redact, secrets_in
from preflight.core.text import printable
from preflight.facts.processes import Process
from preflight.job.launchers.descriptors import LAUNCHERS
from preflight.system import proc

LONGEST_COMMAND = 1000  # characters
LEADING_ARGUMENTS = 5  # a launcher's name stands among these, after a Python and its options
# The variables of one row together name one step of srun, or one mpirun.
STEP_VARIABLES = (
    ("SLURM_JOB_ID", "SLURM_STEP_ID"),
    ("PMIX_NAMESPACE",),
    ("OMPI_MCA_ess_base_jobid",),
    ("PMI_KVSNAME",),
)
TASK_VARIABLES = ("SLURM_PROCID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def describe(pid: int, ours: Mapping[str, str]) -> Process | None:
    """Describe a living process. `ours` is the caller's environment."""
    status = proc.stat(pid)
    uid = proc.owner(pid)
    if not status or uid is None or status.state == "Z":
        return None
    argv = proc.command(pid)
    theirs = proc.variables(pid)
    program = os.path.basename(argv[0]) or status.name
    command = redact(" ".join([program, *argv[1:]]), secrets_in(theirs, argv))
    return Process(
        pid=pid,
        started=status.started,
        age=time.clock_gettime(time.CLOCK_BOOTTIME) - status.started / os.sysconf("SC_CLK_TCK"),
        uid=uid,
        user=proc.user_name(uid),
        mine=uid == os.getuid(),
        command=printable(command[:LONGEST_COMMAND]),
        resident=status.resident,
        gpu_open=proc.has_gpu_open(pid),
        sibling=_is_sibling(ours, theirs),
        launcher=is_launcher(status),
    )


def is_launcher(status: proc.Stat) -> bool:
    """Whether the process is a launcher. A shell whose command only names one is not."""
    argv = proc.command(status.pid)
    if argv[0].endswith("sh"):
        return False
    return bool(_launcher_pattern().search(" ".join([status.name, *argv[:LEADING_ARGUMENTS]])))


@cache
def _launcher_pattern() -> re.Pattern[str]:
    """Match a launcher's command as whole words, and its modules also as the paths of their files."""
    commands = []
    modules = []
    for launcher in LAUNCHERS.values():
        commands += [f"{name} {subcommand}".strip() for name, subcommand in launcher.commands.items()]
        commands += launcher.process_names
        modules += [*launcher.modules, *launcher.process_modules]
    patterns = [f"(?:^|[ /]){re.escape(command)}(?: |$)" for command in commands]
    patterns += [module.replace(".", "[./]") for module in modules]
    return re.compile("|".join(patterns))


def _is_sibling(ours: Mapping[str, str], theirs: Mapping[str, str]) -> bool:
    """Whether it is another task of our step. Every process of an interactive `srun --pty bash` shares the step."""
    if all(ours.get(name) == theirs.get(name) for name in TASK_VARIABLES):
        return False
    return any(_agree(ours, theirs, names) for names in STEP_VARIABLES)


def _agree(ours: Mapping[str, str], theirs: Mapping[str, str], names: tuple[str, ...]) -> bool:
    return all(name in ours and ours[name] == theirs.get(name) for name in names)
