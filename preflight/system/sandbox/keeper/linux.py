"""The system calls that Python doesn't wrap."""

import ctypes
import os
import struct

libc = ctypes.CDLL(None, use_errno=True)

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

CAPABILITY_VERSION = 0x20080522
CAP_SYS_ADMIN = 21
# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, NET_BIND_SERVICE and IPC_LOCK: what root's jobs rely on.
HARMLESS_CAPABILITIES = sum(1 << number for number in (0, 1, 3, 4, 5, 6, 7, 10, 14))


def call(function: str, *arguments: object) -> int:
    """Call a function of libc, and raise OSError if it fails."""
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(libc, function)(*words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)


def capabilities() -> int:
    """The first 32 of this thread's effective capabilities, as a mask."""
    sets = ctypes.create_string_buffer(24)
    call("capget", _capability_header(), sets)
    effective: int = struct.unpack_from("I", sets)[0]
    return effective


def drop_privileges() -> None:
    """Give up for good, in this thread and what it starts, the power to mount, set the clock, load modules and such."""
    kept = 0
    if os.geteuid() == 0:
        kept = capabilities() & HARMLESS_CAPABILITIES
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    call("capset", _capability_header(), struct.pack("6I", kept, kept, 0, 0, 0, 0))


def _capability_header() -> object:
    return ctypes.create_string_buffer(struct.pack("Ii", CAPABILITY_VERSION, 0))
