"""The keeper and its init."""

import contextlib
import os
import select
import signal
import sys
import time

from . import linux, processes
from .folders import remove_run_folder, size_of
from .messages import SandboxPlan, StartOrder, report
from .way import TICK, Way

STOP = signal.SIGPWR  # for the init. Not SIGTERM, which a script's `pkill python` would send it


def main() -> None:
    lifeline, lock = int(sys.argv[2]), int(sys.argv[3])
    caller = os.getppid()
    for number in (signal.SIGINT, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    plan = SandboxPlan()
    try:
        way = _load_way(plan)
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
        results, write_result = os.pipe()
        init = os.fork()
    except OSError as error:
        report("failed", _why_not(plan, error))
        return
    if not init:
        try:
            for descriptor in (lifeline, lock, results):
                os.close(descriptor)
            os.write(write_result, str(_run_init(way)).encode())
        finally:
            os._exit(0)
    os.close(write_result)

    _watch(plan, lifeline, results, caller)
    os.kill(init, STOP)
    code = -signal.SIGKILL.value
    if _can_read(results, 1.0):
        code = int(os.read(results, 100) or code)
    os.kill(init, signal.SIGKILL)
    os.waitpid(init, 0)
    processes.end_descendants()
    report("ended", code)
    if not _caller_says_goodbye(lifeline, caller):
        remove_run_folder(plan.folder)
    os._exit(0)


def _load_way(plan: SandboxPlan) -> Way:
    if plan.way == "landlock":
        from .landlock import Landlock

        return Landlock(plan)
    from .namespaces import Namespaces

    return Namespaces(plan)


def _why_not(plan: SandboxPlan, error: Exception) -> str:
    return f"{plan.way} can't be used ({getattr(error, 'strerror', None) or error})"


def _can_read(descriptor: int, timeout: float) -> bool:
    waiting = select.poll()
    waiting.register(descriptor, select.POLLIN)
    return bool(waiting.poll(1000 * timeout))


def _watch(plan: SandboxPlan, lifeline: int, results: int, caller: int) -> None:
    """Return when the init is done, preflight wants an end or is gone, or the scratch folder holds too much."""
    waiting = select.poll()
    waiting.register(lifeline, select.POLLIN)
    waiting.register(results, select.POLLIN)
    pause = TICK
    while True:
        is_over = bool(waiting.poll(1000 * pause)) or os.getppid() != caller
        started = time.monotonic()
        if size_of(plan.scratch) >= plan.disk_limit:
            report("overflowed", True)
            return
        if is_over:
            return
        pause = max(TICK, 5 * (time.monotonic() - started))


def _caller_says_goodbye(lifeline: int, caller: int) -> bool:
    """Wait until preflight has done with the scratch folder. Return False if it died first."""
    while True:
        if _can_read(lifeline, TICK):
            word = os.read(lifeline, 1)
            if word != b"k":
                return word == b"q"
        elif os.getppid() != caller:  # a fork of it may still hold the lifeline
            return False


def _run_init(way: Way) -> int:
    """Build the sandbox, run the command in it, and return its exit code. STOP cuts that short."""
    wakeup, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        protection = way.build()
    except Exception as error:
        report("failed", _why_not(way.plan, error))
        return 1
    signal.signal(STOP, lambda *_: sys.exit())
    linux.prctl(linux.PR_SET_PDEATHSIG, STOP)
    report("ready", protection)
    try:
        command = way.spawn(StartOrder())
        while True:
            way.serve(wakeup)
            with contextlib.suppress(BlockingIOError):
                os.read(wakeup, 4096)
            code = processes.reap(command)
            if way.is_full():
                report("overflowed", True)
                return -signal.SIGKILL.value
            if code is not None:
                return code
    finally:
        signal.signal(STOP, signal.SIG_IGN)
        way.clean_up()
