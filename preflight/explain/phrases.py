"""Finds the signatures' phrases in a block of a log.

One pass of Hyperscan finds the first of each phrase. Only a sample of the places with each is then given, so a phrase
that is repeated a million times costs no more than one that is repeated a hundred.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import hyperscan

from preflight.core.text import KiB
from preflight.explain.catalog import Signature, signatures

OVERLAP = 1000  # bytes past a block's end, for a phrase that begins inside it
CLUSTER = 12 * KiB  # bytes after a phrase's first place, from which a block's sample is taken


class SampleSize(NamedTuple):
    """How many places are given for one phrase."""

    in_block: int
    in_tail: int  # from each end


ERROR_SAMPLE = SampleSize(in_block=4, in_tail=400)
PROGRESS_SAMPLE = SampleSize(in_block=1, in_tail=100)


@cache
def signatures_by_phrase() -> dict[bytes, list[Signature]]:
    table = defaultdict(list)
    for signature in signatures():
        for phrase in signature.says:
            table[phrase.encode()].append(signature)
    return table


def find_phrases(data: bytearray, start: int, end: int, is_tail: bool) -> list[tuple[int, bytes]]:
    """List a sample of the places between `start` and `end` where a phrase begins, in order, each with its phrase."""
    hits = []
    for phrase, first in _first_places(data, start, end).items():
        hits += [(at, phrase) for at in _sample(data, phrase, first, end, is_tail)]
    return sorted(hits)


@cache
def _database() -> hyperscan.Database:
    phrases = list(signatures_by_phrase())
    database = hyperscan.Database()
    database.compile(phrases, list(range(len(phrases))), flags=hyperscan.HS_FLAG_SINGLEMATCH, literal=True)
    return database


def _first_places(data: bytearray, start: int, end: int) -> dict[bytes, int]:
    phrases = list(signatures_by_phrase())
    places = {}

    def note_match(index: int, _from: int, to: int, *_: object) -> None:
        phrase = phrases[index]
        begins = start + to - len(phrase)
        if begins < end:
            places[phrase] = begins

    _database().scan(bytes(memoryview(data)[start : end + OVERLAP]), note_match)
    return places


def _sample(data: bytearray, phrase: bytes, first: int, end: int, is_tail: bool) -> Iterator[int]:
    """Yield a phrase's first and last places in the log's tail. Before that, only the few that come with the first."""
    only_shows_progress = all(signature.phase for signature in signatures_by_phrase()[phrase])
    sample = PROGRESS_SAMPLE if only_shows_progress else ERROR_SAMPLE
    if is_tail:
        from_front, from_back = sample.in_tail, sample.in_tail
    else:
        from_front, from_back = sample.in_block, 0
        end = min(end, first + CLUSTER)

    low, high = first, end + len(phrase) - 1
    for _ in range(from_front):
        at = data.find(phrase, low, high)
        if at < 0:
            return
        yield at
        low = at + len(phrase)
    for _ in range(from_back):
        at = data.rfind(phrase, low, high)
        if at < 0:
            return
        yield at
        high = at
