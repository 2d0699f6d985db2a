"""Gives the job each signal that is meant for it, exactly once."""

import contextlib
import os
import resource
import select
import signal
import subprocess
from collections.abc import Iterator
from signal import Signals

PASSED_ON = (
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM,
    signal.SIGABRT, signal.SIGXCPU, signal.SIGPWR,
)  # fmt: skip
CAUGHT = (*PASSED_ON, signal.SIGWINCH, signal.SIGCHLD)
WITNESS_TIME = 0.25  # seconds


class Mailbox:
    """Catches signals from before the job starts, so that none is lost."""

    def __init__(self) -> None:
        self._received, sender = os.pipe()
        os.set_blocking(sender, False)
        signal.set_wakeup_fd(sender, warn_on_full_buffer=False)
        self._ignored = [number for number in CAUGHT if signal.signal(number, lambda *_: None) is signal.SIG_IGN]

    def restore(self) -> None:
        """Put back the dispositions that this process was started with."""
        for number in CAUGHT:
            signal.signal(number, signal.SIG_IGN if number in self._ignored else signal.SIG_DFL)

    def wait(self, seconds: float) -> Iterator[Signals]:
        if select.select([self._received], [], [], seconds)[0]:
            yield from map(Signals, os.read(self._received, 256))


class Witness:
    """An idle shell in our process group, which the job is in too.

    Ctrl-C, `timeout` and schedulers signal the whole group, and a second signal would cut the launcher's cleanup short.
    Nothing in a signal says whom else it was sent to, but the witness tells when it got one.
    """

    def __init__(self) -> None:
        traps = "".join(f"trap 'echo {number}; again=1' {number}; " for number in map(int, PASSED_ON))
        script = traps + 'echo 0; again=1; while [ "$again" ]; do again=; read _; done'
        pipe = subprocess.PIPE
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", script], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0
        )
        self._seen: list[int] = []
        self.also_got(0, seconds=5)

    def also_got(self, number: int, seconds: float = WITNESS_TIME) -> bool:
        assert self._shell.stdout
        while number not in self._seen:
            ready = select.select([self._shell.stdout], [], [], seconds)[0]
            if not ready or not (line := self._shell.stdout.readline()):
                return False
            self._seen.append(int(line))
        self._seen = [other for other in self._seen if other != number]
        return True

    def dismiss(self) -> None:
        self._shell.kill()
        self._shell.__exit__(None, None, None)


def die_of(number: int) -> None:
    """End as the job did, but leave no core file of our own."""
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
