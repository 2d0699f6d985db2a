"""Ends processes, and never one that has only inherited a pid."""

import contextlib
import os
import signal
import time
from collections.abc import Sequence
from typing import Protocol, TypeVar

from preflight.system import proc

GRACE = 10.0  # seconds between SIGTERM and SIGKILL
KILL_TIME = 10.0  # giving back many GiB takes a while


class Identity(Protocol):
    @property
    def pid(self) -> int: ...
    @property
    def started(self) -> int: ...


Target = TypeVar("Target", bound=Identity)


def is_alive(process: Identity) -> bool:
    """A zombie whose other threads have not ended still holds its ports and GPU memory."""
    status = proc.stat(process.pid)
    if not status or status.started != process.started:
        return False
    return status.state != "Z" or b"\nThreads:\t1\n" not in (proc.read(process.pid, "status") or b"\nThreads:\t1\n")


def send(process: Identity, number: int) -> bool:
    """Whether the signal was sent."""
    with contextlib.ExitStack() as stack, contextlib.suppress(ProcessLookupError, PermissionError):
        try:
            handle = os.pidfd_open(process.pid)  # from here on the pid names this process, or none
            stack.callback(os.close, handle)
        except (AttributeError, OSError):  # Linux before 5.3, or a Python built for it
            handle = None
        if is_alive(process):
            os.kill(process.pid, number) if handle is None else signal.pidfd_send_signal(handle, number)
            return True
    return False


def end(processes: Sequence[Target], grace: float = GRACE) -> list[Target]:
    """SIGTERM, and then SIGKILL. Returns those that are still alive."""
    asked = [process for process in processes if send(process, signal.SIGTERM)]
    for process in asked:
        send(process, signal.SIGCONT)  # a suspended process acts on no other signal until then
    _wait(asked, grace)
    _wait([process for process in asked if send(process, signal.SIGKILL)], KILL_TIME)
    return [process for process in processes if is_alive(process)]


def _wait(processes: Sequence[Identity], seconds: float) -> None:
    until = time.monotonic() + seconds
    while any(map(is_alive, processes)) and time.monotonic() < until:
        time.sleep(0.05)
