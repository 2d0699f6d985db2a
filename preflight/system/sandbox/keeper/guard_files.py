"""Answers for the calls that change files.

Landlock doesn't see changes of modes, owners, times and attributes, nor truncation before Linux 6.2. Nor can it let
the ranks make files in /dev/shm and keep them from others' files there.
"""

import contextlib
import errno
import os

from . import processes
from .mounts import is_within
from .seccomp import ASK, IF_ANY_BIT, IF_EQUAL, REFUSE, Rule, SystemCall
from .way import WayRefused

SHM = "/dev/shm"
AT_FDCWD, AT_SYMLINK_NOFOLLOW = -100, 0x100
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
SET_FLAGS_IOCTLS = (0x40086602, 0x401C5820)  # what chattr uses

# What a call does to a path. CHANGE follows a link at its end; the others act on the link.
OPEN, MAKE, REPLACE, REMOVE, CHANGE, CHANGE_LINK = range(6)
# For each path of a call: what it does, and the positions of the folder's descriptor and of the name.
PATHS: dict[str, list[tuple[int, int | None, int | None]]] = {
    "open": [(OPEN, None, 0)],
    "creat": [(OPEN, None, 0)],
    "openat": [(OPEN, 0, 1)],
    "mkdir": [(MAKE, None, 0)],
    "mkdirat": [(MAKE, 0, 1)],
    "mknod": [(MAKE, None, 0)],
    "mknodat": [(MAKE, 0, 1)],
    "symlink": [(MAKE, None, 1)],
    "symlinkat": [(MAKE, 1, 2)],
    "link": [(CHANGE_LINK, None, 0), (MAKE, None, 1)],
    "linkat": [(CHANGE_LINK, 0, 1), (MAKE, 2, 3)],
    "rename": [(REMOVE, None, 0), (REPLACE, None, 1)],
    "renameat": [(REMOVE, 0, 1), (REPLACE, 2, 3)],
    "renameat2": [(REMOVE, 0, 1), (REPLACE, 2, 3)],
    "rmdir": [(REMOVE, None, 0)],
    "unlink": [(REMOVE, None, 0)],
    "unlinkat": [(REMOVE, 0, 1)],
}
for _name in ("truncate", "chmod", "chown", "utime", "utimes", "setxattr", "removexattr"):
    PATHS[_name] = [(CHANGE, None, 0)]
for _name in ("lchown", "lsetxattr", "lremovexattr"):
    PATHS[_name] = [(CHANGE_LINK, None, 0)]
for _name in ("fchmod", "fchown", "fsetxattr", "fremovexattr"):
    PATHS[_name] = [(CHANGE, 0, None)]
for _name in ("fchmodat", "fchmodat2", "fchownat", "futimesat", "utimensat"):
    PATHS[_name] = [(CHANGE, 0, 1)]
OPEN_FLAGS = {"open": 1, "openat": 2}  # their positions
AT_FLAGS = {"fchmodat2": 3, "fchownat": 4, "utimensat": 3}
# The links that mean something else to each process.
OWN_LINKS = {
    "/proc/self": "",
    "/proc/thread-self": "",
    "/dev/fd": "/fd",
    "/dev/stdin": "/fd/0",
    "/dev/stdout": "/fd/1",
    "/dev/stderr": "/fd/2",
}


class FileGuard:
    def __init__(self, scratch: str, devices: list[str]) -> None:
        self.scratch = scratch
        self.devices = devices
        self.shm = os.path.realpath(SHM)
        self.shared: set[str] = set()  # the files that the command made there

    def rules(self) -> list[Rule]:
        rules = [Rule(name, ASK) for name in PATHS if name not in OPEN_FLAGS]
        rules += [Rule(name, ASK, (position, IF_ANY_BIT, WRITING)) for name, position in OPEN_FLAGS.items()]
        return rules + [Rule("ioctl", REFUSE | errno.EACCES, (1, IF_EQUAL, request)) for request in SET_FLAGS_IOCTLS]

    def judge(self, call: SystemCall) -> None:
        """Raise OSError unless the call may go ahead."""
        changes = []
        for act, folder, name in PATHS[call.name]:
            if call.name in AT_FLAGS and call.arguments[AT_FLAGS[call.name]] & AT_SYMLINK_NOFOLLOW:
                act = CHANGE_LINK
            if act == OPEN and _open_flags(call) & os.O_EXCL and _open_flags(call) & os.O_CREAT:
                act = MAKE
            path = _resolve(call, folder, name, follow=act in (OPEN, CHANGE))
            may_make = act in (MAKE, REPLACE) or (act == OPEN and bool(_open_flags(call) & os.O_CREAT))
            if not self._allows(path, act, may_make):
                raise _error_for(path, act, may_make)
            changes.append((path, act, may_make))
        for path, act, may_make in changes:
            if act == REMOVE:
                self.shared.discard(path)
            elif may_make and os.path.dirname(path) == self.shm:
                self.shared.add(path)

    def shared_bytes(self) -> int:
        total = 0
        for path in self.shared:
            with contextlib.suppress(OSError):
                total += 512 * os.lstat(path).st_blocks
        return total

    def remove_shared(self) -> None:
        for path in self.shared:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _allows(self, path: str, act: int, may_make: bool) -> bool:
        if is_within(path, self.scratch) or path in self.shared or path.startswith("/memfd:"):
            return True
        if os.path.dirname(path) == self.shm:
            is_unlinked = path.endswith(" (deleted)")
            return (may_make or is_unlinked) and not os.path.lexists(path)
        if is_within(path, "/proc"):  # CUDA names its threads there, and /dev/stdout may lead to a pipe
            owner = f"{path}/".split("/")[2]
            return owner.isdigit() and processes.is_descendant(int(owner))
        return act == OPEN and any(is_within(path, device) for device in self.devices)


def _open_flags(call: SystemCall) -> int:
    if call.name == "creat":
        return os.O_CREAT
    return call.arguments[OPEN_FLAGS[call.name]]


def _error_for(path: str, act: int, may_make: bool) -> OSError:
    """The error that the call would meet anyway, or else our refusal."""
    if os.path.lexists(path):
        if act == MAKE:
            return OSError(errno.EEXIST, path)
    elif not may_make or not os.path.isdir(os.path.dirname(path)):
        return OSError(errno.ENOENT, path)
    return WayRefused(errno.EACCES, f"a write to {path}")


def _resolve(call: SystemCall, folder: int | None, name: int | None, follow: bool) -> str:
    """The real path that the caller means."""
    process = f"/proc/{call.pid}"
    start = f"{process}/cwd"
    if folder is not None and call.integer(folder) != AT_FDCWD:
        start = f"{process}/fd/{call.integer(folder)}"
    text = ""
    if name is not None and call.arguments[name]:
        text = os.fsdecode(call.read(call.arguments[name], 4096).partition(b"\0")[0])
    if not text:
        return os.path.realpath(start)
    path = os.path.join(start, text)
    parent, last = os.path.split(path.rstrip("/"))
    if follow or last in ("", ".", "..") or (path.endswith("/") and os.path.isdir(path)):
        return os.path.realpath(_as_seen_by(process, path))
    return os.path.join(os.path.realpath(_as_seen_by(process, parent)), last)


def _as_seen_by(process: str, path: str) -> str:
    for link, target in OWN_LINKS.items():
        if is_within(path, link):
            return process + target + path[len(link) :]
    return path
