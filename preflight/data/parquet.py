"""Reads the columns and the number of rows from a Parquet file's footer, which is in Thrift's compact protocol."""

import io
import os
from typing import Any, BinaryIO

from preflight.core.text import KiB

MAGIC = b"PAR1"
FOOTER_LIMIT = 256 * KiB  # the schema stands first in it, before the row groups
DEEPEST = 16
# The types of Thrift's values.
TRUE, FALSE, BYTE, I16, I32, I64, BINARY, LIST, STRUCT = 1, 2, 3, 4, 5, 6, 8, 9, 12
# The fields of FileMetaData and of SchemaElement [parquet-format: parquet.thrift].
SCHEMA, NUM_ROWS = 2, 3
NAME, NUM_CHILDREN = 4, 5


def read_footer(file: BinaryIO) -> tuple[tuple[str, ...], int] | None:
    """Return the top-level columns and the number of rows; None for a footer that we can't follow."""
    try:
        file.seek(-8, os.SEEK_END)
        length = int.from_bytes(file.read(4), "little")
        file.seek(-8 - length, os.SEEK_END)
        fields = _struct(io.BytesIO(file.read(min(length, FOOTER_LIMIT))), 0, last=NUM_ROWS)
        return _top_level(fields[SCHEMA]), int(fields[NUM_ROWS])
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def _top_level(elements: list[dict[int, Any]]) -> tuple[str, ...]:
    """Name the root's children. The elements are the schema's tree, depth first."""
    names = []
    descendants = 0
    for element in elements[1:]:
        if descendants:
            descendants -= 1
        else:
            names.append(element[NAME].decode())
        descendants += element.get(NUM_CHILDREN, 0)
    return tuple(names)


def _struct(stream: io.BytesIO, depth: int, last: int | None = None) -> dict[int, Any]:
    """Read a struct's fields by number, up to the field `last`."""
    fields = {}
    number = 0
    while number != last and (header := stream.read(1)[0]):
        step, kind = divmod(header, 16)
        number = number + step if step else _integer(stream)
        fields[number] = _value(stream, kind, depth + 1)
    return fields


def _value(stream: io.BytesIO, kind: int, depth: int) -> Any:
    if depth > DEEPEST:
        raise ValueError("nested too deeply")
    if kind in (TRUE, FALSE):
        return kind == TRUE
    if kind == BYTE:
        return stream.read(1)[0]
    if kind in (I16, I32, I64):
        return _integer(stream)
    if kind == BINARY:
        return stream.read(min(_varint(stream), FOOTER_LIMIT))
    if kind == STRUCT:
        return _struct(stream, depth)
    if kind == LIST:
        length, item_kind = divmod(stream.read(1)[0], 16)
        if length == 15:
            length = _varint(stream)
        if item_kind == STRUCT:  # the schema has no other lists
            return [_struct(stream, depth) for _ in range(length)]
    raise ValueError(f"unexpected type {kind}")


def _varint(stream: io.BytesIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("too long a number")


def _integer(stream: io.BytesIO) -> int:
    zigzag = _varint(stream)
    return (zigzag >> 1) ^ -(zigzag & 1)
