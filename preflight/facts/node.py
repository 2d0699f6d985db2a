"""What the node allows a job besides memory and GPUs."""

from typing import NamedTuple


class SharedMemory(NamedTuple):
    """/dev/shm."""

    total: int | None  # None for a tmpfs without a size
    free: int | None
    writable: bool = True
    leftovers: int = 0  # bytes in files that NCCL and torch leave behind when they crash


class RdmaPort(NamedTuple):
    device: str  # as in "mlx5_0"
    number: int = 1
    state: str = "ACTIVE"  # or "DOWN", "INIT", "ARMED"
    physical: str = "LinkUp"  # or "Polling", "Disabled" and others
    link_layer: str = "InfiniBand"  # or "Ethernet"
    rate: str = ""  # as in "200 Gb/sec (4X HDR)"

    @property
    def name(self) -> str:
        return self.device if self.number == 1 else f"{self.device}:{self.number}"

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"


class Rdma(NamedTuple):
    """The InfiniBand and RoCE ports."""

    ports: tuple[RdmaPort, ...] = ()
    openable: bool = True  # /dev/infiniband has a device that we may open
    verbs: bool = True  # libibverbs is installed


class Limits(NamedTuple):
    """What the job inherits. None is no limit."""

    memlock: int | None = None
    memlock_hard: int | None = None
    open_files: int | None = None
    open_files_hard: int | None = None
    user_threads: int | None = None  # RLIMIT_NPROC, which doesn't bind root
    pids_max: int | None = None  # of the cgroup that has the least room
    pids_used: int = 0
    may_lock: bool = False  # CAP_IPC_LOCK, which waives memlock
    numa_filtered: bool = False  # under seccomp without CAP_SYS_NICE, where Docker refuses the NUMA calls


class Cpus(NamedTuple):
    total: int
    allowed: int  # by the affinity mask
    quota: float | None = None  # the tightest cgroup's, in CPUs

    @property
    def usable(self) -> float:
        return min(self.allowed, self.quota or self.allowed)
