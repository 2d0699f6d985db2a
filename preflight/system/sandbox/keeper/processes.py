"""Starts the command, and finds and ends what descends from us."""

import contextlib
import os
import resource
import signal
import time

from .messages import SandboxPlan, StartOrder


def spawn(launch: StartOrder, plan: SandboxPlan) -> int:
    """Start the command in a session of its own, and return its process id."""
    pid = os.fork()
    if pid:
        return pid
    code = 126
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        output = os.open(launch.output, os.O_WRONLY | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        _set_limits(plan)
        os.chdir(plan.cwd)
        os.execvpe(launch.argv[0], launch.argv, launch.env)
    except (OSError, ValueError) as error:
        if isinstance(error, FileNotFoundError):
            code = 127
        os.write(2, os.fsencode(f"{launch.argv[0]}: {getattr(error, 'strerror', error)}\n"))
    finally:
        os._exit(code)


def _set_limits(plan: SandboxPlan) -> None:
    largest_file = max(plan.disk_limit, plan.memory_limit)
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    if soft == resource.RLIM_INFINITY or soft > largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, hard))
    _, hard = resource.getrlimit(resource.RLIMIT_CORE)
    if hard:
        resource.setrlimit(resource.RLIMIT_CORE, (1, hard))  # at 1, not even a handler outside is given a dump


def reap(command: int) -> int | None:
    """Collect the children that have ended, and return the command's exit code if it is among them."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == command:
            return os.waitstatus_to_exitcode(status)
        if not pid:
            return None


def parent_and_group(pid: int) -> tuple[int, int]:
    """Return the ids of a process's parent and of its group, or zeros if it is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        return int(fields[1]), int(fields[2])
    except (OSError, IndexError):
        return 0, 0


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def is_descendant(pid: int) -> bool:
    while pid > 1:
        pid, _ = parent_and_group(pid)
        if pid == os.getpid():
            return True
    return False


def is_stranger(pid: int) -> bool:
    """Say whether a process exists and doesn't descend from us."""
    if pid <= 0 or is_descendant(pid) or is_descendant(pid):  # a second look, in case its parent just ended
        return False
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def end_descendants() -> None:
    """Kill our children until none is left. We must be a subreaper, so that their orphans become ours."""
    with contextlib.suppress(ChildProcessError):
        while True:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            for pid in all_pids():
                if parent_and_group(pid)[0] == os.getpid():
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.002)
