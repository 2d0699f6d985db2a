"""Waits for a job as its parent, and gives it the signals that it would have got in our place."""

import contextlib
import os
import select
import shutil
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from preflight.run.watch.signals import PASSED_ON, GroupSignalDetector, SignalQueue

WINDOW = 0.25  # seconds within which one sender reaches all the processes that it means to
POLL = 0.02  # seconds
LONGEST_FIRST_LINE = 256  # bytes of a script that the kernel reads
SUSPENDING = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)


class ReceivedSignal(NamedTuple):
    number: int
    time: float


def detector_for(argv: Sequence[str], env: Mapping[str, str]) -> GroupSignalDetector | None:
    """Start a detector that looks like this job. Call it before the job starts, so that it misses no signal.

    Without one, every signal counts as sent to us alone.
    """
    program = shutil.which(argv[0], path=env.get("PATH")) or argv[0]
    try:
        with open(program, "rb") as file:
            first_line = os.fsdecode(file.readline(LONGEST_FIRST_LINE))
    except OSError:
        first_line = ""
    if first_line.startswith("#!") and "\0" not in first_line:  # the kernel puts the interpreter first
        argv = [*first_line[2:].split(), program, *argv[1:]]
    try:
        return GroupSignalDetector(argv)
    except OSError:
        return None


class SignalForwarder:
    """Passes our signals on to a job. Make it as soon as the job has started.

    `notify` hears of each signal that we get, before the job does.
    """

    def __init__(
        self,
        pid: int,
        queue: SignalQueue,
        detector: GroupSignalDetector | None,
        notify: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._pid = pid
        self._queue = queue
        self._notify = notify
        self._undecided: list[ReceivedSignal] = []
        self._reached_group: dict[int, float] = {}  # when each signal last did
        self._suspending: int | None = None  # the signal that asked us to stop, until SIGCONT
        self._detector = detector

    def wait(self) -> int:
        """Wait for the job's end. Returns its exit code, negative for a signal."""
        while (code := self._reap()) is None:
            sources: list[SignalQueue | GroupSignalDetector] = [self._queue]
            if self._detector and self._detector.alive:
                sources.append(self._detector)
            select.select(sources, [], [], POLL if self._undecided else 1.0)
            self._receive()
            self._decide()
            self._follow_suspension()
        if self._detector:
            self._detector.close()
        return code

    def _reap(self) -> int | None:
        """Collect the children that have ended, adopted ones too. Returns the job's code once it is among them."""
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == self._pid:
                return os.waitstatus_to_exitcode(status)
            if pid == 0:
                return None

    def _receive(self) -> None:
        for number in self._queue.read():
            self._notify(number)
            if number in SUSPENDING:  # a stop and SIGCONT each cancel the other on its way, as in the kernel
                self._suspending = number
                self._undecided = [each for each in self._undecided if each.number != signal.SIGCONT]
            if number == signal.SIGCONT:
                self._suspending = None
                self._undecided = [each for each in self._undecided if each.number not in SUSPENDING]
            if number in PASSED_ON:
                self._undecided.append(ReceivedSignal(number, time.monotonic()))

    def _decide(self) -> None:
        """Pass on each signal that turns out to have come to us alone."""
        now = time.monotonic()
        may_report_more = False
        if self._detector:
            may_report_more = self._detector.is_busy()
            for number in self._detector.read():
                self._reached_group[number] = time.monotonic()
                self._send_to_own_group(number)
        undecided = []
        for each in self._undecided:
            job_got_it_too = self._reached_group.get(each.number, -WINDOW) > each.time - WINDOW
            if job_got_it_too:
                if each.number == signal.SIGWINCH:  # the job's came before its terminal had the new size
                    self._send(each.number)
            elif may_report_more or now < each.time + WINDOW:
                undecided.append(each)
            else:
                self._send(each.number)
        self._undecided = undecided

    def _send(self, number: int) -> None:
        with contextlib.suppress(PermissionError):
            os.kill(self._pid, number)

    def _send_to_own_group(self, number: int) -> None:
        """Pass a signal for our group to a job that made its own, as `timeout` does. Alone, they would be one group."""
        with contextlib.suppress(OSError):
            if os.getpgrp() == os.getpid() and os.getpgid(self._pid) == self._pid:
                os.killpg(self._pid, number)

    def _follow_suspension(self) -> None:
        """Stop once the job has, as after Ctrl-Z, so that the shell sees it. A job that carries on keeps us going."""
        number = self._suspending
        if number is None or not self._job_is_stopped():
            return
        self._receive()
        if self._suspending is None:
            return
        self._suspending = None
        handler = signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        signal.signal(number, handler)

    def _job_is_stopped(self) -> bool:
        state = os.waitid(os.P_PID, self._pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return state is not None and state.si_code == os.CLD_STOPPED
