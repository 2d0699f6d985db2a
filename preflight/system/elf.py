"""Reads shared libraries without loading them: only their headers and the sections that are asked for.

pyelftools is not used, because it builds an object for each symbol, and torch's libraries have tens of thousands.
"""

import contextlib
import os
import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from preflight.core.plugins import Unavailable
from preflight.core.text import KiB, MiB
from preflight.facts.request import Environ

NEEDED, RPATH, RUNPATH = 1, 15, 29  # tags of the dynamic section [elf(5)]
TABLE_LIMIT = 32 * MiB
WEAK = 2  # a symbol's binding
LOAD = 1  # a segment's type
SCAN_LIMIT = 256 * MiB
CHUNK = 256 * KiB
LONGEST_TEXT = KiB
SYSTEM_FOLDERS = ("/lib64", "/usr/lib64", "/lib", "/usr/lib")
LOADER_CACHE = Path("/etc/ld.so.cache")

# The fields that we read of each structure of a 64-bit file [elf(5)].
FILE_HEADER = struct.Struct("<32xQQ8xH2xHH")  # e_phoff, e_shoff, e_phnum, e_shnum, e_shstrndx
SECTION_ROW = struct.Struct("<I20xQQ24x")  # sh_name, sh_offset, sh_size
SEGMENT_ROW = struct.Struct("<I12xQ32x")  # p_type, p_vaddr
DYNAMIC_ROW = struct.Struct("<qQ")  # d_tag, d_val
SYMBOL_ROW = struct.Struct("<IBxHQ8x")  # st_name, st_info, st_shndx, st_value


def constants(library: Path, marker: bytes) -> Iterator[str]:
    """Yield the library's string constants that hold `marker`."""
    with _open(library) as file:
        start, length = file.section(b".rodata")
        for offset in range(start, start + min(length, SCAN_LIMIT), CHUNK):
            data = file.read(max(offset - LONGEST_TEXT, 0), CHUNK + 2 * LONGEST_TEXT)
            first = min(offset, LONGEST_TEXT)
            at = data.find(marker, first)
            while 0 <= at < first + CHUNK:
                begin = data.rfind(b"\0", 0, at) + 1
                end = data.find(b"\0", at)
                yield data[begin:end].decode(errors="replace")
                at = data.find(marker, end)


def links(library: Path) -> dict[int, list[str]]:
    """Read the library's NEEDED, RPATH and RUNPATH entries.

    $ORIGIN is the folder in which the loader met the file. For a link that may be either end, so both are listed.
    """
    origins = dict.fromkeys([str(library.parent), os.path.dirname(os.path.realpath(library))])
    found: dict[int, list[str]] = {NEEDED: [], RPATH: [], RUNPATH: []}
    with _open(library) as file:
        strings, _ = file.section(b".dynstr")
        for tag, value in file.rows(b".dynamic", DYNAMIC_ROW):
            if tag not in found or value >= SCAN_LIMIT:
                continue
            raw, _, _ = file.read(strings + value, 16 * KiB).partition(b"\0")
            text = os.fsdecode(raw).replace("${ORIGIN}", "$ORIGIN")
            entries = []
            for origin in origins:
                entries += [entry.replace("$ORIGIN", origin) for entry in text.split(":")]
            found[tag] += dict.fromkeys(entries)
    return found


def symbols(library: Path, prefix: str, *, defined: bool) -> set[str]:
    """List the symbols with this prefix that the library defines, or else that it can't be loaded without."""
    with _open(library) as file:
        names = file.strings()
        rows = file.rows(b".dynsym", SYMBOL_ROW)
    if defined:
        starts = [at for at, _, section, _ in rows if section]
    else:
        starts = [at for at, info, section, _ in rows if not section and info >> 4 != WEAK]
    wanted = prefix.encode()
    return {os.fsdecode(_string_at(names, at)) for at in starts if names.startswith(wanted, at)}


def symbol_offset(library: Path, name: str) -> int | None:
    """Find how far from the start of the loaded file a symbol lies, if the file defines it."""
    with _open(library) as file:
        names = file.strings()
        rows = file.rows(b".dynsym", SYMBOL_ROW)
        base = file.base_address()
    wanted = os.fsencode(name) + b"\0"
    for at, _, section, address in rows:
        if section and names.startswith(wanted, at):
            return int(address - base)
    return None


