"""The schedulers: one descriptor each. A scheduler's own package loads only for a job that is its own."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

# The names that an `Edit` of the request takes. Memory is in GiB for each node.
SETTINGS = ("allocated_nodes", "tasks_per_node", "gpus_per_node", "cpus_per_node", "memory_per_node")


class Scheduler(NamedTuple):
    """A batch system. Its package speaks in the types of `records`."""

    name: str
    package: str
    submit: str  # the command that queues a script
    others: tuple[str, ...]  # the commands that take a request and run a command in it
    job_variable: str  # set inside a job
    nodes_variable: str  # the number of the job's nodes

    def load(self) -> ModuleType:
        """Give `read_task`, `write_edit`, `job_variables`, `task_variables`, `sample_tasks` and `without_job`."""
        return importlib.import_module(f"{__name__}.{self.package}")

    def load_submission(self) -> ModuleType:
        """Give `read_request`, `read_step`, `judge_request` and `exported`. A running job needs none of them."""
        return importlib.import_module(f"{__name__}.{self.package}.submission")


SLURM = Scheduler(
    name="Slurm",
    package="slurm",
    submit="sbatch",
    others=("srun",),
    job_variable="SLURM_JOB_ID",
    nodes_variable="SLURM_JOB_NUM_NODES",
)
SCHEDULERS = {"slurm": SLURM}
BY_COMMAND = {name: scheduler for scheduler in SCHEDULERS.values() for name in (scheduler.submit, *scheduler.others)}


def running_under(env: Mapping[str, str]) -> Scheduler | None:
    """Find the scheduler whose job these variables belong to."""
    for scheduler in SCHEDULERS.values():
        if scheduler.job_variable in env:
            return scheduler
    return None
