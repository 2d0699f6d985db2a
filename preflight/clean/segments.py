"""Files that NCCL and DataLoaders left in /dev/shm."""

import contextlib
import fcntl
import os
import re
import signal
import stat
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from preflight.clean.namespaces import FileMakers

FOLDER = Path("/dev/shm")
SETTLED = 2.0  # seconds since its last change, after which a file is not just being created
_NAME = re.compile(r"nccl-[\w-]+|torch_(?P<maker>\d+)_[\d_]+")


class Segment(NamedTuple):
    path: Path
    inode: int
    changed: float
    size: int
    maker_unseen: bool  # the process in its name may be alive where we can't see it


def unused(folder: Path = FOLDER) -> list[Segment]:
    """List the caller's own files that nothing has open, and whose maker is not seen alive."""
    makers = FileMakers(folder)
    found = []
    for path in sorted(folder.glob("*")):
        if segment := _unused(path, makers):
            found.append(segment)
    newest = max((segment.changed for segment in found), default=0)
    until_settled = newest + SETTLED - time.time()
    if until_settled > 0:
        time.sleep(min(until_settled, SETTLED))
    return [segment for segment in found if _unused(segment.path, makers) == segment]


def remove(segments: Sequence[Segment], folder: Path = FOLDER) -> int:
    """Remove those that have neither changed nor come into use since they were listed. Returns how many."""
    makers = FileMakers(folder)
    removed = 0
    for segment in segments:
        with contextlib.suppress(OSError):
            if _unused(segment.path, makers) == segment:
                segment.path.unlink()
                removed += 1
    return removed


def _unused(path: Path, makers: FileMakers) -> Segment | None:
    name = _NAME.fullmatch(path.name)
    if not name:
        return None
    maker = name["maker"]
    if maker and int(maker) in makers.alive:  # a batch on its way from a live worker may be open nowhere
        return None
    try:
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.getuid():
            return None
        _try_lease(path)
    except OSError:
        return None
    maker_unseen = bool(maker) and not makers.all_visible
    return Segment(path, status.st_ino, status.st_ctime, status.st_blocks * 512, maker_unseen)


def _try_lease(path: Path) -> None:
    """Raise OSError if anyone has the file open or mapped, even in another container: the kernel refuses a lease."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        # If it is opened meanwhile, the usual SIGIO would end us.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    finally:
        os.close(descriptor)
