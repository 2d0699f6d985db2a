"""Picks the lines that matter out of a log of any size, in bounded memory."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from preflight.core.text import KiB, MiB
from preflight.explain import lines
from preflight.explain.catalog import Signature, signature_named, signatures
from preflight.explain.lines import LogLine
from preflight.explain.phrases import find_phrases, signatures_by_phrase
from preflight.explain.progress import LoggedProgress, Moment

BLOCK = MiB
TAIL = 512 * KiB  # the end of a log, where most crashes are, is read more closely
REACH = 1000  # bytes of a line that are read on each side of a phrase
NEAR = 1500  # bytes above a line that count as near it
CONTEXT = 24 * KiB  # room for a traceback, on each side of an exception
WORDINGS = 32  # are kept of one signature
REPEATS = 4  # are kept of one wording

_WARNING = re.compile(r"[Ww]arning\b|WARNING|\[W[ \d]|^W\d{4} |(?<!=)\b(?:INFO|DEBUG)\b")
_IGNORED = re.compile(rb"Exception ignored|--- Logging error")
_ANY_EXCEPTION = re.compile(r"(\w+\.)+[A-Z]\w+: ")
_NO_DIGITS = str.maketrans("", "", "0123456789")


@dataclass(frozen=True, kw_only=True, eq=False)
class Sighting:
    signature: Signature
    log: "Log"
    offset: int  # where its line begins
    number: int
    line: LogLine
    column: int
    warning: bool  # logged as something that the program goes on after
    moment: Moment
    context: bytes  # the lines from this one on, of a traceback, an exception or a summary
    before: bytes = b""  # the lines above a traceback, an exception or the launcher's end
    observed: bool = False  # it was seen from outside, by `run --watch`, and stands in no line


class Log:
    """Feed it bytes, close it, and read `sightings`."""

    def __init__(self, name: str, rank: int | None = None, secrets: Collection[str] = ()) -> None:
        self.name = name
        self.rank = rank  # where the whole file is one rank's
        self.secrets = secrets  # never quoted, besides what has a secret's shape
        self.sightings: list[Sighting] = []
        self.lines = 1  # the number of the line that the scan has reached
        self._buffer = bytearray()
        self._start = 0  # the buffer's bytes before this were scanned, and stay as context
        self._dropped = 0
        self._progress = LoggedProgress()
        self._kept: dict[Signature, dict[str, list[Sighting]]] = defaultdict(dict)

    @property
    def moment(self) -> Moment:
        return self._progress.moment

    def feed(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) >= BLOCK + TAIL:
            self._scan(len(self._buffer) - TAIL, is_tail=False)

    def close(self) -> "Log":
        self._scan(len(self._buffer), is_tail=True)
        self._buffer = bytearray()
        kept = []
        for wordings in self._kept.values():
            for repeats in wordings.values():
                kept += repeats
        self.sightings = sorted(kept, key=lambda each: each.offset)
        return self

    def observe(self, signature: Signature, rank: int | None = None) -> None:
        """Add what was seen to happen after the last line of this closed log."""
        sighting = Sighting(
            signature=signature,
            log=self,
            offset=self._dropped + self._start + 1,
            number=self.lines + 1,
            line=LogLine("", rank),
            column=0,
            warning=False,
            moment=self.moment,
            context=b"",
            observed=True,
        )
        self.sightings.append(sighting)

    def observe_failure(self, code: int) -> None:
        """Add that the job of this closed log ended with this exit code, which is negative for a signal."""
        self.observe(signature_named("launcher-gave-up"))
        for signature in signatures():
            if code in signature.exit_codes:
                self.observe(signature)

    def _scan(self, end: int, is_tail: bool) -> None:
        """Note the lines up to `end` of the buffer, and drop all of that but some context."""
        data = self._buffer
        counted = self._start
        noted: set[tuple[int, Signature]] = set()
        for at, phrase in find_phrases(data, self._start, end, is_tail):
            self.lines += data.count(b"\n", counted, at)
            counted = at
            first, last = _line_around(data, at)
            line = lines.parse(data[first:last])
            for signature in signatures_by_phrase()[phrase]:
                if (first, signature) not in noted and _matches(signature, line, data, first, last):
                    noted.add((first, signature))
                    column = max(line.text.find(phrase.decode()), 0)
                    self._note(signature, line, column, first)
        self.lines += data.count(b"\n", counted, end)
        self._start = min(end, CONTEXT)
        self._dropped += end - self._start
        del self._buffer[: end - self._start]

    def _note(self, signature: Signature, line: LogLine, column: int, first: int) -> None:
        """Record a line that begins at `first` in the buffer."""
        self._progress.advance(signature, line.text)
        only_shows_phase = signature.phase and not signature.mark
        if only_shows_phase:
            return
        data = self._buffer
        offset = self._dropped + first
        wording = line.text.translate(_NO_DIGITS)
        context = before = b""
        is_heading = signature.mark in ("traceback", "summary")
        if is_heading or (signature.cause and _is_exception(line, data, first)):
            before = bytes(data[max(first - CONTEXT, 0) : first])
            context = bytes(data[first : first + CONTEXT])
        elif signature.mark in ("exit", "trouble"):
            before = bytes(data[max(first - NEAR, 0) : first])
        if is_heading:
            wording = str(offset)  # they all begin alike, so they are told apart by their place
        sighting = Sighting(
            signature=signature,
            log=self,
            offset=offset,
            number=self.lines,
            line=line,
            column=column,
            warning=_reads_as_warning(line, column) or _is_ignored(data, first),
            moment=self.moment,
            context=context,
            before=before,
        )
        self._keep(sighting, wording)

    def _keep(self, sighting: Sighting, wording: str) -> None:
        """Keep the first and the latest of everything."""
        wordings = self._kept[sighting.signature]
        repeats = wordings.setdefault(wording, [])
        repeats.append(sighting)
        if len(repeats) > REPEATS:
            del repeats[REPEATS // 2]
        if len(wordings) > WORDINGS:
            del wordings[list(wordings)[WORDINGS // 4]]


def _line_around(data: bytearray, at: int) -> tuple[int, int]:
    """Find where the line that holds `at` begins and ends, within REACH of it."""
    low = max(at - REACH, 0)
    high = at + REACH
    first = max(low, data.rfind(b"\n", low, at) + 1, data.rfind(b"\r", low, at) + 1)
    breaks = (data.find(b"\n", at, high), data.find(b"\r", at, high))
    last = min((place for place in breaks if place >= 0), default=high)
    return first, last


def _matches(signature: Signature, line: LogLine, data: bytearray, first: int, last: int) -> bool:
    if line.text.startswith("│"):  # a rich traceback quotes the code around each frame
        return False
    if not signature.fits(line.text):
        return False
    if not signature.near:
        return True
    return bool(re.search(signature.near.encode(), data[max(first - NEAR, 0) : last]))


def _is_exception(line: LogLine, data: bytearray, first: int) -> bool:
    """Whether the line names an exception, or has the form of one and stands under a frame."""
    if lines.holds_exception(line.text):
        return True
    return bool(_ANY_EXCEPTION.match(line.text)) and b'File "' in data[max(first - NEAR, 0) : first]


def _reads_as_warning(line: LogLine, column: int) -> bool:
    return bool(_WARNING.search(line.text, 0, column)) or "etrying" in line.text


def _is_ignored(data: bytearray, first: int) -> bool:
    """Whether the line ends a traceback that Python printed and went on after, as from a destructor."""
    low = max(first - NEAR, 0)
    notice = max((found.end() for found in _IGNORED.finditer(data, low, first)), default=None)
    return notice is not None and not re.search(rb"(Error|Exception): ", data[notice:first])
