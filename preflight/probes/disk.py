"""Room and write access, learnt without writing anything."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from preflight.core.plugins import Unavailable, probe
from preflight.facts.disk import CacheDisk, Filesystem, OutputDisk
from preflight.facts.model import ModelFiles
from preflight.facts.request import Environ
from preflight.facts.training import Training
from preflight.model.settings import repository_folder
from preflight.system import proc
from preflight.system.files import read_kernel


@probe
def output_disk(training: Training, environ: Environ) -> OutputDisk:
    """Look at the output folder's file system, and at the checkpoints that are there already."""
    if not training.output_dir:
        raise Unavailable("the command names no output folder", "pass --output-dir")
    if "://" in training.output_dir:
        raise Unavailable(f"{training.output_dir} is not on a file system")
    path = environ.path(training.output_dir)
    earlier = (entry for entry in _entries(path) if re.fullmatch(r"checkpoint-\d+", entry.name))
    return OutputDisk(filesystem_at(path), tuple(_size_of(Path(entry)) for entry in earlier))


@probe
def cache_disk(files: ModelFiles) -> CacheDisk:
    """Look at the file system that the model would be downloaded to."""
    if not files.download or not files.cache:
        return CacheDisk()
    repository = repository_folder(files.cache, files.name)
    return CacheDisk(filesystem_at(repository), _size_of(repository / "blobs"))


def filesystem_at(path: Path) -> Filesystem:
    """Describe the file system of a folder, from the nearest one above it if it doesn't exist yet."""
    nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
    try:
        usage = os.statvfs(nearest)
    except FileNotFoundError:
        return Filesystem(path, obstacle=f"{nearest} is a link to nothing")
    except OSError as error:
        raise Unavailable(f"{nearest} can't be looked at: {error.strerror}") from None
    mount, kind = _mount_of(nearest)
    return Filesystem(path, mount, kind, _free_bytes(usage), _free_inodes(usage), _obstacle(nearest, usage))


def _free_bytes(usage: os.statvfs_result) -> int | None:
    if not usage.f_blocks:
        return None
    if os.geteuid() == 0:  # some blocks are reserved for root
        return usage.f_bfree * usage.f_frsize
    return usage.f_bavail * usage.f_frsize


def _free_inodes(usage: os.statvfs_result) -> int | None:
    counts_inodes = usage.f_files > 0 and 0 <= usage.f_favail <= usage.f_files  # CephFS gives -1 for "no limit"
    if not counts_inodes:
        return None
    return usage.f_favail


def _obstacle(folder: Path, usage: os.statvfs_result) -> str:
    """Say why nothing can be written in a folder. Empty if it can."""
    if not os.path.isdir(folder):
        return f"{folder} is not a folder"
    if usage.f_flag & os.ST_RDONLY:
        return f"{folder} is mounted read-only"
    if not os.access(folder, os.W_OK | os.X_OK):
        return f"you may not write to {folder}"
    return ""


def _mount_of(path: Path) -> tuple[str, str]:
    """Find a path's mount point and its type. The last mount over a path hides the earlier ones."""
    real = os.path.realpath(path)
    found_point, found_kind = "/", ""
    for line in (read_kernel("/proc/self/mounts") or "").splitlines():
        _, point, kind, *_ = line.split(" ")
        point = proc.unescape(point)
        holds_the_path = f"{real}/".startswith(point.rstrip("/") + "/")
        if holds_the_path and len(point) >= len(found_point):
            found_point, found_kind = point, kind
    return found_point, found_kind


def _entries(folder: Path) -> Iterator["os.DirEntry[str]"]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from entries


def _size_of(folder: Path, depth: int = 2) -> int:
    """Add up the files of a folder, and of those below it down to this depth."""
    total = 0
    for entry in _entries(folder):
        with contextlib.suppress(OSError):
            if not entry.is_dir(follow_symlinks=False):
                total += entry.stat().st_size
            elif depth:
                total += _size_of(Path(entry), depth - 1)
    return total
