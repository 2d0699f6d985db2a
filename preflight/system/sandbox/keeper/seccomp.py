"""Has the kernel refuse some system calls, and hold others until we have answered for them."""

import ctypes
import errno
import fcntl
import os
import struct

from . import linux

# Each machine's AUDIT_ARCH, and its column in NUMBERS.
MACHINES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
# fmt: off
NUMBERS: dict[str, tuple[int, int | None]] = {
    "open": (2, None), "creat": (85, None), "openat": (257, 56), "openat2": (437, 437), "truncate": (76, 45),
    "mkdir": (83, None), "mkdirat": (258, 34), "rmdir": (84, None), "unlink": (87, None), "unlinkat": (263, 35),
    "rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276), "link": (86, None), "linkat": (265, 37),
    "symlink": (88, None), "symlinkat": (266, 36), "mknod": (133, None), "mknodat": (259, 33),
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452),
    "chown": (92, None), "fchown": (93, 55), "lchown": (94, None), "fchownat": (260, 54),
    "utime": (132, None), "utimes": (235, None), "futimesat": (261, None), "utimensat": (280, 88),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16),
    "kill": (62, 129), "tkill": (200, 130), "tgkill": (234, 131), "pidfd_send_signal": (424, 424),
    "rt_sigqueueinfo": (129, 138), "rt_tgsigqueueinfo": (297, 240), "setsid": (112, 157), "setpgid": (109, 154),
    "prlimit64": (302, 261), "setpriority": (141, 140), "ioprio_set": (251, 30), "sched_setaffinity": (203, 122),
    "sched_setparam": (142, 118), "sched_setscheduler": (144, 119), "sched_setattr": (314, 274),
    "socket": (41, 198), "connect": (42, 203), "sendto": (44, 206), "sendmsg": (46, 211), "sendmmsg": (307, 269),
    "shmget": (29, 194), "shmat": (30, 196), "shmctl": (31, 195), "semget": (64, 190), "semop": (65, 193),
    "semctl": (66, 191), "semtimedop": (220, 192), "msgget": (68, 186), "msgsnd": (69, 189), "msgrcv": (70, 188),
    "msgctl": (71, 187), "mq_open": (240, 180), "mq_unlink": (241, 181),
    "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219),
    "ioctl": (16, 29), "io_uring_setup": (425, 425), "seccomp": (317, 277),
}
# fmt: on
LAST_KNOWN = 462  # later calls, such as setxattrat, may do what we don't watch for
KEYRING_CALLS = ("add_key", "request_key", "keyctl")  # no namespace keeps `kdestroy` from the user's tickets

ALLOW, ASK, REFUSE = 0x7FFF0000, 0x7FC00000, 0x00050000  # REFUSE takes an errno in its low bits
ABSENT = REFUSE | errno.ENOSYS
LOAD, RETURN, IF_EQUAL, IF_ABOVE, IF_ANY_BIT = 0x20, 0x06, 0x15, 0x25, 0x45
SET_MODE_FILTER = 1
NEW_LISTENER, WAIT_KILLABLE = 0x8, 0x20
RECEIVE, SEND = 0xC0502100, 0xC0182101
CONTINUE = 1


class Rule:
    """What happens to a system call: always, or only if an argument passes a test against a value."""

    def __init__(self, name: str, action: int, condition: tuple[int, int, int] | None = None) -> None:
        self.name = name
        self.action = action
        self.condition = condition  # the argument's position, IF_EQUAL or the like, and the value


class SystemCall:
    """A system call that waits for our answer."""

    def __init__(self, listener: int, names: dict[int, str]) -> None:
        data = bytearray(80)
        fcntl.ioctl(listener, RECEIVE, data)
        self._listener = listener
        self._id, self.pid, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", data)
        self.name = names[number]
        self.arguments: list[int] = arguments

    def integer(self, position: int) -> int:
        return ctypes.c_int(self.arguments[position]).value

    def read(self, address: int, length: int) -> bytes:
        """Read the caller's memory, as far as it is mapped."""
        with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), length, address)

    def answer(self, error: int) -> None:
        """Fail the call with an errno, or let it go ahead if that is 0."""
        flags = 0 if error else CONTINUE
        fcntl.ioctl(self._listener, SEND, struct.pack("QqiI", self._id, 0, -error, flags))


def call_names() -> dict[int, str]:
    """The names of this machine's system calls, by number."""
    _, column = _machine()
    return {number: name for name, numbers in NUMBERS.items() if (number := numbers[column]) is not None}


def refuse(names: tuple[str, ...]) -> None:
    """Make some system calls seem absent, to this thread and what it starts."""
    _install([Rule(name, ABSENT) for name in names], flags=0, unknown=ALLOW)


def listen(rules: list[Rule]) -> int:
    """Apply rules to this thread and what it starts, and return the descriptor on which its calls arrive."""
    try:
        return _install(rules, flags=NEW_LISTENER | WAIT_KILLABLE, unknown=ABSENT)
    except OSError:  # before Linux 5.19
        return _install(rules, flags=NEW_LISTENER, unknown=ABSENT)


def _machine() -> tuple[int, int]:
    machine = os.uname().machine
    if machine not in MACHINES:
        raise OSError(errno.ENOSYS, f"the system calls of {machine} are not known")
    return MACHINES[machine]


def _install(rules: list[Rule], flags: int, unknown: int) -> int:
    architecture, _ = _machine()
    numbers = {name: number for number, name in call_names().items()}
    # Each step is an operation, how many steps to skip if its test holds and if not, and a value.
    steps = [(LOAD, 0, 0, 4), (IF_EQUAL, 1, 0, architecture), (RETURN, 0, 0, unknown)]
    steps += [(LOAD, 0, 0, 0), (IF_ABOVE, 0, 1, LAST_KNOWN), (RETURN, 0, 0, unknown)]
    for rule in rules:
        if rule.name not in numbers:
            continue
        body = [(RETURN, 0, 0, rule.action)]
        if rule.condition:
            position, test, value = rule.condition
            body = [(LOAD, 0, 0, 16 + 8 * position), (test, 0, 1, value), *body, (LOAD, 0, 0, 0)]
        steps += [(IF_EQUAL, 0, len(body), numbers[rule.name]), *body]
    steps.append((RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    return linux.call("syscall", numbers["seccomp"], SET_MODE_FILTER, flags, program)
