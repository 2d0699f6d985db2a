"""Python's tracebacks, picked out from between other ranks' lines."""

import re
from dataclasses import replace

from preflight.explain import lines
from preflight.explain.catalog import signature_named, signatures
from preflight.explain.lines import Line
from preflight.explain.scan import Sighting

_FRAME = re.compile(r'\s*File "|│ \S+:\d+ in ')
_LIBRARY = re.compile(r"-packages/|/lib/python\d|<frozen ")
_EXCEPTION = re.compile(r"(?:\w+\.)*(?!\w*Warning)[A-Z]\w*[a-z]\w*(?:: |$)")
FRAMES = 3  # of the user's own, besides the innermost


def _body(start: Sighting) -> list[tuple[int, Line]]:
    """The numbered lines that the same rank wrote after "Traceback"."""
    numbered = enumerate(lines.split(start.context)[1:], start.number + 1)
    return [(number, line) for number, line in numbered if line.writer == start.line.writer]


def unnoticed_exception(start: Sighting) -> Sighting | None:
    """The line that ends a traceback, if the scan did not note it: an exception may have any name."""
    body = _body(start)
    if not body or not _FRAME.match(body[0][1].text):
        return None
    number, line = next(((number, line) for number, line in body if not line.text.startswith(" ")), (0, Line("")))
    if not _EXCEPTION.match(line.text) or start.warning or any(each.number == number for each in start.log.sightings):
        return None
    known = (each for each in signatures() if any(phrase in line.text for phrase in each.says) and each.fits(line.text))
    signature = next((each for each in known if not each.near), signature_named("exception"))
    return replace(start, signature=signature, number=number, line=line, column=0, context=b"")


def leading_to(error: Sighting) -> list[tuple[int, str]]:
    """The traceback before an error, cut to the user's last frames and the innermost one."""
    starts = [
        each
        for each in error.log.sightings
        if each.signature.mark == "traceback" and each.number < error.number and each.line.writer == error.line.writer
    ]
    if not starts or error.offset - starts[-1].offset >= len(starts[-1].context):
        return []
    frames = _frames([(number, line.text) for number, line in _body(starts[-1]) if number < error.number])
    own = [frame for frame in frames[:-1] if not _LIBRARY.search(frame[0][1])]
    shown = [line for frame in own[-FRAMES:] + frames[-1:] for line in frame]
    return [(starts[-1].number, "Traceback (most recent call last):"), *shown] if shown else []


def innermost_frame(error: Sighting) -> str:
    """Its place and its code. A pasted log may have lost the traceback's beginning."""
    above = [text for _, text in leading_to(error)]
    above = above or [line.text for line in lines.split(error.before) if line.writer == error.line.writer][-4:]
    places = [index for index, text in enumerate(above) if _FRAME.match(text)]
    return "\n".join(above[max(places, default=0) :])


def _frames(body: list[tuple[int, str]]) -> list[list[tuple[int, str]]]:
    """Each frame's place, with its line of code. Ranks without a prefix repeat each other's frames."""
    frames: dict[str, list[tuple[int, str]]] = {}
    for (number, text), following in zip(body, [*body[1:], (0, "")], strict=False):
        if _FRAME.match(text):
            code = following[1].startswith("    ") and not _FRAME.match(following[1])
            frames.setdefault(text, [(number, text.rstrip("│ ")), *([following] if code else [])])
    return list(frames.values())
