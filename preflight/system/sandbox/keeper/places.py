"""Finds the folders in which the command is likely to write.

A user namespace knows only our own user and group, and an overlay can't copy a folder of any other to its upper layer.
So nothing could be written below /data/lab, say, unless its copy is made beforehand.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator

from .messages import SandboxPlan

MOST_FOLDERS = 200  # below each place
MOST_ENTRIES = 500  # of each folder
SEARCH_SECONDS = 2.0  # which only a slow server takes


def likely_folders(plan: SandboxPlan) -> list[str]:
    """The folders that the plan or the environment names, or the nearest that exist. Looking mounts automounts."""
    words = [plan.cwd, *plan.paths, "~", "~/.cache", "/tmp", "/var/tmp", plan.folder]
    words += [value for name, value in os.environ.items() if name.endswith(("HOME", "DIR", "CACHE"))]
    folders: dict[str, None] = {}
    for word in words:
        with contextlib.suppress(ValueError):
            path = os.path.join(plan.cwd, os.path.expanduser(word.rpartition("=")[2]))
            while not os.path.isdir(path):
                path = os.path.dirname(path)
            folders[os.path.realpath(path)] = None
    return list(folders)


def foreign_folders(starts: list[str]) -> set[str]:
    """The folders above `starts`, and the nearest below that we may write in but an overlay can't copy."""
    found = set(starts)
    deadline = time.monotonic() + SEARCH_SECONDS
    ours = (os.geteuid(), os.getegid())
    for start in starts:
        for folder in _writable_folders(start):
            if time.monotonic() > deadline:
                break
            with contextlib.suppress(OSError):
                status = os.stat(folder)
                if (status.st_uid, status.st_gid) != ours:
                    found.add(folder)
    return _with_parents(found)


def _writable_folders(start: str) -> Iterator[str]:
    """Yield a folder and those below it, the nearest first, as far as we may write in them."""
    queue = [start]
    for folder in queue:
        if not os.access(folder, os.W_OK):
            continue
        yield folder
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in itertools.islice(entries, MOST_ENTRIES):
                if len(queue) < MOST_FOLDERS and entry.is_dir(follow_symlinks=False):
                    queue.append(entry.path)


def _with_parents(folders: set[str]) -> set[str]:
    complete = set()
    for folder in folders:
        while folder not in complete:
            complete.add(folder)
            folder = os.path.dirname(folder)
    return complete
