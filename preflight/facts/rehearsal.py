"""What --live found when it ran the job's communication for real."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from preflight.facts.gpus import Gpu
from preflight.facts.nccl import NcclSettings
from preflight.facts.network import Interface

Backend = Literal["nccl", "gloo"]
STAGES = ("start", "device", "process group", "all-reduce", "all-gather", "bandwidth", "done")
VARIABLES = {"nccl": "NCCL_SOCKET_IFNAME", "gloo": "GLOO_SOCKET_IFNAME"}


@dataclass(frozen=True, kw_only=True)
class Transport:
    """How the ranks will talk."""

    backend: Backend
    env: Mapping[str, str] = field(default_factory=dict, repr=False)  # with what the script sets for the backend
    settings: NcclSettings = field(default_factory=NcclSettings)  # likewise
    nccl: tuple[int, ...] | None = None  # its version
    gpus: tuple[Gpu, ...] | None = None  # the visible ones; None where they were not seen
    towards_master: Interface | None = None
    scripted: tuple[str, ...] = ()  # the variables that the script may set
    doubt: str = ""  # why the job may do otherwise

    def setting(self, name: str) -> str:
        return self.settings.values.get(name) or self.env.get(name, "")


@dataclass(frozen=True, kw_only=True)
class Rank:
    """How far one rank came."""

    rank: int
    host: str
    stage: str = "start"  # the last of STAGES that it entered
    error: str = ""  # its exception or signal; empty if it finished or hung
    stalled: float = 0  # seconds since it last made progress
    gpu: int | None = None  # NVML's index
    device: str = "CPU"  # its GPU's model
    work_seconds: float | None = None  # for a fixed piece of work of its own, which shows a slow rank
    bus_bandwidth: float | None = None  # of the all-reduce, in bytes a second

    @property
    def passed(self) -> bool:
        return self.stage == "done" and not self.error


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

    @property
    def passed(self) -> bool:
        return all(rank.passed for rank in self.ranks)

    @property
    def bus_bandwidth(self) -> float:
        return min(rank.bus_bandwidth or 0 for rank in self.ranks)


@dataclass(frozen=True, kw_only=True)
class Rehearsal:
    """The outcome of --live. A check lets it overrule a guess by marking that with `unless_rehearsed`."""

    backend: Backend
    world_size: int  # the ranks that took part
    nodes: int  # the nodes that took part
    whole_job: bool  # False where one node of a multi-node job rehearsed alone
    attempts: tuple[Attempt, ...]  # first with the job's own settings, then with remedies
    untried: tuple[Remedy, ...] = ()  # for lack of time
    doubt: str = ""  # why the job may talk otherwise than the rehearsal did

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
        if between_nodes:
            return talked and self.spanned_nodes
        return talked
