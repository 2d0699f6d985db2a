"""Has the kernel end a process group when we end, however we do, and whatever that group is busy with."""

import fcntl
import os


def pipe() -> list[int]:
    """Make a pipe whose ends are clear of 0, 1 and 2, which our caller may have closed."""
    ends = os.pipe()
    try:
        return [fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3) for end in ends]
    finally:
        for end in ends:
            os.close(end)


def tie(read_end: int, group: int, signal: int) -> None:
    """Have the signal sent to the group, which must hold `read_end`, when the pipe's other end closes."""
    if not hasattr(fcntl, "F_SETSIG"):  # only Linux has it; elsewhere, our exit handlers end the group
        return
    fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
    fcntl.fcntl(read_end, fcntl.F_SETSIG, signal)
    fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)
