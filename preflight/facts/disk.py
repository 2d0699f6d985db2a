"""The file systems that the job writes to, and the data that it reads."""

from pathlib import Path
from typing import NamedTuple

from preflight.facts.model import Damage

LOCAL = ("ext2", "ext3", "ext4", "xfs", "overlay", "tmpfs", "btrfs", "zfs", "f2fs")


class Filesystem(NamedTuple):
    """The file system of a folder, which need not exist yet."""

    path: Path
    mount: str = "/"
    kind: str = ""  # as in "ext4" or "fuse.s3fs"
    free: int | None = None  # for this user; None where the file system doesn't tell
    inodes: int | None = None
    obstacle: str = ""  # why nothing can be written there, as in "/data is read-only"

    @property
    def literal(self) -> bool:
        """Whether a byte written takes a byte of `free`: not under compression, or with a bucket behind it."""
        return not self.kind.startswith(("zfs", "btrfs", "fuse"))

    @property
    def local(self) -> bool:
        return self.kind in LOCAL


class OutputDisk(NamedTuple):
    """Where the job writes its checkpoints."""

    room: Filesystem
    checkpoints: tuple[int, ...] = ()  # the size of each checkpoint-N that is there already


class CacheDisk(NamedTuple):
    """Where the model would be downloaded to. `room` is None where there is nothing to download."""

    room: Filesystem | None = None
    present: int = 0  # bytes of this model that are there already


class DataFiles(NamedTuple):
    """The local data that the job names."""

    found: tuple[str, ...] = ()
    damage: tuple[Damage, ...] = ()
    doubtful: tuple[Damage, ...] = ()  # what the job may not open, or may look for elsewhere
    elsewhere: tuple[str, ...] = ()  # not found from here, but the job may change its folder first
