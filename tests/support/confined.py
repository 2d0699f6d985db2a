"""Runs a program as on a machine that refuses some ways to build a sandbox.

    python confined.py namespaces,landlock PROGRAM...

Docker's default profile fails `unshare` with EPERM, and an old kernel fails Landlock's calls with ENOSYS.
"""

import ctypes
import errno
import os
import struct
import sys

UNSHARE = {"x86_64": 272, "aarch64": 97}
LANDLOCK_CREATE_RULESET = 444
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, FILTER_MODE = 22, 38, 2


def refuse(ways):
    calls = {
        "namespaces": (UNSHARE[os.uname().machine], errno.EPERM),
        "landlock": (LANDLOCK_CREATE_RULESET, errno.ENOSYS),
    }
    steps = [(0x20, 0, 0, 0)]  # load the call's number
    for way in ways:
        number, error = calls[way]
        steps += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | error)]
    steps.append((0x06, 0, 0, 0x7FFF0000))  # allow the rest
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
    assert prctl(PR_SET_SECCOMP, FILTER_MODE, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0


if __name__ == "__main__":
    refuse([way for way in sys.argv[1].split(",") if way])
    os.execvp(sys.argv[2], sys.argv[2:])
