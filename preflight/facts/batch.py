"""What a job asks of a scheduler, and what it would get."""

from collections.abc import Mapping
from typing import NamedTuple

from preflight.facts.command import Problem


class Asked(NamedTuple):
    """One option of a request, with the place that decides its value."""

    value: str
    origin: str  # "directive", the command that has it as a flag, or a variable's name
    line: int = 0  # of a directive


class Allocation(NamedTuple):
    """What a request gets on its fullest node. None is what the request leaves open."""

    options: Mapping[str, Asked]  # by long name, as in "gpus-per-node"
    command: str  # what takes a new option: "sbatch" for a directive, or else "srun" or "salloc"
    nodes: int | None
    tasks: int
    gpus: int | None
    cpus: int | None
    memory: int | None  # in bytes
    memory_source: str = ""  # as in "--mem=2G" or "the partition's default"
    node_seen: bool = False  # a snapshot or the scheduler has told what the node holds
    most_gpus: int | None = None  # that the node holds
    may_get_more_gpus: bool = False  # as a job that has its node to itself does
    gets_no_gpu: bool = False  # it names none, where the scheduler gives GPUs only on request
    alone: bool = False  # its script was seen to start nothing on the other nodes

    @property
    def tasks_per_node(self) -> int:
        return -(-self.tasks // (self.nodes or 1))


class Submission(NamedTuple):
    """What is wrong with a batch script or a request, as far as can be told before it runs."""

    problems: tuple[tuple[str, Problem], ...] = ()  # each with the id of the check that reports it
    accepted: str = ""  # a line on what was found in order
    unseen: tuple[Problem, ...] = ()  # what could not be told, with the way to settle it
