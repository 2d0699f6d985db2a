"""Carries the job's output to where it would have gone, and shows it to a listener on the way."""

import contextlib
import errno
import fcntl
import os
import select
import subprocess
import termios
import threading
from collections.abc import Callable

from preflight.core.text import KiB
from preflight.run.watch.signals import PASSED_ON

STDOUT = 1
STDERR = 2
LAST_OUTPUT = 128 * KiB  # twice what a pipe holds: what follows is from a process that outlived the job
SMALLEST_READ = 4 * KiB  # what a read counts for, so that a survivor's trickle does not hold us for long
QUIET = 0.05  # seconds
# It outlasts a scheduler's signal to every process. `cat` exits with 1 on a full disk; the rest is then discarded.
STANDBY = 'trap "" XFSZ "$@"; read _ <&2; exec 2>/dev/null; cat; [ $? = 1 ] && exec cat >/dev/null'


class Relay:
    """One destination. The job writes to `inlet`, which is a terminal if the destination is one."""

    def __init__(self, target: int, listen: Callable[[bytes], None]) -> None:
        self._target = target
        self._listen = listen
        self._terminal = os.isatty(target)
        if self._terminal:
            self._outlet, self.inlet = os.openpty()
            modes = termios.tcgetattr(target)
            modes[1] &= ~termios.OPOST  # the real terminal will do that
            termios.tcsetattr(self.inlet, termios.TCSANOW, modes)
            self.resize()
        else:
            self._outlet, self.inlet = os.pipe()
        self.mid_line = False
        self.lost = 0  # bytes that the destination refused
        self.loss_reason = ""
        self._stopping, self._stop = os.pipe()
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._standby = self._start_standby()
        self._thread.start()

    def resize(self) -> None:
        if self._terminal:
            with contextlib.suppress(OSError):
                window = fcntl.ioctl(self._target, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(self._outlet, termios.TIOCSWINSZ, window)

    def finish(self) -> None:
        """Carry what the job has written. If something still holds the inlet, the standby goes on from here."""
        os.close(self._stop)
        self._thread.join()

    def _start_standby(self) -> "subprocess.Popen[bytes]":
        """Start a `cat` that takes over when we end, even by SIGKILL, so that no writer gets a broken pipe."""
        lifeline, _held_until_exit = os.pipe()
        try:
            return subprocess.Popen(
                ["/bin/sh", "-c", STANDBY, "sh", *map(str, PASSED_ON)],
                stdin=self._outlet,
                stdout=self._target,
                stderr=lifeline,
                env={"PATH": os.defpath},
                start_new_session=True,
            )
        finally:
            os.close(lifeline)

    def _carry(self) -> None:
        left = LAST_OUTPUT
        while left > 0:
            ready, _, _ = select.select([self._outlet, self._stopping], [], [])
            stopping = self._stopping in ready
            if stopping and self._is_quiet():
                return
            data = self._read()
            if not data or not self._write(data):
                self._standby.kill()
                self._standby.wait()
                os.close(self._outlet)  # if the reader has gone, the job now learns of it as it would have
                return
            self.mid_line = not data.endswith(b"\n")
            self._listen(data)
            if stopping:
                left -= max(len(data), SMALLEST_READ)

    def _is_quiet(self) -> bool:
        ready, _, _ = select.select([self._outlet], [], [], QUIET)
        return not ready

    def _read(self) -> bytes:
        try:
            return os.read(self._outlet, 64 * KiB)
        except OSError:  # how a terminal tells of its end
            return b""

    def _write(self, data: bytes) -> bool:
        """Write to the destination. Returns False if nobody will read any more."""
        while data:
            try:
                written = os.write(self._target, data)
                data = data[written:]
            except BlockingIOError:
                select.select([], [self._target], [])
            except OSError as error:
                hung_up = self._terminal and error.errno == errno.EIO
                if hung_up or error.errno in (errno.EPIPE, errno.ECONNRESET):
                    return False
                self.lost += len(data)  # later bytes may fit again
                self.loss_reason = error.strerror or str(error)
                break
        return True


def relays_for_output(listen: Callable[[bytes], None]) -> dict[int, Relay]:
    """Make a relay for each output descriptor. Two that lead to one place share one, which keeps their order."""
    both_are_the_callers = os.get_inheritable(STDOUT) and os.get_inheritable(STDERR)
    if not both_are_the_callers:  # one was closed, and its number is now a file of ours
        return {}
    if os.path.sameopenfile(STDOUT, STDERR):
        shared = Relay(STDERR, listen)
        return {STDOUT: shared, STDERR: shared}
    return {STDOUT: Relay(STDOUT, listen), STDERR: Relay(STDERR, listen)}
