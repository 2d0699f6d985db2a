"""Reads one weight file's header and end, never its tensors and never a pickle."""

import json
import math
import os
import stat
from pathlib import Path
from typing import BinaryIO, NamedTuple

from preflight.core.plugins import Unavailable
from preflight.core.text import MiB, size
from preflight.facts.model import Damage, DamageKind

REFUSED_HEADER = 100_000_000  # safetensors' own limit [tensor.rs MAX_HEADER_SIZE]
HEADER_LIMIT = 24 * MiB  # ours: room for about 200,000 tensors in one file
LFS_POINTER = b"version https://git-lfs"
ZIP_START, ZIP_END, ZIP_TAIL = b"PK\3\4", b"PK\5\6", 22 + 0xFFFF


class Tensor(NamedTuple):
    dtype: str
    elements: int
    size: int


class Damaged(Exception):
    def __init__(self, kind: DamageKind, path: Path, detail: str) -> None:
        super().__init__(f"{path} {detail}")
        self.damage = Damage(kind, path, detail)


def read_shard(path: Path) -> tuple[int, dict[str, Tensor]]:
    """A weight file's size and tensors; those of a .bin stay unknown. Raises `Damaged` or `Unavailable`."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise Damaged("corrupt", path, "is not a regular file")
        with open(path, "rb", buffering=0) as file:
            _refuse_impostor(path, start := file.read(64))
            if path.suffix == ".safetensors":
                return status.st_size, _read_safetensors(path, file, status.st_size)
            _check_archive(path, file, start, status.st_size)
            return status.st_size, {}
    except (FileNotFoundError, NotADirectoryError):
        raise Damaged("missing", path, "is a link to nothing" if path.is_symlink() else "is missing") from None
    except PermissionError:
        raise Damaged("forbidden", path, "can't be read: permission denied") from None
    except (OSError, ValueError) as error:
        raise Unavailable(f"{path} can't be read: {getattr(error, 'strerror', error)}") from None


def _refuse_impostor(path: Path, start: bytes) -> None:
    if not start:
        raise Damaged("truncated", path, "is empty")
    if start.startswith(LFS_POINTER):
        raise Damaged("lfs", path, "is a Git LFS pointer")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml ver")):
        raise Damaged("corrupt", path, "is a web page, not weights")
    if not any(start):
        raise Damaged("truncated", path, "begins with zeros")  # a downloader reserved the room and stopped


def _check_archive(path: Path, file: BinaryIO, start: bytes, length: int) -> None:
    """torch.save writes a zip archive, whose directory comes last. The older plain pickle has no end to check."""
    if start.startswith(ZIP_START):
        file.seek(max(length - ZIP_TAIL, 0))
        if ZIP_END not in file.read(ZIP_TAIL):
            raise Damaged("truncated", path, f"is cut short at {size(length)}")


def _read_safetensors(path: Path, file: BinaryIO, length: int) -> dict[str, Tensor]:
    file.seek(0)
    claimed = int.from_bytes(file.read(8), "little")
    if claimed > REFUSED_HEADER:
        raise Damaged("corrupt", path, "is not in the safetensors format")
    if 8 + claimed > length:
        raise Damaged("truncated", path, f"is cut short at {size(length)}")
    if claimed > HEADER_LIMIT:
        raise Unavailable(f"the header of {path} is over the limit of {size(HEADER_LIMIT)}, so it is left unread")
    try:
        tensors = parse_header(file.read(claimed))
    except ValueError:
        raise Damaged("corrupt", path, "has a broken header") from None
    expected = 8 + claimed + sum(tensor.size for tensor in tensors.values())
    if length < expected:
        raise Damaged("truncated", path, f"lacks {size(expected - length)} of {size(expected)}")
    if length > expected:
        raise Damaged("corrupt", path, f"is {size(length - expected)} too long")
    return tensors


def parse_header(text: bytes) -> dict[str, Tensor]:
    """The tensors of a safetensors header. Raises ValueError for what is not one."""
    tensors = {}
    try:
        for name, entry in json.loads(text.decode()).items():
            if name != "__metadata__":
                dtype, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
                numbers = all(type(number) is int and 0 <= number < 2**64 for number in (*shape, begin, end))
                if not (numbers and isinstance(dtype, str) and len(shape) <= 64 and begin <= end):
                    raise ValueError(name)
                tensors[name] = Tensor(dtype, math.prod(shape), end - begin)
                if tensors[name].elements > 8 * (end - begin):
                    raise ValueError(name)
    except (AttributeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(error) from None
    return tensors
