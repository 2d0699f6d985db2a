"""Picks the lines that matter out of a log of any size, in bounded memory.

One pass of Hyperscan finds the first of each phrase in a block. Only a sample of the lines with each is then read, so a
phrase that is repeated a million times costs no more than one that is repeated a hundred.
"""

import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache

import hyperscan

from preflight.core.text import KiB, MiB
from preflight.explain import lines
from preflight.explain.catalog import Signature, signatures
from preflight.explain.lines import Line

BLOCK = MiB
TAIL = 512 * KiB  # the end of a log, where most crashes are, is read more closely
ERROR_SAMPLE, PROGRESS_SAMPLE = (4, 400), (1, 100)  # lines read for each phrase: in a block, and in the tail
REACH = 1000  # bytes of a line that are read on each side of a phrase
NEAR = 1500
CONTEXT = 12 * KiB  # room for a traceback
WORDINGS, REPEATS = 32, 4  # what is kept of one signature: so many wordings, so many times each

_WARNING = re.compile(r"[Ww]arning\b|WARNING|\[W[ \d]|^W\d{4} |(?<!=)\b(?:INFO|DEBUG)\b")
_IGNORED = re.compile(rb"Exception ignored|--- Logging error")
_NO_DIGITS = str.maketrans("", "", "0123456789")


@dataclass(frozen=True, kw_only=True)
class Moment:
    """How far the job had got."""

    phase: str | None = None
    step: str | None = None  # as a progress bar shows it: "610/1000"
    steps: int = 0  # lines that showed progress so far


@dataclass(frozen=True, kw_only=True, eq=False)
class Sighting:
    signature: Signature
    log: "Log"
    offset: int  # where its line begins
    number: int
    line: Line
    column: int
    warning: bool  # logged as something that the program goes on after
    moment: Moment
    context: bytes  # a traceback's or a summary's lines, from this one on
    before: bytes = b""  # the lines above an exception


