"""Reads shared libraries without loading them: only their headers and the sections that are asked for."""

import os
import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from preflight.core.plugins import Unavailable
from preflight.core.text import KiB, MiB
from preflight.facts.request import Environ

NEEDED, RPATH, RUNPATH = 1, 15, 29
TABLE_LIMIT = 32 * MiB
WEAK = 2
LOAD = 1
SCAN_LIMIT = 256 * MiB
CHUNK, LONGEST_TEXT = 256 * KiB, KiB
SYSTEM_FOLDERS = ("/lib64", "/usr/lib64", "/lib", "/usr/lib")


def constants(library: Path, marker: bytes) -> Iterator[str]:
    """The library's string constants that hold `marker`."""
    with _open(library) as file:
        start, length = _sections(file).get(b".rodata", (0, 0))
        for offset in range(start, start + min(length, SCAN_LIMIT), CHUNK):
            data = os.pread(file.fileno(), CHUNK + 2 * LONGEST_TEXT, max(offset - LONGEST_TEXT, 0))
            first = min(offset, LONGEST_TEXT)
            at = data.find(marker, first)
            while 0 <= at < first + CHUNK:
                end = data.find(b"\0", at)
                yield data[data.rfind(b"\0", 0, at) + 1 : end].decode(errors="replace")
                at = data.find(marker, end)


def links(library: Path) -> dict[int, list[str]]:
    """The library's NEEDED, RPATH and RUNPATH entries.

    $ORIGIN is the folder in which the loader met the file. For a link that may be either end, so both are listed.
    """
    origins = dict.fromkeys([str(library.parent), os.path.dirname(os.path.realpath(library))])
    found: dict[int, list[str]] = {NEEDED: [], RPATH: [], RUNPATH: []}
    with _open(library) as file:
        sections = _sections(file)
        strings, _ = sections.get(b".dynstr", (0, 0))
        for tag, value in struct.iter_unpack("<qQ", _table(file, *sections.get(b".dynamic", (0, 0)), 16)):
            if tag in found and value < SCAN_LIMIT:
                text = os.fsdecode(os.pread(file.fileno(), 16 * KiB, strings + value).partition(b"\0")[0])
                text = text.replace("${ORIGIN}", "$ORIGIN")
                entries = (entry.replace("$ORIGIN", origin) for origin in origins for entry in text.split(":"))
                found[tag] += dict.fromkeys(entries)
    return found


def symbols(library: Path, prefix: str, *, defined: bool) -> set[str]:
    """The symbols with this prefix that the library defines, or else that it can't be loaded without."""
    with _open(library) as file:
        sections = _sections(file)
        names = _table(file, *sections.get(b".dynstr", (0, 0)), 1)
        rows = struct.iter_unpack("<IBxH16x", _table(file, *sections.get(b".dynsym", (0, 0)), 24))
    starts = (at for at, kind, section in rows if (section if defined else not section and kind >> 4 != WEAK))
    wanted = prefix.encode()
    return {os.fsdecode(names[at : names.find(b"\0", at)]) for at in starts if names.startswith(wanted, at)}


def symbol_offset(library: Path, name: str) -> int | None:
    """How far from the start of the loaded file a symbol lies, if the file defines it."""
    with _open(library) as file:
        sections = _sections(file)
        names = _table(file, *sections.get(b".dynstr", (0, 0)), 1)
        rows = struct.iter_unpack("<I2xHQ8x", _table(file, *sections.get(b".dynsym", (0, 0)), 24))
        offset, number = struct.unpack("<32xQ16xH", os.pread(file.fileno(), 58, 0))
        segments = struct.iter_unpack("<I12xQ32x", _table(file, offset, 56 * number, 56))
    base = min((address for kind, address in segments if kind == LOAD), default=0)
    wanted = os.fsencode(name) + b"\0"
    return next((address - base for at, section, address in rows if section and names.startswith(wanted, at)), None)


def unnamed(library: Path, names: set[str]) -> set[str]:
    """Those of these symbols that the library's table lacks. Far quicker than listing all that it has."""
    with _open(library) as file:
        table = _table(file, *_sections(file).get(b".dynstr", (0, 0)), 1)
    return {name for name in names if os.fsencode(name) + b"\0" not in table}


def locate(name: str, environ: Environ, entries: Mapping[int, list[str]] | None = None) -> Iterator[Path]:
    """The files that could serve a NEEDED entry, in the loader's order [ld.so(8)]."""
    entries = entries or {RPATH: [], RUNPATH: []}
    folders = [] if entries[RUNPATH] else list(entries[RPATH])
    folders += re.split("[:;]", path) if (path := environ.variables.get("LD_LIBRARY_PATH")) else []
    folders += entries[RUNPATH]
    yield from filter(os.path.isfile, (environ.cwd / folder / name for folder in folders))
    cache = Path("/etc/ld.so.cache")
    cached = map(os.fsdecode, cache.read_bytes().split(b"\0")) if os.access(cache, os.R_OK) else ()
    yield from filter(os.path.isfile, (Path(text) for text in cached if text.endswith(f"/{name}")))
    yield from filter(os.path.isfile, (Path(folder, name) for folder in SYSTEM_FOLDERS))


def _open(library: Path) -> BinaryIO:
    if not os.path.isfile(library) or not os.access(library, os.R_OK):
        raise Unavailable(f"{library} is not a readable file")
    return open(library, "rb", buffering=0)


def _sections(file: BinaryIO) -> dict[bytes, tuple[int, int]]:
    """Each section's offset and length, by name."""
    header = os.pread(file.fileno(), 64, 0)
    if len(header) < 64 or not header.startswith(b"\x7fELF\x02\x01"):
        raise Unavailable(f"{file.name} is not a 64-bit little-endian library")
    offset, number, names_index = struct.unpack_from("<40xQ12xHH", header)
    rows = list(struct.iter_unpack("<I20xQQ24x", _table(file, offset, 64 * number, 64)))
    if names_index >= len(rows):
        raise Unavailable(f"{file.name} has no table of sections")
    names = _table(file, rows[names_index][1], rows[names_index][2], 1)
    end = os.fstat(file.fileno()).st_size
    return {names[at : names.find(b"\0", at)]: (start, length) for at, start, length in rows if start + length <= end}


def _table(file: BinaryIO, offset: int, length: int, row: int) -> bytes:
    if length > TABLE_LIMIT or length % row or offset + length > os.fstat(file.fileno()).st_size:
        raise Unavailable(f"{file.name} is cut short or damaged")
    return os.pread(file.fileno(), length, offset)
