"""Reads /proc. A process may vanish or be closed to us at any moment, so each reader may give nothing.

psutil is not used, because it takes several times as long to read every process's environment, as each check does.
"""

import contextlib
import itertools
import os
import pwd
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

LISTEN = "0A"
UNORDERED_ROWS = 1000  # are read in any case, since a sandbox's kernel may keep another order


class Stat(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    session: int
    started: int
    resident: int
    has_terminal: bool


class Socket(NamedTuple):
    port: int
    state: str
    uid: int
    inode: str


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def read(pid: int | str, name: str) -> bytes | None:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return None


def stat(pid: int) -> Stat | None:
    """Read /proc/PID/stat [proc_pid_stat(5)]. The name may hold spaces and brackets."""
    data = read(pid, "stat")
    if not data:
        return None
    head, _, tail = data.rpartition(b") ")
    fields = tail.split()
    return Stat(
        pid=pid,
        name=os.fsdecode(head.partition(b"(")[2]),
        state=fields[0].decode(),
        parent=int(fields[1]),
        session=int(fields[3]),
        started=int(fields[19]),
        resident=int(fields[21]) * os.sysconf("SC_PAGESIZE"),
        has_terminal=int(fields[4]) != 0,
    )


def stats(pids: Iterable[int]) -> Iterator[Stat]:
    """Yield the status of each of these processes that is still there."""
    for pid in pids:
        if status := stat(pid):
            yield status


def command(pid: int) -> list[str]:
    """Read a process's argv. It has at least one item, which may be empty."""
    data = read(pid, "cmdline") or b""
    return os.fsdecode(data.rstrip(b"\0")).split("\0")


def variables(pid: int) -> dict[str, str]:
    """Read the environment that a process started with."""
    found = {}
    for entry in os.fsdecode(read(pid, "environ") or b"").split("\0"):
        name, _, value = entry.partition("=")
        found[name] = value
    return found


def executable(pid: int) -> str | None:
    """Find the path of the program that it runs, which no change of title touches."""
    try:
        return os.readlink(f"/proc/{pid}/exe")
    except OSError:
        return None


def thread_names(pid: int) -> Iterator[bytes]:
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            yield read(pid, f"task/{thread}/comm") or b""


def descriptors(pid: int) -> Iterator[str]:
    """Yield what the process has open."""
    with contextlib.suppress(OSError):
        folder = os.open(f"/proc/{pid}/fd", os.O_RDONLY)
        try:
            for name in os.listdir(folder):
                with contextlib.suppress(OSError):
                    yield os.readlink(name, dir_fd=folder)
        finally:
            os.close(folder)


def sockets(connected: bool = False) -> Iterator[Socket]:
    """Yield the TCP sockets that listen, which Linux lists first; with `connected`, the many others too."""
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/self/net/{table}") as rows:
            for number, row in enumerate(itertools.islice(rows, 1, None)):
                _, local, _, state, _, _, _, uid, _, inode, *_ = row.split()
                if state == LISTEN or connected:
                    yield Socket(int(local[-4:], 16), state, int(uid), f"socket:[{inode}]")
                elif number > UNORDERED_ROWS:
                    break


def unescape(field: str) -> str:
    """Decode a path in a table of mounts, where a space is written in octal."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def owner(pid: int) -> int | None:
    """Read the real uid of a process."""
    found = re.search(rb"\nUid:\t(\d+)", read(pid, "status") or b"")
    if not found:
        return None
    return int(found[1])


def has_gpu_open(pid: int) -> bool | None:
    """Whether it has a GPU's device file open. None without permission to look."""
    if not os.access(f"/proc/{pid}/fd", os.R_OK):
        return None
    return any(target.startswith(("/dev/nvidia", "/dev/dxg")) for target in descriptors(pid))
