"""Does the checking in a forked worker, so that whatever befalls it, we can still exit or launch.

A thread that waits on a hung FUSE mount can't be killed, and its process can then neither exit nor exec.
A plugin may crash the interpreter, or change its limits and signals. None of that reaches the supervisor.
"""

import contextlib
import fcntl
import marshal
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

SLACK = 3.0  # seconds beyond the engine's own deadline
_channel: int | None = None  # in the worker


class Lost(Exception):
    """The worker hung or died."""


def supervise(work: Callable[[], NoReturn], patience: float) -> tuple[Any, ...]:
    """Run `work` in the worker. Returns its last message, which is ("exit", code) unless it sent another."""
    try:
        (heard, told), (alive, lifeline) = _pipe(), _pipe()
        worker = os.fork()
    except OSError:  # at a limit of processes or files
        return ("unsupervised",)
    for descriptor in (heard, lifeline) if worker == 0 else (told, alive):
        os.close(descriptor)
    if worker == 0:
        _work(work, told, alive)
    try:
        return _listen(heard, patience)
    finally:
        os.close(heard)
        os.close(lifeline)
        _reap(worker)


def allow(seconds: float) -> None:
    """From the worker: it may take this long from now."""
    _tell("allow", seconds)


def hand_back(*message: Any) -> None:
    """From the worker: end, and leave the rest to the supervisor. Anywhere else, this does nothing."""
    if _channel is not None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        _clean_up()
        _tell(*message)
        os._exit(0)


def _pipe() -> list[int]:
    """Clear of 0, 1 and 2, which our caller may have closed."""
    ends = os.pipe()
    moved = [fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3) for end in ends]
    for end in ends:
        os.close(end)
    return moved


def _tell(*message: Any) -> None:
    if _channel is not None:
        data = marshal.dumps(message)
        with contextlib.suppress(OSError), open(_channel, "wb", closefd=False) as channel:
            channel.write(len(data).to_bytes(4, "big") + data)


def _work(work: Callable[[], NoReturn], told: int, alive: int) -> NoReturn:
    import threading

    def end_with_the_supervisor() -> None:
        os.read(alive, 1)
        _clean_up()
        os._exit(1)

    global _channel
    _channel = told
    try:
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=end_with_the_supervisor, daemon=True).start()
        work()
    except SystemExit as end:
        hand_back("exit", int(end.code or 0))
    except KeyboardInterrupt:
        hand_back("interrupted")
    finally:
        os._exit(1)


def _clean_up() -> None:
    """A worker that can't die must not keep our caller's pipes open."""
    if child := sys.modules.get("preflight.child"):
        child.end_children()
    os.closerange(0, 3)


def _listen(heard: int, patience: float) -> tuple[Any, ...]:
    waiting = select.poll()
    waiting.register(heard)
    data = b""
    while _ready(waiting, patience + SLACK):
        if not (more := os.read(heard, 2**16)):
            raise Lost("the check crashed")
        data += more
        while len(data) >= (end := 4 + int.from_bytes(data[:4], "big")):
            message: tuple[Any, ...] = marshal.loads(data[4:end])
            data = data[end:]
            if message[0] != "allow":
                return message
            patience = message[1]
    raise Lost(f"the check hung for {patience + SLACK:.0f} s, perhaps on a file system")


def _ready(waiting: "select.poll", seconds: float) -> bool:
    """In steps, so that time spent suspended by Ctrl-Z counts for little."""
    return any(waiting.poll(250) for _ in range(int(seconds * 4) + 1))


def _reap(worker: int) -> None:
    end = time.monotonic() + 0.5
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(worker, os.WNOHANG)[0] == 0:
            if time.monotonic() > end + 0.5:
                return
            if time.monotonic() > end:
                os.kill(worker, signal.SIGKILL)
            time.sleep(0.001)
