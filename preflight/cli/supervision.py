"""Does the checking in a forked worker, so that whatever befalls it, we can still exit or launch.

A thread that waits on a hung FUSE mount can't be killed, and its process can then neither exit nor exec.
A plugin may crash the interpreter, or change its limits and signals. None of that reaches the supervisor.
"""

import contextlib
import marshal
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from preflight.system import lifeline

SLACK = 3.0  # seconds beyond the engine's own deadline
LINGER = 1.5  # seconds that we wait for a worker to be gone
LENGTH_BYTES = 4  # each message begins with its length
CHUNK = 2**16
TERMINALS = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]

Message = tuple[Any, ...]  # its kind, then its details

noted: dict[str, Any] = {}  # what must outlive the worker; see `note`
_messages: int | None = None  # in the worker: the pipe to the supervisor
_prints: int  # in the worker: what goes in here is passed on to standard error


class WorkerLost(Exception):
    """The worker hung or died."""

    def __init__(self, event: str, guess: str = "") -> None:
        super().__init__(f"{event}, {guess}" if guess else event)
        self.event = event


def supervise(work: Callable[[], NoReturn], timeout: float) -> Message | None:
    """Run `work` in a worker, and return its last message; None where no worker can be had.

    That message is ("exit", code), unless the worker gave another to `hand_back`.
    """
    global _messages, _prints
    ends: list[int] = []
    try:
        for _ in range(3):
            ends += lifeline.pipe()
        worker = os.fork()
    except OSError:  # at a limit of processes or files
        _close(*ends)
        return None
    read_messages, write_messages, read_prints, write_prints, read_lifeline, write_lifeline = ends
    supervisors_ends = (read_messages, read_prints, write_lifeline)
    if worker == 0:
        _messages, _prints = write_messages, write_prints
        _be_worker(work, read_lifeline, supervisors_ends)
    try:
        _close(write_messages, write_prints, read_lifeline)
        return _listen(read_messages, read_prints, timeout)
    finally:
        _close(*supervisors_ends)
        _reap(worker)


def detach_stdio() -> None:
    """From the worker: let go of our caller's descriptors, so that a worker that can't die holds no pipe or lock.

    Each stays a name for its file, since a config may be /dev/fd/63. What a plugin prints goes to standard error.
    """
    if _messages is None:
        return
    for descriptor in _open_descriptors():
        with contextlib.suppress(OSError):
            if descriptor not in (1, 2) and os.get_inheritable(descriptor):
                name = os.open(f"/proc/self/fd/{descriptor}", os.O_PATH)
                os.dup2(name, descriptor)
                os.close(name)
    target = 2 if 2 in TERMINALS else _prints
    os.dup2(target, 1)
    os.dup2(target, 2)


def write(descriptor: int, data: bytes) -> None:
    """Write to our caller's standard output or error. A closed or full stream never stops a launch."""
    if _messages is not None:
        _tell("write", descriptor, data)
        return
    with contextlib.suppress(OSError):
        while data:
            try:
                written = os.write(descriptor, data)
                data = data[written:]
            except BlockingIOError:  # some callers leave their end non-blocking
                select.select([], [descriptor], [])


def allow(seconds: float) -> None:
    """From the worker: ask for this much time from now."""
    _tell("allow", seconds)


def note(**values: Any) -> None:
    """Keep these in `noted`, in the supervisor too."""
    noted.update(values)
    _tell("note", values)


def hand_back(*message: Any) -> None:
    """From the worker: end, and leave the rest to the supervisor. Anywhere else, this does nothing."""
    if _messages is None:
        return
    flush()
    if child := sys.modules.get("preflight.system.child"):
        child.end_children()
    _tell(*message)
    os._exit(0)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _open_descriptors() -> list[int]:
    if not os.path.isdir("/proc/self/fd"):
        return []
    return [int(name) for name in os.listdir("/proc/self/fd")]


def _close(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _tell(*message: Any) -> None:
    if _messages is None:
        return
    data = marshal.dumps(message)
    with contextlib.suppress(OSError), open(_messages, "wb", closefd=False) as pipe:
        pipe.write(len(data).to_bytes(LENGTH_BYTES, "big") + data)


def _be_worker(work: Callable[[], NoReturn], read_lifeline: int, supervisors_ends: tuple[int, ...]) -> NoReturn:
    """Work in a process group of our own, which goes with the supervisor, and takes a plugin's children along."""
    try:
        os.setpgid(0, 0)
        lifeline.tie(read_lifeline, os.getpid(), signal.SIGKILL)
        _close(*supervisors_ends)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it shows progress, though not in the foreground
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignored, it would hide how a child ended
        work()
    except SystemExit as end:
        hand_back("exit", int(end.code or 0))
    finally:
        os._exit(1)


def _listen(messages: int, prints: int, timeout: float) -> Message:
    """Serve the worker until its last message.

    Time is counted in short steps, so that Ctrl-Z, or a reader who is slow, costs the worker little.
    """
    poller = select.poll()
    poller.register(prints)
    poller.register(messages)
    received = bytearray()
    waited = 0.0
    while waited < timeout + SLACK:
        began = time.monotonic()
        ready = dict(poller.poll(250))
        if prints in ready:
            if text := os.read(prints, CHUNK):
                write(2, text)
            else:
                poller.unregister(prints)
        waited += min(time.monotonic() - began, 0.5)
        if messages not in ready:
            continue

        data = os.read(messages, CHUNK)
        if not data:
            raise WorkerLost("the check crashed")
        received += data
        for kind, *details in _take_whole_messages(received):
            if kind == "allow":
                timeout = details[0]
                waited = 0.0
            elif kind == "note":
                noted.update(details[0])
            elif kind == "write":
                write(*details)
            else:
                return (kind, *details)
    raise WorkerLost(f"the check hung for {timeout + SLACK:.0f} s", "perhaps on a file system")


def _take_whole_messages(received: bytearray) -> Iterator[Message]:
    while True:
        end = LENGTH_BYTES + int.from_bytes(received[:LENGTH_BYTES], "big")
        if len(received) < end:
            return
        yield marshal.loads(received[LENGTH_BYTES:end])
        del received[:end]


def _reap(worker: int) -> None:
    """Kill the worker and wait for it, but not for one that can't die."""
    for kill in (os.killpg, os.kill):  # it may not have its group yet
        with contextlib.suppress(OSError):
            kill(worker, signal.SIGKILL)
            break
    began = time.monotonic()
    with contextlib.suppress(OSError):
        while os.waitpid(worker, os.WNOHANG)[0] == 0:
            waited = time.monotonic() - began
            is_stuck = waited > LINGER / 5 and not _is_running(worker)
            if is_stuck or waited >= LINGER:
                return
            time.sleep(0.0002)


def _is_running(pid: int) -> bool:
    return any(b") R " in path.read_bytes() for path in Path(f"/proc/{pid}/task").glob("*/stat"))
