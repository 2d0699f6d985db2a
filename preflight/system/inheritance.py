"""The signals that our caller ignored, where Python has overwritten the record of them."""

import os
import re
import signal
from pathlib import Path

IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
# These hand their own dispositions to a child. Python, Node and others ignore SIGPIPE for themselves alone.
TRANSPARENT_PARENTS = ("sh", "bash", "dash", "zsh", "busybox", "timeout", "time", "flock", "xargs", "setsid")


def callers_dispositions() -> dict[int, signal.Handlers]:
    """Tell what SIGPIPE and SIGXFSZ were set to before Python ignored them, as far as our parent shows it."""
    ignored = _ignored_by_parent()
    dispositions: dict[int, signal.Handlers] = {}
    for number in IGNORED_BY_PYTHON:
        is_ignored = ignored >> (number - 1) & 1
        dispositions[number] = signal.SIG_IGN if is_ignored else signal.SIG_DFL
    return dispositions


def _ignored_by_parent() -> int:
    """Read the parent's mask of ignored signals, or 0 if it says nothing about ours."""
    parent = Path(f"/proc/{os.getppid()}")
    try:
        program = os.path.basename(os.readlink(parent / "exe"))
        status = (parent / "status").read_bytes()
    except OSError:
        return 0
    mask = re.search(rb"\nSigIgn:\t(\w+)", status)
    if not mask or program not in TRANSPARENT_PARENTS:
        return 0
    return int(mask[1], 16)
