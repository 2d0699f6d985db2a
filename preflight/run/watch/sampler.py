"""What the job uses, about once a second."""

import contextlib
import os
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from preflight.facts.host import Cgroups
from preflight.probes.host import cgroups, counters, host_memory
from preflight.run.watch.family import Family

FIRST, INTERVAL = 0.2, 1.0  # seconds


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
    return max((use for use in uses if use and use.total), key=lambda use: use.used / use.total, default=None)


def oom_kills(groups: Cgroups) -> int | None:
    """Of our own cgroup, in version 2 or 1, or else of the machine."""
    files = [folder / name for folder in groups.memory for name in ("memory.events", "memory.oom_control")]
    return next(
        (found["oom_kill"] for file in (*files, Path("/proc/vmstat")) if "oom_kill" in (found := counters(file))), None
    )


class Sampler:
    """Make it before the job starts. It reads in a thread of its own, since /proc can block on a sick process."""

    def __init__(self) -> None:
        self.peaks = Peaks()
        self._groups = cgroups()
        self._earlier_kills = oom_kills(self._groups)
        self._stop = threading.Event()

    def start(self, family: Family) -> None:
        self._family = family
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """After one last sample."""
        self._stop.set()
        self._thread.join(2 * INTERVAL)

    def _run(self) -> None:
        pause, last = FIRST, False
        while not last:
            last, pause = self._stop.wait(pause), INTERVAL
            for read in (self._read_job, self._read_kills, self._read_memory, self._read_shm):
                with contextlib.suppress(Exception):
                    read()

    def _read_job(self) -> None:
        self._family.look()
        self.peaks.job = max(self.peaks.job, self._family.memory())

    def _read_kills(self) -> None:
        if self._earlier_kills is not None and (now := oom_kills(self._groups)) is not None:
            if now - self._earlier_kills > (self.peaks.oom_kills or 0):
                self.peaks.last_kill = time.monotonic()
            self.peaks.oom_kills = now - self._earlier_kills

    def _read_memory(self) -> None:
        memory, peaks = host_memory(self._groups), self.peaks
        peaks.machine = _fuller(peaks.machine, Use(memory.total - memory.available, memory.total))
        peaks.cgroup = _fuller(
            peaks.cgroup, *(Use(each.used, each.limit) for each in memory.limits if each.limit < memory.total)
        )

    def _read_shm(self) -> None:
        shm = os.statvfs("/dev/shm")
        self.peaks.shm = _fuller(
            self.peaks.shm, Use((shm.f_blocks - shm.f_bfree) * shm.f_frsize, shm.f_blocks * shm.f_frsize)
        )
