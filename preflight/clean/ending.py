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


class ProcessIdentity(Protocol):
    """A pid with its start time, which together name one process for good."""

    @property
    def pid(self) -> int: ...
    @property
    def started(self) -> int: ...


Target = TypeVar("Target", bound=ProcessIdentity)


def is_alive(process: ProcessIdentity) -> bool:
    """Whether it is still there. A zombie whose other threads have not ended holds its ports and GPU memory."""
    status = proc.stat(process.pid)
    if not status or status.started != process.started:
        return False
    if status.state != "Z":
        return True
    details = proc.read(process.pid, "status")
    if not details:
        return False
    return b"\nThreads:\t1\n" not in details


def send(process: ProcessIdentity, number: int) -> bool:
    """Send a signal, if the pid is still this process's. Returns whether it was sent."""
    with contextlib.ExitStack() as stack, contextlib.suppress(ProcessLookupError, PermissionError):
        try:
            handle = os.pidfd_open(process.pid)  # from here on the pid names this process, or none
            stack.callback(os.close, handle)
        except (AttributeError, OSError):  # Linux before 5.3, or a Python built for it
            handle = None
        if not is_alive(process):
            return False
        if handle is None:
            os.kill(process.pid, number)
        else:
            signal.pidfd_send_signal(handle, number)
        return True
    return False


def end(processes: Sequence[Target], grace: float = GRACE) -> list[Target]:
    """Send SIGTERM, and then SIGKILL. Returns those that are still alive."""
    asked = [process for process in processes if send(process, signal.SIGTERM)]
    for process in asked:
        send(process, signal.SIGCONT)  # a suspended process acts on no other signal until then
    _wait(asked, grace)
    killed = [process for process in asked if send(process, signal.SIGKILL)]
    _wait(killed, KILL_TIME)
    return [process for process in processes if is_alive(process)]


def _wait(processes: Sequence[ProcessIdentity], seconds: float) -> None:
    until = time.monotonic() + seconds
    while any(map(is_alive, processes)) and time.monotonic() < until:
        time.sleep(0.05)
