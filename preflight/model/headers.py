"""Reads one weight file's header and end, never its tensors and never a pickle."""

import json
import math
import os
import stat
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from preflight.core.plugins import Unavailable
from preflight.core.text import MiB, size
from preflight.facts.model import Damage, DamageKind

REFUSED_HEADER = 100_000_000  # safetensors' own limit [tensor.rs MAX_HEADER_SIZE]
HEADER_LIMIT = 24 * MiB  # ours: room for about 200,000 tensors in one file
LFS_POINTER = b"version https://git-lfs"
ZIP_START = b"PK\3\4"
ZIP_END = b"PK\5\6"
ZIP_TAIL = 22 + 0xFFFF  # the last record, and its longest comment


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
            start = file.read(64)
            _refuse_impostor(path, start)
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
    """Raise `Damaged` if a file's first bytes show that it holds no weights."""
    if not start:
        raise Damaged("truncated", path, "is empty")
    if start.startswith(LFS_POINTER):
        raise Damaged("lfs", path, "is a Git LFS pointer")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml ver")):
        raise Damaged("corrupt", path, "is a web page, not weights")
    if not any(start):
        raise Damaged("truncated", path, "begins with zeros")  # a downloader reserved the room and stopped


def _check_archive(path: Path, file: BinaryIO, start: bytes, length: int) -> None:
    """Raise `Damaged` if the zip archive of torch.save lacks its end. The older plain pickle has none to check."""
    if start.startswith(ZIP_START):
        file.seek(max(length - ZIP_TAIL, 0))
        if ZIP_END not in file.read(ZIP_TAIL):
            raise Damaged("truncated", path, f"is cut short at {size(length)}")


def _read_safetensors(path: Path, file: BinaryIO, length: int) -> dict[str, Tensor]:
    """Read the header, and compare the file's length with what it promises."""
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
    try:
        entries = json.loads(text.decode())
        return {name: _tensor(name, entry) for name, entry in entries.items() if name != "__metadata__"}
    except (AttributeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(error) from None


def _tensor(name: str, entry: Any) -> Tensor:
    dtype = entry["dtype"]
    shape = entry["shape"]
    begin, end = entry["data_offsets"]
    all_are_sizes = all(type(number) is int and 0 <= number < 2**64 for number in (*shape, begin, end))
    if not all_are_sizes or not isinstance(dtype, str) or len(shape) > 64 or begin > end:
        raise ValueError(name)
    tensor = Tensor(dtype, math.prod(shape), end - begin)
    if tensor.elements > 8 * tensor.size:  # no type takes less than a bit
        raise ValueError(name)
    return tensor


def absence(path: Path) -> Damage:
    """Say why a path can't be found."""
    try:
        os.stat(path)
    except PermissionError:
        return Damage("forbidden", path, "can't be read: permission denied")
    except (OSError, ValueError):
        pass
    return Damage("absent", path, "is a link to nothing" if os.path.islink(path) else "does not exist")
