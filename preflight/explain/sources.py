"""Finds the logs behind the names that the user gave, and reads them."""

import codecs
import contextlib
import io
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import cast

from preflight.core.plugins import Unavailable
from preflight.core.text import KiB, MiB
from preflight.explain.scan import Log
from preflight.system.files import BadFile, read_json

_LOG_NAME = re.compile(r"\.(log|out|err|txt)(\.\d+)?(\.(gz|bz2|xz|zst))?$|^(stdout|stderr|error\.json)$")
_ATTEMPT = re.compile(r"attempt_\d+")
# A decompressor drops the whole read that meets the end of an archive which was cut short. The crash is there, so the
# last reads are small.
PIECE = 128 * KiB
LAST_PIECES = 64
COMPRESSED = ".gz, .bz2, .xz or .zst"
# What else a log may be handed over as: where its signature stands, the signature, and its name.
OTHER_FORMATS = (
    (0, b"PK\x03\x04", "a zip archive"),
    (257, b"ustar", "a tar archive"),
    (0, b"7z\xbc\xaf\x27\x1c", "a 7z archive"),
    (0, b"Rar!\x1a\x07", "a RAR archive"),
    (0, b"\x04\x22\x4d\x18", "compressed with LZ4"),
    (0, b"\x5d\x00\x00", "compressed with LZMA"),
    (0, b"LZIP\x01", "compressed with lzip"),
    (0, b"\x89LZO", "compressed with lzop"),
    (0, b"\x1f\x9d", "compressed with compress (.Z)"),
    (0, b"\x1f\x8b", "a gzip file inside another archive"),
    (0, b"%PDF-", "a PDF"),
    (0, b"\x89PNG", "a PNG image"),
    (0, b"\xff\xd8\xff", "a JPEG image"),
    (0, b"\x7fELF", "a program or a core dump"),
    (0, b"LPKSHHRH", "a systemd journal"),
    (0, b":W&B", "a wandb run file"),
)


class UnreadableLog(Exception):
    """A log that is damaged, or in a format that we don't read. The message is a sentence for the user."""


def logs_in(folder: Path) -> list[Path]:
    """List the logs under a folder, the first to fall silent first. Of torchrun's attempts, only the latest."""
    files = [path for path in folder.rglob("*") if _LOG_NAME.search(path.name) and path.is_file()]
    written = {path: path.stat().st_mtime for path in files}
    outdated = _of_earlier_attempts(written)
    return sorted((path for path in files if path not in outdated), key=lambda path: written[path])


def _of_earlier_attempts(written: Mapping[Path, float]) -> set[Path]:
    """Pick the ranks' logs of each attempt that fell silent before the latest began."""
    attempt_of = {path: path.parent.parent for path in written if _rank_of(path) is not None}
    if not attempt_of:
        return set()
    latest = max(attempt_of.values(), key=lambda attempt: attempt.stat().st_mtime)
    began = latest.stat().st_mtime
    # Nodes that share the folder each have an attempt of their own, and these overlap in time.
    current = {attempt for path, attempt in attempt_of.items() if written[path] >= began}
    current.add(latest)
    return {path for path, attempt in attempt_of.items() if attempt not in current}


def _rank_of(path: Path) -> int | None:
    """Read the rank from a log's path: torchrun writes attempt_N/LOCAL_RANK/stderr.log."""
    folder = path.absolute().parent
    if folder.name.isdecimal() and _ATTEMPT.fullmatch(folder.parent.name):
        return int(folder.name)
    return None


def read_file(path: Path, advance: Callable[[int], None] = lambda amount: None, secrets: Collection[str] = ()) -> Log:
    """Read a log file, or the traceback in one of torchrun's error.json files."""
    log = Log(str(path), _rank_of(path), secrets)
    if path.name == "error.json":
        with contextlib.suppress(BadFile, Unavailable, LookupError, TypeError, AttributeError):
            traceback = read_json(path)["message"]["extraInfo"]["py_callstack"]
            log.feed(traceback.encode(errors="replace"))
            return log.close()
    # By its descriptor, so that the content decides the format and not the name: browsers unpack a .gz and keep that.
    with open(os.open(path, os.O_RDONLY), "rb") as file:
        return read_stream(file, log, advance)


def read_stream(stream: io.BufferedReader, log: Log, advance: Callable[[int], None] = lambda amount: None) -> Log:
    """Read a plain or compressed log. `advance` is told of each amount that is read from the stream."""
    done = 0
    for block in _as_text(_unpacked(stream, log.name), log.name):
        log.feed(block)
        position = stream.tell() if stream.seekable() else done + len(block)
        advance(position - done)
        done = position
    return log.close()


def _unpacked(stream: io.BufferedReader, name: str) -> Iterator[bytes]:
    """Yield the stream's content in blocks, decompressed if it is compressed."""
    from xopen import xopen

    content = cast(io.BufferedIOBase, xopen(stream, "rb", threads=0))  # with threads, it would start other programs
    compressed = content is not stream
    block = bytearray()
    began = False
    near_the_end = False
    try:
        while True:
            if compressed and not near_the_end:
                near_the_end = _is_near_the_end(stream)
            piece = content.read1(LAST_PIECES if near_the_end else PIECE)
            if not piece:
                break
            block += piece
            began = True
            if len(block) >= MiB:
                yield bytes(block)
                block.clear()
    except EOFError:  # a job that was killed leaves its archive cut short
        if not began:
            raise UnreadableLog(f"{name} is an archive that was cut short before its first line.") from None
    except Exception as error:  # each decompressor has errors of its own
        raise UnreadableLog(f"{name} can't be read: {error}.") from None
    yield bytes(block)


def _is_near_the_end(stream: io.BufferedReader) -> bool:
    """Whether the decompressor's next read may reach the end. Of a pipe, that is never ruled out."""
    return not stream.seekable() or os.fstat(stream.fileno()).st_size - stream.tell() < MiB


def _as_text(blocks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """Give the blocks as UTF-8. Raises where they are no text."""
    first = next(blocks, b"")
    for offset, signature, kind in OTHER_FORMATS:
        if first.startswith(signature, offset):
            raise UnreadableLog(f"{name} is {kind}, which explain can't read. Give it the log as text, {COMPRESSED}.")
    blocks = itertools.chain([first], blocks)
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell redirects the output of ssh
        return (text.encode() for text in codecs.iterdecode(blocks, "utf-16", "replace"))
    return blocks
