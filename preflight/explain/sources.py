"""Finds the logs behind the names that the user gave, and reads them."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from preflight.explain.scan import Log
from preflight.files import BadFile, read_json
from preflight.plugins import Unavailable
from preflight.text import MiB

_LOG_NAME = re.compile(r"\.(log|out|err|txt)(\.\d+)?(\.gz)?$|^(stdout|stderr|error\.json)$")
_ATTEMPT = re.compile(r"attempt_\d+")


def logs_in(folder: Path) -> list[Path]:
    """The logs under a folder, the first to fall silent first. Of torchrun's attempts, only the latest."""
    files = [path for path in folder.rglob("*") if _LOG_NAME.search(path.name) and path.is_file()]
    written = {path: path.stat().st_mtime for path in files}
    attempts = {path: path.parent.parent for path in files if _rank_of(path) is not None}
    # Nodes that share the folder each have an attempt of their own, and these overlap in time.
    latest = max(attempts.values(), key=lambda attempt: attempt.stat().st_mtime, default=None)
    current = {attempt for path, attempt in attempts.items() if latest and written[path] >= latest.stat().st_mtime}
    return sorted((path for path in files if attempts.get(path) in {None, latest, *current}), key=written.__getitem__)


def _rank_of(path: Path) -> int | None:
    """torchrun writes attempt_N/LOCAL_RANK/stderr.log."""
    folder = path.absolute().parent
    return int(folder.name) if folder.name.isdecimal() and _ATTEMPT.fullmatch(folder.parent.name) else None


def read_file(path: Path, advance: Callable[[int], None] = lambda amount: None) -> Log:
    log = Log(str(path), _rank_of(path))
    if path.name == "error.json":
        with contextlib.suppress(BadFile, Unavailable, LookupError, TypeError, AttributeError):
            log.feed(read_json(path)["message"]["extraInfo"]["py_callstack"].encode(errors="replace"))
            return log.close()
    with open(path, "rb") as file:
        return read_stream(file, log, advance)


def read_stream(stream: io.BufferedReader, log: Log, advance: Callable[[int], None] = lambda amount: None) -> Log:
    """`advance` is told of each amount that is read from the stream."""
    done = 0
    for block in _blocks(stream):
        log.feed(block)
        position = stream.tell() if stream.seekable() else done + len(block)
        advance(position - done)
        done = position
    return log.close()


def _blocks(stream: io.BufferedReader) -> Iterator[bytes]:
    head = stream.peek(2)[:2]
    if head == b"\x1f\x8b":
        # A job that was killed leaves its archive cut short.
        with contextlib.suppress(EOFError, zlib.error, gzip.BadGzipFile), gzip.GzipFile(fileobj=stream) as archive:
            yield from iter(lambda: archive.read1(MiB), b"")
        return
    blocks = iter(lambda: stream.read(MiB), b"")
    if head in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):  # as PowerShell redirects the output of ssh
        yield from (text.encode() for text in codecs.iterdecode(blocks, "utf-16", "replace"))
    else:
        yield from blocks
