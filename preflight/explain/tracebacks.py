"""Python's tracebacks, picked out from between other ranks' lines."""

import re
from dataclasses import replace
from typing import NamedTuple

from preflight.explain import lines
from preflight.explain.catalog import Signature, signature_named, signatures
from preflight.explain.scan import Sighting

_FRAME = re.compile(r'\s*File "|│ \S+:\d+ in ')
_LIBRARY = re.compile(r"-packages/|/lib/python\d|<frozen ")
_EXCEPTION = re.compile(r"(?:\w+\.)*(?!\w*Warning)[A-Z]\w*[a-z]\w*(?:: |$)")
FRAMES = 3  # of the user's own, besides the innermost
LINES_ABOVE = 4  # are searched for a frame where the traceback's beginning is lost


class NumberedText(NamedTuple):
    number: int
    text: str


def unnoticed_exception(start: Sighting) -> Sighting | None:
    """Find the line that ends a traceback, if the scan did not note it: an exception may have any name."""
    body = _body(start)
    if start.warning or not body or not _FRAME.match(body[0][1].text):
        return None
    unindented = [(number, line) for number, line in body if not line.text.startswith(" ")]
    if not unindented:
        return None
    number, line = unindented[0]
    noted = any(each.number == number for each in start.log.sightings)
    if noted or not _EXCEPTION.match(line.text):
        return None
    return replace(start, signature=_signature_of(line.text), number=number, line=line, column=0, context=b"")


def leading_to(error: Sighting) -> list[NumberedText]:
    """Give the traceback before an error, cut to the user's last frames and the innermost one."""
    start = _start_of(error)
    if start is None:
        return []
    frames = _frames([NumberedText(number, line.text) for number, line in _body(start) if number < error.number])
    if not frames:
        return []
    *outer, innermost = frames
    own = [frame for frame in outer if not _LIBRARY.search(frame[0].text)]
    shown = [NumberedText(start.number, "Traceback (most recent call last):")]
    for frame in [*own[-FRAMES:], innermost]:
        shown += frame
    return shown


def innermost_frame(error: Sighting) -> str:
    """Give the place and the code that raised an error. A pasted log may have lost the traceback's beginning."""
    above = [each.text for each in leading_to(error)]
    if not above:
        same_writer = [line.text for line in lines.split(error.before) if line.writer == error.line.writer]
        above = same_writer[-LINES_ABOVE:]
    places = [index for index, text in enumerate(above) if _FRAME.match(text)]
    return "\n".join(above[max(places, default=0) :])


def _signature_of(exception: str) -> Signature:
    for signature in signatures():
        has_phrase = any(phrase in exception for phrase in signature.says)
        if has_phrase and not signature.near and signature.fits(exception):
            return signature
    return signature_named("exception")


def _start_of(error: Sighting) -> Sighting | None:
    """Find the same rank's last "Traceback" line, if the text that was kept with it reaches the error."""
    for each in reversed(error.log.sightings):
        is_earlier_traceback = each.signature.mark == "traceback" and each.number < error.number
        if is_earlier_traceback and each.line.writer == error.line.writer:
            reaches = error.offset - each.offset < len(each.context)
            return each if reaches else None
    return None


def _body(start: Sighting) -> list[tuple[int, lines.LogLine]]:
    """List the numbered lines that the same rank wrote after "Traceback"."""
    numbered = enumerate(lines.split(start.context)[1:], start.number + 1)
    return [(number, line) for number, line in numbered if line.writer == start.line.writer]


def _frames(body: list[NumberedText]) -> list[list[NumberedText]]:
    """Pair each frame's place with its line of code. Ranks without a prefix repeat each other's frames."""
    frames: dict[str, list[NumberedText]] = {}
    for index, place in enumerate(body):
        if not _FRAME.match(place.text) or place.text in frames:
            continue
        following = body[index + 1 : index + 2]
        code = [each for each in following if each.text.startswith("    ") and not _FRAME.match(each.text)]
        frames[place.text] = [NumberedText(place.number, place.text.rstrip("│ ")), *code]
    return list(frames.values())