class Log:
    """Feed it bytes, close it, and read `sightings`."""

    def __init__(self, name: str, rank: int | None = None, secrets: Collection[str] = ()) -> None:
        self.name = name
        self.rank = rank  # where the whole file is one rank's
        self.secrets = secrets  # never quoted, besides what has a secret's shape
        self.sightings: list[Sighting] = []
        self.moment = Moment()
        self.lines = 1  # the number of the line that the scan has reached
        self._buffer = bytearray()
        self._start = 0  # the buffer's bytes before this were scanned, and stay as context
        self._dropped = 0
        self._recent_steps: deque[str] = deque(maxlen=8)
        self._kept: dict[Signature, dict[str, list[Sighting]]] = defaultdict(dict)

    def feed(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) >= BLOCK + TAIL:
            self._scan(len(self._buffer) - TAIL, closely=False)

    def close(self) -> "Log":
        self._scan(len(self._buffer), closely=True)
        kept = [each for wordings in self._kept.values() for repeats in wordings.values() for each in repeats]
        self.sightings = sorted(kept, key=lambda each: each.offset)
        self._buffer = bytearray()
        return self

    def _scan(self, end: int, closely: bool) -> None:
        data, counted = self._buffer, self._start
        firsts = _first_places(data, counted, end)
        hits = [(at, phrase) for phrase, first in firsts.items() for at in _places(data, phrase, first, end, closely)]
        read: set[tuple[int, Signature]] = set()
        for at, phrase in sorted(hits):
            self.lines += data.count(b"\n", counted, at)
            counted = at
            first, last = _line_around(data, at)
            line = lines.parse(data[first:last])
            for signature in _by_phrase()[phrase]:
                if (first, signature) not in read and _matches(signature, line, data, first, last):
                    read.add((first, signature))
                    self._note(signature, line, max(line.text.find(phrase.decode()), 0), data, first)
        self.lines += data.count(b"\n", counted, end)
        self._start = min(end, CONTEXT)
        self._dropped += end - self._start
        del self._buffer[: end - self._start]

    def _note(self, signature: Signature, line: Line, column: int, data: bytearray, first: int) -> None:
        self._advance(signature, line)
        if signature.phase and not signature.mark:
            return
        warning = bool(_WARNING.search(line.text, 0, column)) or "etrying" in line.text or _is_ignored(data, first)
        context = bytes(data[first : first + CONTEXT]) if signature.mark in ("traceback", "summary") else b""
        before = bytes(data[max(first - NEAR, 0) : first]) if signature.id == "exception" else b""
        sighting = Sighting(
            signature=signature, log=self, offset=self._dropped + first, number=self.lines, line=line, column=column,
            warning=warning, moment=self.moment, context=context, before=before,
        )  # fmt: skip
        # Tracebacks all begin alike, so they are told apart by their place.
        self._keep(sighting, str(sighting.offset) if context else line.text.translate(_NO_DIGITS))

    def _advance(self, signature: Signature, line: Line) -> None:
        phase, step, steps = self.moment.phase, self.moment.step, self.moment.steps
        if signature.mark == "start":
            phase = step = None
        elif signature.mark == "step":
            found = re.search(signature.when, line.text)
            shown = found.groupdict().get("step") if found else None
            if (shown or line.text) in self._recent_steps:  # every rank draws its bar again as it dies
                return
            self._recent_steps.append(shown or line.text)
            step, steps = shown or step, steps + 1
        if signature.phase and not (phase and signature.phase == "startup"):  # NCCL also connects later on
            phase = signature.phase
        self.moment = Moment(phase=phase, step=step, steps=steps)

    def _keep(self, sighting: Sighting, wording: str) -> None:
        """Keep the first and the latest of everything."""
        wordings = self._kept[sighting.signature]
        repeats = wordings.setdefault(wording, [])
        repeats.append(sighting)
        if len(repeats) > REPEATS:
            del repeats[REPEATS // 2]
        if len(wordings) > WORDINGS:
            del wordings[list(wordings)[WORDINGS // 4]]


@cache
def _by_phrase() -> dict[bytes, list[Signature]]:
    table = defaultdict(list)
    for signature in signatures():
        for phrase in signature.says:
            table[phrase.encode()].append(signature)
    return table


@cache
def _database() -> hyperscan.Database:
    phrases = list(_by_phrase())
    database = hyperscan.Database()
    database.compile(phrases, list(range(len(phrases))), flags=hyperscan.HS_FLAG_SINGLEMATCH, literal=True)
    return database


def _first_places(data: bytearray, start: int, end: int) -> dict[bytes, int]:
    """Where each phrase first begins, from `start` up to `end`."""
    phrases, ends = list(_by_phrase()), {}
    _database().scan(
        bytes(memoryview(data)[start : end + REACH]),
        lambda index, _, to, *__: ends.update({phrases[index]: start + to}),
    )
    return {phrase: to - len(phrase) for phrase, to in ends.items() if to - len(phrase) < end}


def _places(data: bytearray, phrase: bytes, first: int, end: int, closely: bool) -> Iterator[int]:
    """In the log's tail, its first and last places. Before that, only the few that come with the first."""
    sample = (PROGRESS_SAMPLE if all(each.phase for each in _by_phrase()[phrase]) else ERROR_SAMPLE)[closely]
    start, end = first, (end if closely else min(end, first + CONTEXT)) + len(phrase) - 1
    for _ in range(sample):
        if (at := data.find(phrase, start, end)) < 0:
            return
        yield at
        start = at + len(phrase)
    for _ in range(sample if closely else 0):
        if (end := data.rfind(phrase, start, end)) < 0:
            return
        yield end


def _line_around(data: bytearray, at: int) -> tuple[int, int]:
    low, high = max(at - REACH, 0), at + REACH
    ends = [end for end in (data.find(b"\n", at, high), data.find(b"\r", at, high)) if end >= 0]
    return max(low, data.rfind(b"\n", low, at) + 1, data.rfind(b"\r", low, at) + 1), min(ends, default=high)


def _matches(signature: Signature, line: Line, data: bytearray, first: int, last: int) -> bool:
    if line.text.startswith("│"):  # a rich traceback quotes the code around each frame
        return False
    return signature.fits(line.text) and bool(
        not signature.near or re.search(signature.near.encode(), data[max(first - NEAR, 0) : last])
    )


def _is_ignored(data: bytearray, first: int) -> bool:
    """Whether the line ends a traceback that Python printed and went on after, as from a destructor."""
    low = max(first - NEAR, 0)
    notice = max((found.end() for found in _IGNORED.finditer(data, low, first)), default=None)
    return notice is not None and not re.search(rb"(Error|Exception): ", data[notice:first])
