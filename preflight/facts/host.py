"""The machine, and the memory that this process may use on it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

Container = Literal["kubernetes", "docker", "podman", "apptainer", "other"]


class GpuShare(NamedTuple):
    """A scheduler or a container runtime chose our GPUs, and may hide the node's others."""

    owner: str  # as in "Slurm job" or "pod"
    granted: int | None = None  # how many this process must see, where that is told
    asked_for_all: bool = False  # NVIDIA_VISIBLE_DEVICES=all, which a pod may merely have from its image


@dataclass(frozen=True, kw_only=True)
class Host:
    """This machine, and the container or scheduler's job that we are in."""

    name: str
    container: Container | None = None
    slurm_job: str | None = None
    uid: int = 0
    architecture: str = "x86_64"
    gpu_share: GpuShare | None = None


class Cgroups(NamedTuple):
    """This process's control groups: for each controller, its own folder and then every visible ancestor."""

    memory: tuple[Path, ...] = ()
    cpu: tuple[Path, ...] = ()
    pids: tuple[Path, ...] = ()


class MemoryLimit(NamedTuple):
    """A cgroup's limit."""

    path: str
    limit: int
    used: int  # without the page cache, which gives way
    swap: int = 0  # how much more it may swap out
    throttles: bool = False  # memory.high: past it the job is slowed to a crawl, but never killed

    @property
    def headroom(self) -> int:
        return max(self.limit - self.used, 0)


@dataclass(frozen=True, kw_only=True)
class HostMemory:
    """The machine's RAM and the limits on it, in bytes."""

    total: int
    available: int  # MemAvailable, which in a container is the host's
    swap_free: int = 0
    limits: tuple[MemoryLimit, ...] = ()

    @property
    def binding(self) -> MemoryLimit | None:
        """The cgroup that leaves less room than the machine does, if any."""
        tighter = (limit for limit in self.limits if limit.headroom < self.available)
        return min(tighter, key=lambda limit: limit.headroom, default=None)

    @property
    def headroom(self) -> int:
        """What the job may take without swapping."""
        return self.binding.headroom if self.binding else self.available

    @property
    def headroom_with_swap(self) -> int:
        """What the job may take before it is killed."""
        headroom = self.available + self.swap_free
        for limit in self.limits:
            if not limit.throttles:
                headroom = min(headroom, limit.headroom + min(limit.swap, self.swap_free))
        return headroom


class Login(NamedTuple):
    """How this process is tied to a login that may end."""

    terminal: bool  # it has a controlling terminal, or is part of an ssh login
    ignores_hangup: bool  # as under nohup
