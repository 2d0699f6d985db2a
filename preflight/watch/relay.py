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

from preflight.text import KiB

LAST_WORDS = 128 * KiB  # twice what a pipe holds: what follows is from a process that outlived the job
QUIET = 0.05  # seconds


class Relay:
    """One destination. The job writes to `inlet`, which is a terminal if the destination is one."""

    def __init__(self, target: int, listen: Callable[[bytes], None]) -> None:
        self._target = target
        self._listen = listen
        self._terminal = os.isatty(target)
        self._outlet, self.inlet = os.openpty() if self._terminal else os.pipe()
        if self._terminal:
            modes = termios.tcgetattr(target)
            modes[1] &= ~termios.OPOST  # the real terminal will do that
            termios.tcsetattr(self.inlet, termios.TCSANOW, modes)
            self.resize()
        self.mid_line = False
        self._stopping, self._stop = os.pipe()
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._standby = self._start_standby()
        self._thread.start()

    def resize(self) -> None:
        if self._terminal:
            with contextlib.suppress(OSError):
                fcntl.ioctl(self._outlet, termios.TIOCSWINSZ, fcntl.ioctl(self._target, termios.TIOCGWINSZ, bytes(8)))

    def finish(self) -> None:
        """Carry what the job has written. If something still holds the inlet, the standby goes on from here."""
        os.close(self._stop)
        self._thread.join()

    def _start_standby(self) -> "subprocess.Popen[bytes]":
        """A `cat` that takes over when this process ends, even by SIGKILL, so that no writer gets a broken pipe."""
        lifeline, _held_until_exit = os.pipe()
        try:
            return subprocess.Popen(
                ["/bin/sh", "-c", "read _ <&2; exec cat 2>/dev/null"], stdin=self._outlet, stdout=self._target,
                stderr=lifeline, env={"PATH": os.defpath}, start_new_session=True,
            )  # fmt: skip
        finally:
            os.close(lifeline)

    def _carry(self) -> None:
        left = LAST_WORDS
        while left > 0:
            stopping = self._stopping in select.select([self._outlet, self._stopping], [], [])[0]
            if stopping and not select.select([self._outlet], [], [], QUIET)[0]:
                return
            if not (data := self._read()) or not self._write(data):
                self._standby.kill()
                self._standby.wait()
                os.close(self._outlet)  # if the reader has gone, the job now learns of it as it would have
                return
            self.mid_line = not data.endswith(b"\n")
            self._listen(data)
            left -= max(len(data), 4 * KiB) if stopping else 0

    def _read(self) -> bytes:
        try:
            return os.read(self._outlet, 64 * KiB)
        except OSError:  # how a terminal tells of its end
            return b""

    def _write(self, data: bytes) -> bool:
        """False if nobody will read any more."""
        while data:
            try:
                data = data[os.write(self._target, data) :]
            except BlockingIOError:
                select.select([], [self._target], [])
            except OSError as error:  # on a full disk these bytes are lost, but later ones may fit
                return error.errno not in (errno.EPIPE, errno.EIO, errno.ECONNRESET)
        return True


def relays_for_output(listen: Callable[[bytes], None]) -> dict[int, Relay]:
    """By descriptor. Two that lead to one place share a relay, which keeps their order."""
    if not (os.get_inheritable(1) and os.get_inheritable(2)):  # it was closed, and the number is now a file of ours
        return {}
    if os.path.sameopenfile(1, 2):
        return dict.fromkeys((1, 2), Relay(2, listen))
    return {1: Relay(1, listen), 2: Relay(2, listen)}
