"""Notices that a job has been silent and idle for minutes, and says once where its ranks stand."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

from preflight.core.text import age
from preflight.run.watch.process_tree import ProcessTree
from preflight.run.watch.stacks import describe_ranks
from preflight.system import proc

INTERVAL = 30.0  # seconds
QUIET_INTERVALS = 6  # are counted, not timed, so that a job which was stopped and resumed starts afresh
IDLE_SHARE = 0.05  # of one core: watchdogs and heartbeats use some
TICKS = os.sysconf("SC_CLK_TCK")


class Activity(NamedTuple):
    """A process's counters."""

    cpu_seconds: float
    page_faults: int
    sleeps: int  # of its main thread


def activity_of(pid: int) -> Activity | None:
    """Read the counters [proc_pid_stat(5)]. None if the process has gone."""
    fields = (proc.read(pid, "stat") or b"").rpartition(b") ")[2].split()
    if not fields:
        return None
    sleeps = re.search(rb"\nvoluntary_ctxt_switches:\s+(\d+)", proc.read(pid, "status") or b"")
    return Activity(
        cpu_seconds=(int(fields[11]) + int(fields[12])) / TICKS,
        page_faults=int(fields[7]) + int(fields[9]),
        sleeps=int(sleeps[1]) if sleeps else 0,
    )


def was_idle(before: Activity, after: Activity, seconds: float, *, has_gpu: bool) -> bool:
    """Whether a process did no work. One that waits for its GPU spins at 100%, but never sleeps or takes new memory."""
    if after.cpu_seconds - before.cpu_seconds < IDLE_SHARE * seconds:
        return True
    return has_gpu and after.sleeps == before.sleeps and after.page_faults == before.page_faults


class SilenceWatch:
    """Only reads: the job gets no signal, and is not paused."""

    def __init__(self, env: Mapping[str, str], say: Callable[[str], object], interval: float = INTERVAL) -> None:
        self._env = env
        self._say = say
        self._interval = interval
        self._heard = threading.Event()
        self._stop = threading.Event()

    def hear(self) -> None:
        self._heard.set()

    def start(self, pid: int) -> None:
        threading.Thread(target=self._run, args=[ProcessTree(pid)], daemon=True).start()

    def stop(self) -> None:
        self._stop.set()

    def _run(self, tree: ProcessTree) -> None:
        with contextlib.suppress(Exception):  # no fault of ours may reach the job's output
            if not self._wait_for_silence(tree):
                return
            silent_for = age(QUIET_INTERVALS * self._interval)
            text = describe_ranks(tree.ranks(), self._env, f"the job has been silent and idle for {silent_for}")
            if not self._stop.is_set():
                self._say(text)

    def _wait_for_silence(self, tree: ProcessTree) -> bool:
        """Return True once the job has been silent and idle for long enough, and False if it ends first."""
        quiet = 0
        before: dict[int, Activity] = {}
        while not self._stop.wait(self._interval):
            if self._heard.is_set():
                self._heard.clear()
                quiet, before = 0, {}
                continue
            tree.refresh()
            now = {pid: activity for pid in tree.pids() if (activity := activity_of(pid))}
            quiet = quiet + 1 if self._all_idle(before, now) else 0
            if quiet == QUIET_INTERVALS:
                return True
            before = now
        return False

    def _all_idle(self, before: Mapping[int, Activity], now: Mapping[int, Activity]) -> bool:
        if not now or now.keys() != before.keys():
            return False
        return all(was_idle(before[pid], now[pid], self._interval, has_gpu=bool(proc.has_gpu_open(pid))) for pid in now)
