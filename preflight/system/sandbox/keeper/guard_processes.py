"""Answers for the calls that signal or steer a process, which Landlock doesn't see before Linux 6.12, if at all."""

import errno
import fcntl
import os
import signal

from . import processes
from .seccomp import ASK, IF_ABOVE, Rule, SystemCall
from .way import WayRefused

SIGNALLING = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo", "pidfd_send_signal")
STEERING = ("prlimit64", "sched_setaffinity", "sched_setparam", "sched_setscheduler", "sched_setattr")  # 0 is itself
PRIORITIES = {"setpriority": 0, "ioprio_set": 1}  # the first argument that means one process, named by the second
GROUPING = ("setsid", "setpgid")
MANY_GROUPS = 50


class ProcessGuard:
    def __init__(self) -> None:
        self.pipes: dict[int, tuple[int, int]] = {}  # by process group

    def rules(self) -> list[Rule]:
        rules = [Rule(name, ASK) for name in (*SIGNALLING, *PRIORITIES, *GROUPING)]
        return rules + [Rule(name, ASK, (0, IF_ABOVE, 0)) for name in STEERING]

    def judge(self, call: SystemCall) -> None:
        """Raise OSError unless the call may go ahead."""
        if call.name == "setsid":
            self._tie(call.pid)
        elif call.name == "setpgid":
            self._tie(call.integer(1) or call.integer(0) or call.pid)
        else:
            for pid in _targets(call):
                if processes.is_stranger(pid):
                    raise WayRefused(errno.EPERM, f"a signal or a change to process {pid}")

    def _tie(self, group: int) -> None:
        """Have the kernel kill a group when we go, should we and the keeper both be killed at once.

        We hold both ends of a pipe. Whichever closes first, the other's owner gets the signal.
        """
        if len(self.pipes) > MANY_GROUPS:
            self._untie_empty_groups()
        if group in self.pipes or not processes.is_descendant(group):
            return
        self.pipes[group] = os.pipe()
        for end in self.pipes[group]:
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def _untie_empty_groups(self) -> None:
        in_use = {id for pid in processes.all_pids() for id in (pid, processes.parent_and_group(pid)[1])}
        for group in self.pipes.keys() - in_use:
            for end in self.pipes.pop(group):
                os.close(end)


def _targets(call: SystemCall) -> list[int]:
    """The processes that a call would affect, beside its caller's own group."""
    first, second = call.integer(0), call.integer(1)
    if call.name in PRIORITIES:
        if first == PRIORITIES[call.name]:
            return [second]
        return processes.all_pids()
    if call.name == "pidfd_send_signal":
        with open(f"/proc/{call.pid}/fdinfo/{first}") as file:
            named = [int(line.split()[1]) for line in file if line.startswith("Pid:")]
        return named or processes.all_pids()
    only_asks = (call.name == "kill" and second == 0) or (call.name == "prlimit64" and not call.arguments[2])
    if only_asks:
        return []
    if first == -1:
        return processes.all_pids()
    if first < 0:
        return [pid for pid in processes.all_pids() if processes.parent_and_group(pid)[1] == -first]
    return [first]
