"""Lists and makes mounts."""

import os

from . import linux

MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC = 1, 2, 4, 8
MS_REMOUNT, MS_BIND, MS_REC, MS_PRIVATE = 0x20, 0x1000, 0x4000, 0x40000
MNT_DETACH = 2


def mount_types() -> dict[str, str]:
    """The type of the filesystem at each mount point."""
    types = {}
    with open("/proc/self/mounts", "rb") as file:
        for line in file:
            _, point, kind = line.split(b" ")[:3]
            for character in b" \t\n\\":
                point = point.replace(b"\\%03o" % character, bytes([character]))
            types[os.fsdecode(point)] = os.fsdecode(kind)
    return types


def socket_paths() -> set[str]:
    """The files at which this network namespace's unix sockets listen."""
    with open("/proc/net/unix", "rb") as file:
        rows = [line.rstrip(b"\n").split(None, 7) for line in file]
    return {os.fsdecode(row[-1]) for row in rows if row and row[-1].startswith(b"/")}


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    linux.call("mount", os.fsencode(source), os.fsencode(target), kind.encode(), flags, os.fsencode(options))


def bind(source: str, target: str) -> None:
    """Show a file or folder, with the mounts below it, at a second place."""
    mount(source, target, flags=MS_BIND | MS_REC)


def make_read_only(point: str, extra_flags: int = 0) -> None:
    """Make one mount read-only, unless it is so already or can't be reached."""
    try:
        flags = os.statvfs(point).f_flag
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    wanted = MS_RDONLY | extra_flags
    if flags & wanted != wanted:
        kept = flags & (MS_NOSUID | MS_NODEV | MS_NOEXEC)  # a user namespace may not clear these
        mount("", point, flags=MS_REMOUNT | MS_BIND | wanted | kept)


def switch_root(root: str) -> None:
    """Make a mount the root, and let go of everything outside it."""
    os.chdir(root)
    linux.call("pivot_root", b".", b".")
    linux.call("umount2", b".", MNT_DETACH)
    os.chdir("/")
