"""Finds the folders in which the command is likely to write.

A user namespace knows only our own user and group, and an overlay can't copy a folder of any other to its upper layer.
So nothing could be written below /data/lab, say, unless its copy is made beforehand.
"""

import contextlib
import os
import time

from .messages import Plan

SEARCH_SECONDS = 0.02


def likely_folders(plan: Plan) -> list[str]:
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
    """The folders above `starts`, and those below that we may write in but an overlay can't copy, as time allows."""
    found = set(starts)
    deadline = time.monotonic() + SEARCH_SECONDS
    ours = (os.geteuid(), os.getegid())
    queue = [folder for folder in starts if os.access(folder, os.W_OK)]
    for folder in queue:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if time.monotonic() > deadline:
                    return _with_parents(found)
                if entry.is_dir(follow_symlinks=False) and os.access(entry, os.W_OK):
                    queue.append(entry.path)
                    if (entry.stat().st_uid, entry.stat().st_gid) != ours:
                        found.add(entry.path)
    return _with_parents(found)


def _with_parents(folders: set[str]) -> set[str]:
    complete = set()
    for folder in folders:
        while folder not in complete:
            complete.add(folder)
            folder = os.path.dirname(folder)
    return complete
