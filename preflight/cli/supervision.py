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
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from preflight.system import lifeline

SLACK = 3.0  # seconds beyond the engine's own deadline
LINGER = 1.5  # seconds that we wait for a worker to be gone
TERMINALS = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]
noted: dict[str, Any] = {}  # what must outlive the worker; see `note`
_channel: int | None = None  # in the worker
_prints: int  # in the worker: what goes in here is passed on to standard error


class Lost(Exception):
    """The worker hung or died."""


def supervise(work: Callable[[], NoReturn], patience: float) -> tuple[Any, ...]:
    """Run `work` in the worker. Returns its last message, which is ("exit", code) unless it sent another."""
    global _channel, _prints
    ends: list[int] = []
    try:
        for _ in range(3):
            ends += lifeline.pipe()
        worker = os.fork()
    except OSError:  # at a limit of processes or files
        _close(*ends)
        return ("unsupervised",)
    heard, told, printed, prints, alive, holding = ends
    if worker == 0:
        _channel, _prints = told, prints
        _work(work, alive, others=(heard, printed, holding))
    try:
        _close(told, prints, alive)
        return _listen(heard, printed, patience)
    finally:
        _close(heard, printed, holding)
        _reap(worker)


def seclude() -> None:
    """From the worker: let go of our caller's descriptors, so that a worker that can't die holds no pipe or lock.

    Each stays a name for its file, since a config may be /dev/fd/63. What a plugin prints goes to standard error.
    """
    if _channel is None:
        return
    for descriptor in map(int, os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ()):
        with contextlib.suppress(OSError):
            if descriptor not in (1, 2) and os.get_inheritable(descriptor):
                name = os.open(f"/proc/self/fd/{descriptor}", os.O_PATH)
                os.dup2(name, descriptor)
                os.close(name)
    for descriptor in (1, 2):
        os.dup2(2 if 2 in TERMINALS else _prints, descriptor)


def write(descriptor: int, data: bytes) -> None:
    """To our caller's standard output or error. A closed or full stream never stops a launch."""
    if _channel is not None:
        return _tell("write", descriptor, data)
    with contextlib.suppress(OSError):
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:  # some callers leave their end non-blocking
                select.select([], [descriptor], [])
    return None


def allow(seconds: float) -> None:
    """From the worker: it may take this long from now."""
    _tell("allow", seconds)


def note(**values: Any) -> None:
    """Keep these in `noted`, in the supervisor too."""
    noted.update(values)
    _tell("note", values)


def hand_back(*message: Any) -> None:
    """From the worker: end, and leave the rest to the supervisor. Anywhere else, this does nothing."""
    if _channel is not None:
        flush()
        if child := sys.modules.get("preflight.system.child"):
            child.end_children()
        _tell(*message)
        os._exit(0)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _close(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _tell(*message: Any) -> None:
    if _channel is not None:
        data = marshal.dumps(message)
        with contextlib.suppress(OSError), open(_channel, "wb", closefd=False) as channel:
            channel.write(len(data).to_bytes(4, "big") + data)


def _work(work: Callable[[], NoReturn], alive: int, others: tuple[int, ...]) -> NoReturn:
    """In a process group of its own, which goes with the supervisor, and takes a plugin's children along."""
    try:
        os.setpgid(0, 0)
        lifeline.tie(alive, os.getpid(), signal.SIGKILL)
        _close(*others)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it shows progress, though not in the foreground
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignored, it would hide how a child ended
        work()
    except SystemExit as end:
        hand_back("exit", int(end.code or 0))
    finally:
        os._exit(1)


def _listen(heard: int, printed: int, patience: float) -> tuple[Any, ...]:
    """Time is counted in short steps, so that Ctrl-Z, or a reader who is slow, costs the worker little."""
    waiting = select.poll()
    for descriptor in (printed, heard):
        waiting.register(descriptor)
    data, waited = b"", 0.0
    while waited < patience + SLACK:
        began = time.monotonic()
        ready = dict(waiting.poll(250))
        if printed in ready:
            if text := os.read(printed, 2**16):
                write(2, text)
            else:
                waiting.unregister(printed)
        waited += min(time.monotonic() - began, 0.5)
        if heard not in ready:
            continue
        if not (more := os.read(heard, 2**16)):
            raise Lost("the check crashed")
        data += more
        while len(data) >= (end := 4 + int.from_bytes(data[:4], "big")):
            (kind, *details), data = marshal.loads(data[4:end]), data[end:]
            if kind == "allow":
                patience, waited = details[0], 0.0
            elif kind == "note":
                noted.update(details[0])
            elif kind == "write":
                write(*details)
            else:
                return (kind, *details)
    raise Lost(f"the check hung for {patience + SLACK:.0f} s, perhaps on a file system")


def _reap(worker: int) -> None:
    for kill in (os.killpg, os.kill):  # it may not have its group yet
        with contextlib.suppress(OSError):
            kill(worker, signal.SIGKILL)
            break
    began = time.monotonic()
    with contextlib.suppress(OSError):
        while os.waitpid(worker, os.WNOHANG)[0] == 0 and (waited := time.monotonic() - began) < LINGER:
            if waited > LINGER / 5 and not _is_running(worker):  # it is stuck, not slow
                return
            time.sleep(0.001)


def _is_running(pid: int) -> bool:
    return any(b") R " in path.read_bytes() for path in Path(f"/proc/{pid}/task").glob("*/stat"))