def unnamed(library: Path, names: set[str]) -> set[str]:
    """Pick those of these symbols that the library's table lacks. Far quicker than listing all that it has."""
    with _open(library) as file:
        table = file.strings()
    return {name for name in names if os.fsencode(name) + b"\0" not in table}


def locate(name: str, environ: Environ, entries: Mapping[int, list[str]] | None = None) -> Iterator[Path]:
    """Yield the files that could serve a NEEDED entry, in the loader's order [ld.so(8)]."""
    entries = entries or {RPATH: [], RUNPATH: []}
    folders = []
    if not entries[RUNPATH]:
        folders += entries[RPATH]
    if library_path := environ.variables.get("LD_LIBRARY_PATH"):
        folders += re.split("[:;]", library_path)
    folders += entries[RUNPATH]
    yield from filter(os.path.isfile, (environ.cwd / folder / name for folder in folders))
    yield from filter(os.path.isfile, _in_loader_cache(name))
    yield from filter(os.path.isfile, (Path(folder, name) for folder in SYSTEM_FOLDERS))


def _in_loader_cache(name: str) -> list[Path]:
    if not os.access(LOADER_CACHE, os.R_OK):
        return []
    texts = map(os.fsdecode, LOADER_CACHE.read_bytes().split(b"\0"))
    return [Path(text) for text in texts if text.endswith(f"/{name}")]


@contextlib.contextmanager
def _open(library: Path) -> Iterator["_ElfFile"]:
    if not os.path.isfile(library) or not os.access(library, os.R_OK):
        raise Unavailable(f"{library} is not a readable file")
    with open(library, "rb", buffering=0) as file:
        yield _ElfFile(file)


class _ElfFile:
    """An open library. A table that is damaged or implausibly large raises `Unavailable`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        header = self.read(0, FILE_HEADER.size)
        if len(header) < FILE_HEADER.size or not header.startswith(b"\x7fELF\x02\x01"):
            raise Unavailable(f"{file.name} is not a 64-bit little-endian library")
        self._segments_at, sections_at, self._segment_count, section_count, names_index = FILE_HEADER.unpack(header)
        self._sections = self._read_sections(sections_at, section_count, names_index)

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), length, offset)

    def section(self, name: bytes) -> tuple[int, int]:
        """Give a section's offset and length. One that is missing is empty."""
        return self._sections.get(name, (0, 0))

    def strings(self) -> bytes:
        """Read the names of the dynamic symbols."""
        return self._table(*self.section(b".dynstr"))

    def rows(self, section: bytes, row: struct.Struct) -> Iterator[tuple[Any, ...]]:
        offset, length = self.section(section)
        return row.iter_unpack(self._table(offset, length, row.size))

    def base_address(self) -> int:
        """Find the address that the start of the loaded file was linked for."""
        table = self._table(self._segments_at, self._segment_count * SEGMENT_ROW.size)
        addresses: list[int] = [address for kind, address in SEGMENT_ROW.iter_unpack(table) if kind == LOAD]
        return min(addresses, default=0)

    def _read_sections(self, offset: int, count: int, names_index: int) -> dict[bytes, tuple[int, int]]:
        rows = list(SECTION_ROW.iter_unpack(self._table(offset, count * SECTION_ROW.size)))
        if names_index >= len(rows):
            raise Unavailable(f"{self._file.name} has no table of sections")
        _, names_offset, names_length = rows[names_index]
        names = self._table(names_offset, names_length)
        return {_string_at(names, at): (start, length) for at, start, length in rows if start + length <= self._size}

    def _table(self, offset: int, length: int, row_size: int = 1) -> bytes:
        if length > TABLE_LIMIT or length % row_size or offset + length > self._size:
            raise Unavailable(f"{self._file.name} is cut short or damaged")
        return self.read(offset, length)


def _string_at(table: bytes, at: int) -> bytes:
    return table[at : table.find(b"\0", at)]
