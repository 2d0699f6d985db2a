"""Other processes on this machine."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from preflight.core.text import age, shorten


class Process(NamedTuple):
    pid: int
    started: int  # in clock ticks since boot: with the pid, this names one process for good
    age: float
    uid: int
    user: str
    mine: bool
    command: str  # one printable line, without secrets
    resident: int = 0
    gpu_open: bool | None = None  # it has /dev/nvidia* open; None without permission to look
    sibling: bool = False  # another task of the srun or mpirun job that we are part of
    launcher: bool = False  # it is torchrun, deepspeed or the like

    def describe(self) -> str:
        """Name it in one line, as in "pid 4121 (yours, 3 h old): python finetune.py"."""
        owner = "yours" if self.mine else f"user {self.user}"
        return f"pid {self.pid} ({owner}, {age(self.age)} old): {shorten(self.command, 100)}"


class Leftover(NamedTuple):
    """A process of an earlier run that nothing will end."""

    process: Process
    kind: Literal["rank", "worker", "launcher"]  # a worker is a rank's child; a launcher is a suspended one
    suspended: bool = False  # its launcher is there, but stopped, as by Ctrl-Z
    ports: tuple[int, ...] = ()  # where it listens


class Spared(NamedTuple):
    """An orphaned or suspended process that is not known to be a leftover, so nobody is told to end it."""

    process: Process
    reason: str
    unreadable: bool = False  # it changed its title, and its variables could not be read


@dataclass(frozen=True, kw_only=True)
class Processes:
    """The ranks on this machine, and those of them that earlier jobs left behind."""

    leftovers: tuple[Leftover, ...] = ()
    spared: tuple[Spared, ...] = ()
    ranks: tuple[int, ...] = ()  # the pids that bear a launcher's marks, of running jobs too
    hidden: int = 0  # other users' processes that may be ranks, but that we may not look into
    only_ours: bool = False  # hidepid hides other users' processes altogether

    def leftover(self, pid: int) -> Leftover | None:
        return next((each for each in self.leftovers if each.process.pid == pid), None)

    def clean_command(self, among: Iterable[Leftover]) -> str:
        """Give the command that ends these leftovers."""
        if all(each.process.mine for each in among):
            return "preflight clean"
        return "sudo preflight clean --all-users"


class GpuHolders(NamedTuple):
    """Those that NVML names and that may really have a GPU open. Its other pids are another container's."""

    processes: tuple[Process, ...] = ()

    def get(self, pid: int) -> Process | None:
        return next((process for process in self.processes if process.pid == pid), None)
