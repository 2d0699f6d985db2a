"""What a scheduler's package tells the rest of us."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from preflight.facts.batch import Allocation
from preflight.facts.request import Environ


class Task(NamedTuple):
    """Where one process stands in its job."""

    job_nodes: int
    in_step: bool  # srun started it. Else it is part of the batch script, or of a shell
    nodes: int  # of its step, as are the tasks
    tasks: int
    tasks_here: int
    node: int
    local: int  # its number among the tasks of its node
    node_name: str
    gpus: int | None  # of this node
    binds_gpus: bool  # each task may see only its own
    script_starts_nothing: bool  # this is the batch script's own command, and it has no way to the other nodes


class PartitionNode(NamedTuple):
    """The most that a node of the job's partition holds, and what a request gets there by default."""

    name: str = ""  # as in "partition gpu"; empty where no node is known
    gpus: int | None = None
    cpus: int | None = None
    memory: int | None = None
    threads_per_core: int = 1
    whole: bool = False  # every job gets its nodes to itself
    schedules_gpus: bool = False  # Slurm knows of its GPUs
    defaults: Mapping[str, int] = {}  # for the options mem, mem-per-cpu, mem-per-gpu and cpus-per-gpu


class Request(Protocol):
    """A line that begins with a scheduler's command, read."""

    command: str
    argv: list[str]  # the script or the command, with its arguments
    script: str | None  # the text that would be queued
    path: Path | None  # its file, unless the line holds the text
    understood: bool  # it is one job, and we know where its options end
    node: PartitionNode

    @property
    def name(self) -> str:
        """The script, as a report calls it."""

    @property
    def submits(self) -> bool:
        """Whether it queues a script, as opposed to running a command."""

    @property
    def allocation(self) -> Allocation:
        """What it gets on its fullest node."""

    @property
    def in_container(self) -> bool:
        """Whether it asks for a container."""

    def folder(self, environ: Environ) -> Path:
        """Give the folder in which the job starts."""


def address_of(node: int) -> str:
    """Give a stood-in node an address from the range that is kept for examples."""
    return f"192.0.2.{node % 254 + 1}"
