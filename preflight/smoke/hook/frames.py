"""Tells the user's own code from libraries and from ours, and describes a stack for preflight."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Iterable, Iterator
from types import FrameType

HOOK = os.path.dirname(os.path.abspath(__file__)) + os.sep
STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
CONSOLE_SCRIPTS = os.path.join(sys.prefix, "bin") + os.sep


def owner(path: str) -> str:
    """Say whose a file is: "hook", "library" or "user"."""
    if path.startswith(HOOK):
        return "hook"
    is_installed = "/site-packages/" in path or "/dist-packages/" in path or "/transformers_modules/" in path
    if is_installed or path.startswith(("<", STANDARD_LIBRARY, CONSOLE_SCRIPTS)) or not os.path.isfile(path):
        return "library"
    return "user"


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield this frame and then its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_frames() -> Iterator[FrameType]:
    """Yield the frames of the user's own code that are running, the innermost first."""
    return (frame for frame in outward(sys._getframe()) if owner(frame.f_code.co_filename) == "user")


def source(frame: FrameType, line: int | None = None) -> str:
    return linecache.getline(frame.f_code.co_filename, line or frame.f_lineno or 0).strip()


def _whole_path(path: str) -> str:
    return path if path.startswith("<") else os.path.abspath(path)


def describe(stack: Iterable[tuple[FrameType, int]]) -> list[dict[str, object]]:
    """Turn frames, each with its line, into the fields of `facts.smoke.Frame`."""
    return [
        {
            "path": _whole_path(frame.f_code.co_filename),
            "line": line or 0,
            "function": frame.f_code.co_name,
            "code": source(frame, line),
            "owner": owner(frame.f_code.co_filename),
        }
        for frame, line in stack
    ]


def describe_running(innermost: FrameType | None) -> list[dict[str, object]]:
    """Describe a running stack, the outermost frame first."""
    return describe((frame, frame.f_lineno) for frame in outward(innermost))[::-1]
