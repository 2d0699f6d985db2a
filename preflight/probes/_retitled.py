"""The environment of a process that changed its title.

setproctitle makes room for a title by copying the environment to the heap and wiping the original, which is all that
/proc/PID/environ shows. The copy is found through the C library's `environ` pointer.
"""

import os
import re
import struct
from pathlib import Path

from preflight.core.plugins import Unavailable
from preflight.system import elf, proc

MOST_VARIABLES = 4096
PAGE = 4096
POINTER = struct.Struct("<Q")
_FIRST_MAPPING = re.compile(r"^(?P<start>\w+)-\w+ \S+ 0+ (?P<inode>\S+ \d+) +(?P<path>/.*)$", re.MULTILINE)
_C_LIBRARY = r"/(libc[.-]|ld-musl)[^/]*$"


def is_wiped(block: bytes) -> bool:
    """Whether this content of /proc/PID/environ has been written over."""
    return bool(block) and (b"\0\0" in block or b"=" not in block)


class EnvironmentReader:
    """Reads a process's memory without stopping it. Yama's ptrace_scope may allow that to root alone."""

    def __init__(self) -> None:
        self._offsets: dict[str, int | None] = {}  # of `environ`, by the device and inode of a file

    def variables(self, pid: int) -> dict[str, str]:
        """Read the process's variables. There are none if they can't be read."""
        try:
            with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                address = self._address_of_environ(pid)
                entries = _strings_at(memory.fileno(), address) if address else []
        except (OSError, OverflowError, struct.error, Unavailable):
            return {}
        return dict(entry.split("=", 1) for entry in entries if "=" in entry)

    def _address_of_environ(self, pid: int) -> int | None:
        """Find `environ` in the process. A program may have its own, which then stands in for the C library's."""
        program = proc.executable(pid)
        mappings = list(_FIRST_MAPPING.finditer(os.fsdecode(proc.read(pid, "maps") or b"")))
        files = [each for each in mappings if each["path"] == program]
        files += [each for each in mappings if re.search(_C_LIBRARY, each["path"])]
        for file in files:
            inode = file["inode"]
            if inode not in self._offsets:
                self._offsets[inode] = elf.symbol_offset(Path(f"/proc/{pid}/root{file['path']}"), "__environ")
            offset = self._offsets[inode]
            if offset is not None:
                return int(file["start"], 16) + offset
        return None


def _strings_at(memory: int, address: int) -> list[str]:
    """Follow a `char **`. A string is cut at the length of a page."""
    (array,) = POINTER.unpack(os.pread(memory, POINTER.size, address))
    strings = []
    for index in range(MOST_VARIABLES):
        (entry,) = POINTER.unpack(os.pread(memory, POINTER.size, array + index * POINTER.size))
        if not entry:
            break
        strings.append(os.fsdecode(os.pread(memory, PAGE, entry).partition(b"\0")[0]))
    return strings
