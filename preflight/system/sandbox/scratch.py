"""Makes the folder of one run, says how much it may hold, and removes those that dead runs left."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from preflight.core.plugins import Unavailable
from preflight.system.sandbox.keeper.folders import LOCK, remove_run_folder

PREFIX = "preflight-sandbox-"
LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # of cgroups 2 and 1, by controller


class RunFolder:
    """A private temporary folder. Its lock file is held for as long as the run or its keeper lives."""

    def __init__(self) -> None:
        try:
            parent = Path(tempfile.gettempdir()).resolve()
            remove_abandoned(parent)
            self.path = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
        except OSError as error:
            raise Unavailable(f"no scratch folder can be made: {error.strerror}", "set TMPDIR") from None
        self.lock = -1
        try:
            with open(self.path / LOCK, "xb") as file:
                self.lock = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 3)
                fcntl.flock(self.lock, fcntl.LOCK_EX)
                file.write(_signature())  # only now can another run take the folder for one of ours
        except OSError as error:
            self.remove()
            raise Unavailable(f"{parent} can't hold a scratch folder: {error.strerror}", "set TMPDIR") from None

    def remove(self) -> None:
        lock, self.lock = self.lock, -1
        if lock >= 0:
            os.close(lock)
        remove_run_folder(str(self.path))


def remove_abandoned(parent: Path) -> None:
    """Remove this user's run folders whose lock nobody holds."""
    for folder in parent.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):  # such as a lock that is held
            if folder.is_symlink() or folder.stat().st_uid != os.geteuid():
                continue
            with open(os.open(folder / LOCK, os.O_RDWR | os.O_NOFOLLOW), "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if lock.read(1000) == _signature():
                    remove_run_folder(str(folder))


def _signature() -> bytes:
    """What marks a folder as ours. It names the host, as a shared filesystem may not show another's locks."""
    return os.fsencode(f"a sandbox of preflight on {os.uname().nodename}\n")


def spare_disk(folder: Path) -> int:
    """The bytes that a run may keep in this folder."""
    return shutil.disk_usage(folder).free // 2


def spare_memory() -> int:
    """The bytes of files that a run may keep in memory."""
    return min([int(psutil.virtual_memory().available), *_cgroup_limits()]) // 4


def _cgroup_limits() -> Iterator[int]:
    """The memory limits of our cgroup and those above it, where they are mounted as usual."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers not in LIMIT_FILES:
                continue
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):  # such as "max"
                    yield int(Path(f"/sys/fs/cgroup/{controllers}{folder}", LIMIT_FILES[controllers]).read_text())
