"""Confines the command where namespaces are refused, as in Docker. Writes outside the scratch folder fail.

Landlock denies the writes. For what it doesn't see, seccomp holds the call until one of the guards has judged it.
Both apply to one thread of the init, which starts the command, while the main thread stays free to answer.
"""

import contextlib
import errno
import os
import queue
import select
import struct
import threading
import time

from . import linux, processes, seccomp
from .guard_files import SHM, FileGuard
from .guard_network import NetworkGuard
from .guard_processes import ProcessGuard
from .messages import SandboxPlan, StartOrder, report
from .way import TICK, Way, WayRefused, device_paths

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
ASK_VERSION, PATH_BENEATH = 1, 1
WRITE_FILE, REMOVE_FILE, MAKE_REGULAR, TRUNCATE, DEVICE_IOCTL = 1 << 1, 1 << 5, 1 << 8, 1 << 14, 1 << 15
# The rights to change something, by the version of Landlock that brought them.
RIGHTS = {1: WRITE_FILE | 0x1FF0, 2: 1 << 13, 3: TRUNCATE, 5: DEVICE_IOCTL}
SCOPES_VERSION, ALL_SCOPES = 6, 0b11  # abstract sockets and signals

# These would get past the guards, or reach what other processes share. Their callers have other ways.
ABSENT_CALLS = (
    *("openat2", "io_uring_setup", "mq_open", "mq_unlink", "shmget", "shmat", "shmctl"),
    *("semget", "semop", "semctl", "semtimedop", "msgget", "msgsnd", "msgrcv", "msgctl"),
    *seccomp.KEYRING_CALLS,
)
MOST_REPORTS = 50


class Landlock(Way):
    def __init__(self, plan: SandboxPlan) -> None:
        super().__init__(plan)
        self.version = linux.call("syscall", CREATE_RULESET, None, 0, ASK_VERSION)
        self.names = seccomp.call_names()
        self.devices = device_paths(plan.gpus)
        self.files = FileGuard(plan.scratch, self.devices)
        self.guards = (self.files, ProcessGuard(), NetworkGuard(plan.scratch, plan.loopback))
        self.judges = {rule.name: guard.judge for guard in self.guards for rule in guard.rules()}
        self.launches: queue.SimpleQueue[StartOrder] = queue.SimpleQueue()
        self.results: queue.SimpleQueue[int | OSError] = queue.SimpleQueue()
        self.reported: set[str] = set()

    def build(self) -> dict[str, object]:
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
        _require_sight_of_children()
        threading.Thread(target=self._confine_and_spawn, daemon=True).start()
        self.listener = self._result()
        left_open = []
        if self.plan.loopback:
            left_open.append("the ports that it listens on are this machine's own")
        return {"writes_vanish": False, "read_only": ("/",), "left_open": tuple(left_open)}

    def spawn(self, launch: StartOrder) -> int:
        self.launches.put(launch)
        return self._result()

    def serve(self, wakeup: int) -> None:
        deadline = time.monotonic() + TICK
        while time.monotonic() < deadline:
            readable, _, _ = select.select([self.listener, wakeup], [], [], TICK)
            if self.listener in readable:
                with contextlib.suppress(OSError):  # its caller was killed or interrupted
                    call = seccomp.SystemCall(self.listener, self.names)
                    call.answer(self._error_for(call))
            if wakeup in readable:
                return

    def is_full(self) -> bool:
        return self.files.shared_bytes() >= self.plan.memory_limit

    def clean_up(self) -> None:
        processes.end_descendants()
        self.files.remove_shared()

    def _result(self) -> int:
        result = self.results.get()
        if isinstance(result, OSError):
            raise result
        return result

    def _confine_and_spawn(self) -> None:
        try:
            linux.drop_privileges()
            self._restrict_writes()
            rules = [seccomp.Rule(name, seccomp.ABSENT) for name in ABSENT_CALLS]
            self.results.put(seccomp.listen(rules + [rule for guard in self.guards for rule in guard.rules()]))
            self.results.put(processes.spawn(self.launches.get(), self.plan))
        except OSError as error:
            self.results.put(error)
        threading.Event().wait()  # the listener would hang up with the last thread that it serves

    def _restrict_writes(self) -> None:
        handled = sum(rights for version, rights in RIGHTS.items() if version <= self.version)
        scopes = ALL_SCOPES if self.version >= SCOPES_VERSION else 0
        attributes = struct.pack("QQQ", handled, 0, scopes)
        ruleset = linux.call("syscall", CREATE_RULESET, attributes, len(attributes), 0)
        granted = dict.fromkeys(self.devices, WRITE_FILE | TRUNCATE | DEVICE_IOCTL)
        granted[self.plan.scratch] = handled
        granted[SHM] = WRITE_FILE | TRUNCATE | MAKE_REGULAR | REMOVE_FILE  # the guard narrows these two
        granted["/proc"] = WRITE_FILE | TRUNCATE
        for path, rights in granted.items():
            with contextlib.suppress(FileNotFoundError):
                descriptor = os.open(path, os.O_PATH)
                linux.call(
                    "syscall", ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", rights & handled, descriptor), 0
                )
                os.close(descriptor)
        linux.call("syscall", RESTRICT_SELF, ruleset, 0)

    def _error_for(self, call: seccomp.SystemCall) -> int:
        """The errno with which a call must fail, or 0. What we can't judge is refused."""
        try:
            self.judges[call.name](call)
        except WayRefused as refusal:
            what = str(refusal.strerror)[:300]
            if what not in self.reported and len(self.reported) < MOST_REPORTS:
                self.reported.add(what)
                report("refused", what)
            return refusal.errno or errno.EACCES
        except OSError as error:
            return error.errno or errno.EACCES
        except (ValueError, OverflowError, struct.error):
            return errno.EINVAL
        return 0


def _require_sight_of_children() -> None:
    """Raise OSError unless we may read a child's memory, as the guards must."""
    wait_end, hold_end = os.pipe()
    pid = os.fork()
    if not pid:
        os.close(hold_end)
        os.read(wait_end, 1)
        os._exit(0)
    try:
        if processes.parent_and_group(pid)[0] != os.getpid():
            raise OSError(errno.ESRCH, "/proc shows the processes of another namespace")
        open(f"/proc/{pid}/mem", "rb").close()
    finally:
        os.close(wait_end)
        os.close(hold_end)
        os.waitpid(pid, 0)
