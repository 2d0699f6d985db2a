"""Catches signals on a job's behalf, and tells whether the job got them too."""

import contextlib
import os
import resource
import select
import signal
import subprocess
from collections.abc import Sequence

from preflight.system import lifeline, proc
from preflight.system.inheritance import IGNORED_BY_PYTHON, callers_dispositions

UNCATCHABLE = {signal.SIGKILL, signal.SIGSTOP}
FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP, signal.SIGSYS}
OUR_OWN = {*FAULTS, *IGNORED_BY_PYTHON, signal.SIGCHLD}  # the kernel sends these for what this process did
PASSED_ON = sorted(map(int, signal.valid_signals() - UNCATCHABLE - OUR_OWN))
CAUGHT = (*PASSED_ON, signal.SIGCHLD)


class SignalQueue:
    """Catches signals from before the job starts, so that none is lost."""

    def __init__(self) -> None:
        self._received, sender = lifeline.pipe()
        os.set_blocking(sender, False)
        signal.set_wakeup_fd(sender, warn_on_full_buffer=False)
        self._dispositions = callers_dispositions()
        for number in CAUGHT:
            was_ignored = signal.signal(number, lambda *_: None) is signal.SIG_IGN
            self._dispositions[number] = signal.SIG_IGN if was_ignored else signal.SIG_DFL
        self._mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, CAUGHT)

    def restore_for_job(self) -> None:
        """Put back the mask and dispositions that our caller gave us. Call it between fork and exec."""
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        for number, disposition in self._dispositions.items():
            signal.signal(number, disposition)

    def close(self) -> None:
        """Let signals act on this process again."""
        for number in CAUGHT:
            signal.signal(number, self._dispositions[number])

    def fileno(self) -> int:
        return self._received

    def read(self) -> list[int]:
        """Take the signals that have come since the last call."""
        if not select.select([self], [], [], 0)[0]:
            return []
        return list(os.read(self._received, 4096))


class GroupSignalDetector:
    """An idle shell in our process group, which reports each signal that it gets.

    Ctrl-C, `timeout` and schedulers signal a whole group or job, and a second signal would cut a save short. Nothing
    in a signal says whom else it was sent to, but one that reached this shell has reached the job. The shell carries
    the job's command line, so that the same holds for `pkill -f`.
    """

    def __init__(self, argv: Sequence[str]) -> None:
        traps = 'for n in $N; do trap "echo $n; again=1" $n; done; '
        script = traps + 'echo; again=1; while [ "$again" ]; do again=; read _; done'
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", script, *argv],
            env={"N": " ".join(map(str, PASSED_ON))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            preexec_fn=_hear_every_signal,
        )
        self.alive = True
        if select.select([self], [], [], 5)[0]:
            os.read(self.fileno(), 1)  # the traps are set

    def fileno(self) -> int:
        assert self._shell.stdout
        return self._shell.stdout.fileno()

    def is_busy(self) -> bool:
        """Whether it may have a signal yet to report, as when it waits for a core."""
        status = proc.stat(self._shell.pid)
        return self.alive and status is not None and status.state in "RD"

    def read(self) -> list[int]:
        """Take the signals that it has reported since the last call."""
        if not select.select([self], [], [], 0)[0]:
            return []
        lines = os.read(self.fileno(), 65536)
        self.alive = bool(lines)
        return [int(line) for line in lines.split()]

    def close(self) -> None:
        self._shell.kill()
        self._shell.__exit__(None, None, None)


def _hear_every_signal() -> None:
    """Undo what our caller ignores or blocks. A shell can't trap a signal that it inherits as ignored."""
    for number in PASSED_ON:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)


def end_as(code: int) -> int:
    """End as the job did: by its signal if `code` is negative, with no core file of our own.

    Otherwise, or if the signal does not end this process, returns the status to exit with.
    """
    if code >= 0:
        return code
    number = -code
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    return 128 + number
