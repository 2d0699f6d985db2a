"""Chooses the lines that show a cause, and makes them safe to print."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from preflight.core.redaction import redact
from preflight.core.text import printable, shorten
from preflight.explain import tracebacks
from preflight.explain.scan import Log, Sighting
from preflight.explain.weigh import Clue

WIDEST = 400  # characters of one line
LEAD_IN = 60  # characters that are kept before a phrase deep in a long line
MOST_LINES = 3


@dataclass(frozen=True)
class QuotedLine:
    file: str
    line: int
    text: str


def evidence_for(clues: Sequence[Clue]) -> tuple[QuotedLine, ...]:
    """Quote the best line, and up to two more that show the same cause in another way."""
    best = clues[0]
    if best.cause == "script-error":
        log = best.sighting.log
        frames = [
            QuotedLine(log.name, each.number, _safe(each.text, log)) for each in tracebacks.leading_to(best.sighting)
        ]
        return (*frames, _quote(best.sighting))

    by_signature: dict[str, Sighting] = {}
    for clue in clues:
        if clue.cause == best.cause:
            by_signature.setdefault(clue.sighting.signature.id, clue.sighting)
    by_place: dict[tuple[str, int], Sighting] = {}
    for sighting in list(by_signature.values())[:MOST_LINES]:
        by_place.setdefault((sighting.log.name, sighting.number), sighting)
    return quote_all(by_place[place] for place in sorted(by_place))


def quote_all(sightings: Iterable[Sighting]) -> tuple[QuotedLine, ...]:
    """Quote those that stand in a log. What was observed from outside has no line."""
    return tuple(_quote(each) for each in sightings if not each.observed)


def _quote(sighting: Sighting) -> QuotedLine:
    text = sighting.line.text
    if sighting.column > WIDEST // 2:
        kept = len(text) - sighting.column + LEAD_IN
        text = "..." + redact(text, sighting.log.secrets)[-kept:]
    return QuotedLine(sighting.log.name, sighting.number, _safe(text.strip(), sighting.log))


def _safe(text: str, log: Log) -> str:
    """Take out secrets and control characters, and cut the line to size."""
    redacted = redact(text, log.secrets)
    return shorten(printable(redacted.expandtabs(4)), WIDEST)
