"""Who may have made a file in a folder that containers share, as under `docker run --ipc=host`."""

import ctypes
import os
import re
import struct
import time
from pathlib import Path

from preflight.system import proc

HOST_NAMESPACE = 0xEFFFFFFC  # the inode that Linux gives to the first PID namespace
AT_FDCWD, STATX_BTIME = -100, 0x800  # of statx(2)


class FileMakers:
    """The processes that may have made a folder's files. A name holds the pid that its maker has in its namespace."""

    def __init__(self, folder: Path) -> None:
        self.alive = _pids_in_every_namespace()
        self.all_visible = _on_the_host() or _mounted_in_our_namespace(folder)


def _pids_in_every_namespace() -> set[int]:
    """Collect every number that a living process has, here or in a container that we can see into."""
    found = set()
    for pid in proc.pids():
        status = proc.read(pid, "status") or b""
        if b"\nState:\tZ" in status:
            continue
        found.add(pid)
        if numbers := re.search(rb"\nNSpid:(.*)", status):
            found.update(map(int, numbers[1].split()))
    return found


def _on_the_host() -> bool:
    try:
        return os.stat("/proc/self/ns/pid").st_ino == HOST_NAMESPACE
    except OSError:
        return False


def _mounted_in_our_namespace(folder: Path) -> bool:
    """Whether the folder is younger than our process 1, as a container's private /dev/shm is."""
    first = proc.stat(1)
    born = _birth_time(folder)
    if first is None or born is None:
        return False
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    first_started = booted + (first.started + 1) / os.sysconf("SC_CLK_TCK")
    return born > first_started


def _birth_time(path: Path) -> float | None:
    """Find when the file was made, if the kernel says. Python's `stat` does not give it on Linux."""
    statx = getattr(ctypes.CDLL(None), "statx", None)
    result = ctypes.create_string_buffer(256)
    if statx is None or statx(AT_FDCWD, os.fsencode(path), 0, STATX_BTIME, result) != 0:
        return None
    given, seconds, nanoseconds = struct.unpack_from("=I76xqI", result.raw)
    if not given & STATX_BTIME:
        return None
    return float(seconds + nanoseconds / 1e9)
