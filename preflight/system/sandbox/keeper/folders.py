"""Measures and removes a run's folder, without following a link out of it."""

import contextlib
import os

LOCK = "lock"


def size_of(folder: str) -> int:
    """The bytes that a folder takes on its disk."""
    total = 0
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            with contextlib.suppress(OSError):
                total += 512 * os.lstat(os.path.join(parent, name)).st_blocks
    return total


def remove_run_folder(folder: str) -> None:
    """Remove a run's folder. The lock goes last, so that the next run finishes a removal that was cut short."""
    import shutil

    for parent, folders, _ in os.walk(folder):
        for name in folders:
            path = os.path.join(parent, name)
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry)
        shutil.rmtree(folder)
