"""What --live found when it ran the job's communication for real."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Rank:
    """How far one rank came."""

    rank: int
    host: str
    stage: str  # the last that it entered, such as "all-reduce"; "done" if it finished
    error: str = ""  # its exception or signal; empty if it finished or hung
    gpu: int | None = None  # NVML's index
    copy_seconds: float | None = None  # for work of its own, which shows a slow rank


@dataclass(frozen=True, kw_only=True)
class Remedy:
    """A variable to try after a failure."""

    name: str
    value: str
    cost: str


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One run of all the ranks."""

    ranks: tuple[Rank, ...]
    seconds: float
    remedy: Remedy | None = None  # None for the job's own settings
    bus_bandwidth: float | None = None  # of the all-reduce, in bytes a second

    @property
    def passed(self) -> bool:
        return all(rank.stage == "done" for rank in self.ranks)


@dataclass(frozen=True, kw_only=True)
class Rehearsal:
    """A check that would let proof overrule its guess takes `Rehearsal | None`, and asks `proves`."""

    backend: Literal["nccl", "gloo"]
    world_size: int  # the ranks that took part
    nodes: int  # the nodes that took part
    whole_job: bool  # False where one node of a multi-node job rehearsed alone
    attempts: tuple[Attempt, ...]  # first with the job's own settings, then with remedies

    @property
    def passed(self) -> bool:
        """Whether all ranks gave verified results with the job's own, unchanged settings."""
        return self.attempts[0].passed

    @property
    def spanned_nodes(self) -> bool:
        return self.nodes > 1

    def proves(self, backend: str = "nccl", *, between_nodes: bool = False) -> bool:
        """Whether ranks really talked through this backend, with the job's own settings."""
        talked = self.passed and self.backend == backend and self.world_size > 1
        return talked and (self.spanned_nodes or not between_nodes)
