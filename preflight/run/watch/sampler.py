"""What the job uses, about once a second."""

import contextlib
import os
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from preflight.facts.host import Cgroups
from preflight.probes.cgroups import cgroups
from preflight.probes.host_memory import counters, host_memory
from preflight.run.watch.process_tree import ProcessTree

FIRST_PAUSE = 0.2  # seconds
INTERVAL = 1.0  # seconds


class Use(NamedTuple):
    used: int
    total: int


@dataclass
class Peaks:
    job: int = 0  # RAM, of the launcher and its ranks
    machine: Use | None = None
    cgroup: Use | None = None  # the one that came nearest to its limit
    shm: Use | None = None
    gpus: dict[int, Use] = field(default_factory=dict)
    oom_kills: int | None = None  # since the job began; None where the kernel doesn't count them
    last_kill: float | None = None  # on the clock of time.monotonic()

    def note_gpu(self, index: int, used: int, total: int) -> None:
        self.gpus[index] = max(Use(used, total), self.gpus.get(index, Use(0, 0)))


def _fuller(*uses: Use | None) -> Use | None:
    """Pick the one that is nearest to its total."""
    measured = [use for use in uses if use and use.total]
    return max(measured, key=lambda use: use.used / use.total, default=None)


def oom_kills(groups: Cgroups) -> int | None:
    """Count the kernel's kills for lack of memory: in our own cgroup, of version 2 or 1, or else on the machine."""
    files = []
    for folder in groups.memory:
        files += [folder / "memory.events", folder / "memory.oom_control"]
    for file in [*files, Path("/proc/vmstat")]:
        kills = counters(file).get("oom_kill")
        if kills is not None:
            return kills
    return None


class Sampler:
    """Keeps the peaks of a job's use. Make it before the job starts.

    It reads in a thread of its own, since /proc can block on a sick process.
    """

    def __init__(self) -> None:
        self.peaks = Peaks()
        self._groups = cgroups()
        self._earlier_kills = oom_kills(self._groups)
        self._stop = threading.Event()

    def start(self, tree: ProcessTree) -> None:
        self._tree = tree
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Take one last sample, and stop."""
        self._stop.set()
        self._thread.join(2 * INTERVAL)

    def _run(self) -> None:
        pause = FIRST_PAUSE
        stopping = False
        while not stopping:
            stopping = self._stop.wait(pause)
            pause = INTERVAL
            for read in (self._read_job, self._read_kills, self._read_memory, self._read_shm):
                with contextlib.suppress(Exception):
                    read()

    def _read_job(self) -> None:
        self._tree.refresh()
        self.peaks.job = max(self.peaks.job, self._tree.memory())

    def _read_kills(self) -> None:
        total = oom_kills(self._groups)
        if total is None or self._earlier_kills is None:
            return
        kills = total - self._earlier_kills
        if kills > (self.peaks.oom_kills or 0):
            self.peaks.last_kill = time.monotonic()
        self.peaks.oom_kills = kills

    def _read_memory(self) -> None:
        memory = host_memory(self._groups)
        machine = Use(memory.total - memory.available, memory.total)
        groups = [Use(each.used, each.limit) for each in memory.limits if each.limit < memory.total]
        self.peaks.machine = _fuller(self.peaks.machine, machine)
        self.peaks.cgroup = _fuller(self.peaks.cgroup, *groups)

    def _read_shm(self) -> None:
        space = os.statvfs("/dev/shm")
        total = space.f_blocks * space.f_frsize
        used = total - space.f_bfree * space.f_frsize
        self.peaks.shm = _fuller(self.peaks.shm, Use(used, total))
