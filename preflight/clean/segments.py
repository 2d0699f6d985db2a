"""Files that NCCL and DataLoaders left in /dev/shm."""

import contextlib
import fcntl
import os
import re
import signal
import stat
import time
from pathlib import Path
from typing import NamedTuple

from preflight.probes import _proc

FOLDER = Path("/dev/shm")
SETTLED = 2.0  # seconds since its last change, after which a file is not just being created
_NAME = re.compile(r"nccl-[\w-]+|torch_(?P<creator>\d+)_[\d_]+")


class Segment(NamedTuple):
    path: Path
    inode: int
    changed: float
    size: int


def orphaned(folder: Path = FOLDER) -> list[Segment]:
    """The caller's own, that nothing uses."""
    found = list(filter(None, map(_unused, sorted(folder.glob("*")))))
    newest = max((segment.changed for segment in found), default=0)
    time.sleep(min(max(newest + SETTLED - time.time(), 0), SETTLED))
    return [segment for segment in found if _unused(segment.path) == segment]


def remove(segment: Segment) -> bool:
    """Unless it has changed, or come into use, since it was listed."""
    with contextlib.suppress(OSError):
        if _unused(segment.path) == segment:
            segment.path.unlink()
            return True
    return False


def _unused(path: Path) -> Segment | None:
    name = _NAME.fullmatch(path.name)
    # A batch on its way from a live worker may be open nowhere.
    if not name or (name["creator"] and (creator := _proc.stat(int(name["creator"]))) and creator.state != "Z"):
        return None
    try:
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.getuid():
            return None
        _try_lease(path)
    except OSError:
        return None
    return Segment(path, status.st_ino, status.st_ctime, status.st_blocks * 512)


def _try_lease(path: Path) -> None:
    """The kernel refuses a write lease while anyone has the file open or mapped, even in another container."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        # If it is opened meanwhile, the usual SIGIO would end us.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    finally:
        os.close(descriptor)
