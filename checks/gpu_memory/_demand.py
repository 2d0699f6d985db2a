"""A rank's need, beside the GPUs that must meet it."""

from typing import NamedTuple

from preflight.core.findings import Status
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.host import HostMemory
from preflight.facts.job import Job
from preflight.facts.processes import GpuHolders
from preflight.facts.workload import Workload
from preflight.memory.estimate import GpuNeed
from preflight.memory.room import free_of


class GpuDemand(NamedTuple):
    """All that the parts of gpu-memory judge."""

    job: Job
    workload: Workload
    gpus: Gpus  # all of the node's
    memory: HostMemory | None
    holders: GpuHolders | None
    used: list[Gpu]  # the job's, the one with the least free first
    need: GpuNeed

    @property
    def fullest(self) -> Gpu:
        return self.used[0]

    @property
    def free(self) -> int:
        return free_of(self.fullest)

    @property
    def status(self) -> Status:
        """What the figures alone say."""
        return self.need.free.within(self.free)
