"""The GPUs, as NVML reports them."""

from collections.abc import Mapping
from dataclasses import dataclass

from preflight.facts.job import Job


@dataclass(frozen=True)
class GpuUser:
    pid: int  # in a container this may be the host's pid, which is nothing or something else here
    used: int | None


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """What the driver doesn't tell is None."""

    index: int  # NVML's, as nvidia-smi shows it
    name: str = ""
    uuid: str = ""
    total: int | None = None
    free: int | None = None
    unified: bool = False  # it shares the host's memory
    capability: tuple[int, int] | None = None
    users: tuple[GpuUser, ...] = ()
    error: str | None = None  # why this GPU doesn't answer


@dataclass(frozen=True, kw_only=True)
class Gpus:
    """Empty on a machine without NVIDIA GPUs. A driver that is there but doesn't answer makes the fact unavailable."""

    devices: tuple[Gpu, ...] = ()
    driver: str | None = None
    cuda: tuple[int, int] | None = None  # the newest CUDA that the driver serves

    def visible(self, env: Mapping[str, str]) -> tuple[Gpu, ...]:
        """The devices that CUDA shows under this environment, in its order."""
        raise NotImplementedError

    def visible_to(self, job: Job) -> tuple[Gpu, ...]:
        return self.visible(job.env)

    def used_by(self, job: Job) -> tuple[Gpu, ...]:
        """The device of each local rank."""
        return () if job.on_cpu else self.visible_to(job)[: job.nproc_per_node]
