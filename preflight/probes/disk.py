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
    if not training.output_dir:
        raise Unavailable("the command names no output folder", "pass --output-dir")
    if "://" in training.output_dir:
        raise Unavailable(f"{training.output_dir} is not on a file system")
    path = environ.path(training.output_dir)
    earlier = (entry for entry in _entries(path) if re.fullmatch(r"checkpoint-\d+", entry.name))
    return OutputDisk(room_at(path), tuple(_size_of(Path(entry)) for entry in earlier))


@probe
def cache_disk(files: ModelFiles) -> CacheDisk:
    if not (files.download and files.cache):
        return CacheDisk()
    repository = repository_folder(files.cache, files.name)
    return CacheDisk(room_at(repository), _size_of(repository / "blobs"))


def room_at(path: Path) -> Filesystem:
    nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
    try:
        usage = os.statvfs(nearest)
    except FileNotFoundError:
        return Filesystem(path, obstacle=f"{nearest} is a link to nothing")
    except OSError as error:
        raise Unavailable(f"{nearest} can't be looked at: {error.strerror}") from None
    if not os.path.isdir(nearest):
        obstacle = f"{nearest} is not a folder"
    elif usage.f_flag & os.ST_RDONLY:
        obstacle = f"{nearest} is mounted read-only"
    else:
        obstacle = "" if os.access(nearest, os.W_OK | os.X_OK) else f"you may not write to {nearest}"
    blocks = usage.f_bfree if os.geteuid() == 0 else usage.f_bavail  # some are reserved for root
    free = blocks * usage.f_frsize if usage.f_blocks else None
    counts_inodes = usage.f_files > 0 and 0 <= usage.f_favail <= usage.f_files  # CephFS gives -1 for "no limit"
    return Filesystem(path, *_mount_of(nearest), free, usage.f_favail if counts_inodes else None, obstacle)


def _mount_of(path: Path) -> tuple[str, str]:
    """The mount point and the type. The last mount over a path hides the earlier ones."""
    real, found = Path(os.path.realpath(path)), ("/", "")
    for line in (read_kernel("/proc/self/mounts") or "").splitlines():
        _, point, kind, *_ = line.split(" ")
        point = proc.unescape(point)
        if f"{real}/".startswith(point.rstrip("/") + "/") and len(point) >= len(found[0]):
            found = point, kind
    return found


def _entries(folder: Path) -> Iterator["os.DirEntry[str]"]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from entries


def _size_of(folder: Path, depth: int = 2) -> int:
    total = 0
    for entry in _entries(folder):
        with contextlib.suppress(OSError):
            if not entry.is_dir(follow_symlinks=False):
                total += entry.stat().st_size
            elif depth:
                total += _size_of(Path(entry), depth - 1)
    return total
