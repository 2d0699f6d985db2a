"""Chooses the lines that show a cause, and makes them safe to print."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from preflight.core.redaction import redact
from preflight.core.text import printable, shorten
from preflight.explain import blame, lines
from preflight.explain.scan import Log, Sighting
from preflight.explain.tracebacks import Chain, NumberedText, Raised
from preflight.explain.weigh import Clue

WIDEST = 400  # characters of one line
WIDEST_MESSAGE = 2000  # of one line of an exception's message
LEAD_IN = 60  # characters that are kept before a phrase deep in a long line
MOST_LINES = 3
_ROUTINE = re.compile(r"%\||loss|INFO|WARN|Warning|^[WI]\d{4} |\[W")


@dataclass(frozen=True)
class QuotedLine:
    file: str
    line: int
    text: str


def evidence_for(clues: Sequence[Clue], raised: Clue | None) -> tuple[QuotedLine, ...]:
    """Quote the exception, if there is one, with the best line and up to two that show the same cause another way."""
    by_place: dict[tuple[str, int], QuotedLine] = {}
    said = ""
    if raised and raised.chain:
        said = raised.chain.text
        for line in _quote_chain(raised.chain, raised.sighting.log):
            by_place[line.file, line.line] = line

    by_signature: dict[str, Sighting] = {}
    for clue in clues:
        another_exception = raised and clue.chain and clue is not clues[0]
        if clue.cause == clues[0].cause and not another_exception:
            by_signature.setdefault(clue.sighting.signature.id, clue.sighting)
    fresh = [each for each in by_signature.values() if each.line.text.strip() not in said]
    for line in quote_all(fresh[:MOST_LINES]):
        by_place.setdefault((line.file, line.line), line)
    return tuple(by_place[place] for place in sorted(by_place))


def telling_exceptions(chain: Chain) -> list[Raised]:
    """Pick the root, and the last two of the others that say more than it does."""
    telling = [chain.root]
    for raised in chain.exceptions[1:]:
        words = raised.text.partition(": ")[2]
        if not any(words in each.text for each in telling):
            telling.append(raised)
    return telling[:1] + telling[1:][-2:]


def _quote_chain(chain: Chain, log: Log) -> list[QuotedLine]:
    """Quote the user's last frame, the innermost frame, and the messages whole."""
    places: list[NumberedText] = []
    for frame in (blame.last_own_frame(chain), *chain.root.frames[-1:]):
        if frame:
            places += frame.shown
    starts = [each.start for each in (*chain.relays, *chain.exceptions) if each.start]
    if places and starts and min(starts) < min(places):
        places.append(min(starts))
    quoted = [QuotedLine(log.name, each.number, safe(each.text, log)) for each in places]
    for raised in telling_exceptions(chain):
        quoted += [QuotedLine(log.name, each.number, safe(each.text, log, WIDEST_MESSAGE)) for each in raised.message]
    return quoted


def last_words(ending: Sighting) -> tuple[QuotedLine, ...]:
    """Quote the line just above the launcher's first sign of the end, where sys.exit("...") leaves its message."""
    above = lines.split(ending.before)[:-1]
    for distance, line in enumerate(reversed(above), 1):
        if line.text.startswith(" ") or _ROUTINE.search(line.text):
            break
        if line.text:
            return (QuotedLine(ending.log.name, ending.number - distance, safe(line.text, ending.log)),)
    return ()


def quote_all(sightings: Iterable[Sighting]) -> tuple[QuotedLine, ...]:
    """Quote those that stand in a log. What was observed from outside has no line."""
    return tuple(_quote(each) for each in sightings if not each.observed)


def _quote(sighting: Sighting) -> QuotedLine:
    text = sighting.line.text
    if sighting.column > WIDEST // 2:
        kept = len(text) - sighting.column + LEAD_IN
        text = "..." + redact(text, sighting.log.secrets)[-kept:]
    return QuotedLine(sighting.log.name, sighting.number, safe(text.strip(), sighting.log))


def safe(text: str, log: Log, width: int = WIDEST) -> str:
    """Take out secrets and control characters, and cut the line to size."""
    redacted = redact(text, log.secrets)
    return shorten(printable(redacted.expandtabs(4)), width)
