"""Reads the start of one data file, and the last line of a large one."""

import codecs
import csv
import json
import math
import os
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from preflight.core.text import KiB
from preflight.data import rows
from preflight.data.rows import BadRow, Unjudged
from preflight.facts.inputs import DataSource, Sample
from preflight.facts.model import Damage, DamageKind
from preflight.model.headers import LFS_POINTER

BUILDER_OF_SUFFIX = {".json": "json", ".jsonl": "json", ".csv": "csv", ".parquet": "parquet", ".txt": "text"}
GZIP = b"\x1f\x8b"
# zip, bzip2, xz, zstd and lz4, which `datasets` unpacks whatever the file's name is.
OTHER_ARCHIVES = (b"PK\3\4", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18")
TAIL = 64 * KiB
JSON_KINDS = {str: "text", int: "a number", float: "a number", bool: "true or false", list: "a list", dict: "an object"}


def read_sample(
    path: Path, source: DataSource, most_bytes: int, most_rows: int, *, one_type: bool, finite: bool = False
) -> Sample:
    """Read a regular file.

    With `one_type`, the json builder refuses a column that holds values of two types; with `finite`, NaN and Infinity.
    """
    loader = builder_of(path) if source.loader in ("suffix", "repository") else source.loader
    try:
        with open(path, "rb") as file:
            start = file.read(len(LFS_POINTER))
            if start == LFS_POINTER:
                return _faulty(path, "lfs", "is a Git LFS pointer", "Install git-lfs, and run `git lfs pull` there.")
            if loader == "other" or start.startswith(OTHER_ARCHIVES):
                return Sample(path)
            if not start:
                return _faulty(path, "truncated", "is empty")
            if loader == "parquet":
                return _read_parquet(path, file, start)
            is_packed = start.startswith(GZIP)
            file.seek(0)
            data = _unpack(file, most_bytes + 1) if is_packed else file.read(most_bytes + 1)
            sample = _parse(path, data, len(data) <= most_bytes, loader, source.delimiter, most_rows)
            if loader == "json" and one_type and not sample.fault:
                _refuse_mixed_types(sample)
            if loader == "json" and finite and (b"NaN" in data or b"Infinity" in data):
                _refuse_nan(sample)
            if loader in ("json", "json.loads") and not sample.whole and not is_packed:
                _refuse_cut_line(file)
            return sample
    except BadRow as error:
        return _faulty(path, "corrupt", error.detail, error.advice)
    except PermissionError:
        return _faulty(path, "forbidden", "can't be read: permission denied", "Ask its owner for leave to read it.")
    except EOFError:
        return _faulty(path, "truncated", "is cut short")
    except (OSError, zlib.error):
        return Sample(path)


def builder_of(path: Path) -> str:
    """Name the builder of `datasets` that a file's ending implies."""
    return BUILDER_OF_SUFFIX.get(Path(path.name.removesuffix(".gz")).suffix, "other")


def _faulty(path: Path, kind: DamageKind, detail: str, advice: str = "") -> Sample:
    return Sample(path, fault=Damage(kind, path, detail), advice=advice or "Write, copy or download it again.")


def _unpack(file: BinaryIO, most_bytes: int) -> bytes:
    import gzip

    return gzip.GzipFile(fileobj=file).read(most_bytes)


def _read_parquet(path: Path, file: BinaryIO, start: bytes) -> Sample:
    from preflight.data import parquet

    if start.startswith((GZIP, b"PARE")):  # packed, or encrypted
        return Sample(path)
    if not start.startswith(parquet.MAGIC):
        return _faulty(path, "corrupt", "is not a Parquet file", "Load it with the builder for its format.")
    file.seek(-len(parquet.MAGIC), os.SEEK_END)
    if file.read() != parquet.MAGIC:
        return _faulty(path, "truncated", "is cut short")
    footer = parquet.read_footer(file)
    if footer is None:
        return Sample(path)
    columns, count = footer
    if count == 0:
        return _faulty(path, "truncated", "has no rows")
    return Sample(path, columns)


def _parse(path: Path, data: bytes, whole: bool, loader: str, delimiter: str, most_rows: int) -> Sample:
    text = _decode(data, whole)
    if loader == "text":
        return Sample(path, ("text",), whole=whole)
    if loader == "csv":
        parsed = rows.csv_rows(text, whole, delimiter)
    else:
        parsed = {"json": rows.json_rows, "json.load": rows.json_document, "json.loads": rows.json_lines}[loader](
            text, whole
        )
    found: list[tuple[str, Any]] = []
    try:
        for row in parsed:
            if len(found) == most_rows:
                raise Unjudged
            found.append(row)
    except (Unjudged, csv.Error, RecursionError, ValueError):  # the last three are limits of Python's own
        whole = False
    if whole and not found:
        return _faulty(path, "truncated", "has no rows")
    if not found or not all(isinstance(row, dict) for _, row in found):
        return Sample(path, whole=whole)
    columns: dict[str, Any] = {}
    for _, row in found:
        columns.update(row)
    return Sample(path, tuple(columns), found, whole, may_have_more=not whole and loader != "csv")


def _decode(data: bytes, whole: bool) -> str:
    try:
        return codecs.getincrementaldecoder("utf-8")().decode(data, final=whole)
    except UnicodeDecodeError as error:
        line = 1 + data.count(b"\n", 0, error.start)
        raise BadRow(f"is not UTF-8 text on line {line}", "Save it as UTF-8.") from None


def _refuse_mixed_types(sample: Sample) -> None:
    """Raise `BadRow` for a column of JSON Lines whose values change their type."""
    first: dict[str, tuple[str, str]] = {}
    for place, row in sample.rows:
        if not place.startswith("line"):  # an array goes through pandas, which converts some
            return
        for column, value in row.items():
            if value is None:
                continue
            kind = JSON_KINDS[type(value)]
            first_place, first_kind = first.setdefault(column, (place, kind))
            if kind != first_kind:
                advice = f"It is {first_kind} on {first_place}. Give it one type in every row."
                raise BadRow(f"has {kind} for {column} on {place}", advice)


def _refuse_nan(sample: Sample) -> None:
    """Raise `BadRow` for NaN or Infinity in JSON Lines, as Python's json writes them.

    An array, a single row, and nested or mixed values may reach another parser, which takes them.
    """
    kinds: dict[str, str] = {}
    faults = []
    for place, row in sample.rows:
        for column, value in row.items():
            if isinstance(value, float) and not math.isfinite(value):
                faults.append(f"has {json.dumps(value)} for {column} on {place}")
            elif value is not None:
                kind = JSON_KINDS[type(value)]
                if isinstance(value, list | dict) or kinds.setdefault(column, kind) != kind:
                    return
    if faults and len(sample.rows) > 1 and sample.rows[0][0].startswith("line"):
        raise BadRow(faults[0], "JSON has no such value, and the installed pyarrow refuses it. Write null there.")


def _refuse_cut_line(file: BinaryIO) -> None:
    """Raise `BadRow` if whole rows, one to a line, are followed by the start of a last one."""
    file.seek(max(file.seek(0, os.SEEK_END) - TAIL, 0))
    lines = file.read(TAIL).rstrip().split(b"\n")
    if len(lines) < 3 or not lines[-1].startswith(b"{") or lines[-1].endswith((b"}", b"]")):
        return
    try:
        json.loads(lines[-2])
    except (ValueError, RecursionError):
        return
    raise BadRow("is cut short in its last line", "Copy it again, or remove that line.")
