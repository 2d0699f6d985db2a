"""Tells preflight what happens in the job: one line of JSON for each event, in a file for each process."""

from __future__ import annotations

import contextlib
import json
import os
import time

from .plan import PLAN

FOLDER = "events"
_told: set[tuple[str, str]] = set()
_made: set[str] = set()


def rank() -> int | None:
    """This process's rank, or None if it is a launcher or runs alone."""
    text = os.environ.get("RANK", os.environ.get("LOCAL_RANK", ""))
    return int(text) if text.isdigit() else None


def record(kind: str, **fields: object) -> None:
    """Write one event. A value that JSON lacks is written as its text."""
    if not PLAN.scratch:
        return
    event = {"kind": kind, "time": time.time(), "pid": os.getpid(), "rank": rank(), **fields}
    line = json.dumps(event, default=str) + "\n"
    path = os.path.join(PLAN.scratch, FOLDER, f"{os.getpid()}.jsonl")
    with contextlib.suppress(OSError), open(path, "ab", buffering=0) as file:
        file.write(line.encode())


def changed(what: str, how: str) -> None:
    """Note a change that we made to the job, and that an error may therefore be blamed on.

    `what` is "miniature", "rows", "steps", "stand-in", "resume" or "sandbox". `how` is a phrase for the report.
    """
    _made.add(what)
    if (what, how) not in _told:
        _told.add((what, how))
        record("changed", what=what, how=how)


def has_changed(what: str) -> bool:
    """Whether this process has made a change of that kind."""
    return what in _made


def not_tried(what: str) -> None:
    """Note something that the real job does and this run doesn't, such as "NCCL" or "bf16 arithmetic"."""
    if ("not-tried", what) not in _told:
        _told.add(("not-tried", what))
        record("not-tried", what=what)
