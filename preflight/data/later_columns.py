"""Looks for columns past the sample of a JSON file, as far as `datasets` does [3.1 to 5.2: json.py, _generate_tables].

The builder takes the columns of JSON Lines from its first chunk, and those of an array from all of it. Earlier rows
get None for a column that they lack. One that first appears in a later chunk or file stops the load.
"""

import gzip
import re
import zlib
from pathlib import Path
from typing import IO

from preflight.core.text import MiB
from preflight.data.rows import BadRow, Unjudged, json_rows
from preflight.data.sample import GZIP
from preflight.facts.inputs import Sample

CHUNK = 10 * MiB  # the builder's chunksize, to which it adds the rest of the line
SEARCH_LIMIT = 128 * MiB  # of an array


def read_on(sample: Sample, sought: set[str]) -> Sample:
    """Add the columns of the first chunk to a sample, and say whether the loader may still find a sought one."""
    columns = dict.fromkeys(sample.columns or ())
    try:
        with _opened(sample.path) as file:
            chunk = file.read(CHUNK)
            is_array = chunk[:MiB].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
            if not is_array:
                chunk += file.readline(CHUNK)
            has_every_row = _add_columns(columns, chunk, sought, whole=not is_array or len(chunk) < CHUNK)
            lacking = sought - columns.keys()
            is_settled = has_every_row or not lacking
            if is_array and not is_settled:
                file.seek(0)
                is_settled = _never_names(file, lacking)
    except (OSError, EOFError, zlib.error):
        return sample
    return sample._replace(columns=tuple(columns), may_have_more=not is_settled)


def _opened(path: Path) -> IO[bytes] | gzip.GzipFile:
    with open(path, "rb") as file:
        is_packed = file.read(len(GZIP)) == GZIP
    if is_packed:
        return gzip.GzipFile(path)
    return open(path, "rb")


def _add_columns(columns: dict[str, None], chunk: bytes, sought: set[str], whole: bool) -> bool:
    """Add the keys of a chunk's rows until the sought ones are found. Say whether the loader's rows were all seen."""
    try:
        for _, row in json_rows(chunk.decode(errors="replace"), whole):
            if isinstance(row, dict) and not row.keys() <= columns.keys():
                columns.update(dict.fromkeys(row))
                if sought <= columns.keys():
                    return False
    except (BadRow, Unjudged, RecursionError, ValueError):
        return False
    return whole


def _never_names(file: IO[bytes] | gzip.GzipFile, names: set[str]) -> bool:
    """Whether a file was searched to its end, and has none of these names in quotes."""
    if not all(re.fullmatch(r"[\w .-]+", name, re.ASCII) for name in names):  # JSON may spell others with escapes
        return False
    quoted = [f'"{name}"'.encode() for name in names]
    overlap = max(map(len, quoted))
    window = b""
    for _ in range(SEARCH_LIMIT // MiB):
        block = file.read(MiB)
        if not block:
            return True
        window = window[-overlap:] + block
        if any(name in window for name in quoted):
            return False
    return False
