"""Python's tracebacks, picked out from between other ranks' lines."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from preflight.explain import lines
from preflight.explain.catalog import Signature, signature_named, signatures
from preflight.explain.scan import Sighting

_FRAME = re.compile(
    r'\s*File "(?P<path>[^"]*)"?(?:, line (?P<line>\d{1,9}))?'
    r"|│ (?P<rich_path>\S+):(?P<rich_line>\d{1,9}) in "  # as the package rich draws it
)
_EXCEPTION = re.compile(r"(?:\w+\.)*(?!\w*Warning)[A-Z]\w*[a-z]\w*(?:\(\w+\))?(?:: |:?$)")
_CHAINED = re.compile("During handling of the above exception|The above exception was the direct cause")
# These say only that a worker failed. Its own traceback follows them.
_RELAY = re.compile(r"Caught \w+ in (DataLoader|replica|pin memory)|RayTaskError|ProcessRaisedException")
_NO_MESSAGE = re.compile(
    r"""(?x) [DIWEF]\d{4}\ \d | \[[WEI][\ \d] | \[?\d{2,4}[-/]\d\d[-/]\d | \[?(INFO|WARNING|ERROR|DEBUG)\b  # logging
    | \[[\w.]+\]\  | \S+:\d+:\d+\ \[ | wandb: | srun: | .*(\d%\||examples/s|\w*Warning:\ |\{'loss) | ={9} | ``` | \"\"\"
    | [\w.]*(Error|Exception)(:|$)(?<!^Error:)                                                    # another exception
    | Exception\ (raised\ from|ignored) | frame\ \#\d | CUDA\ kernel\ errors\ might | Search\ for\ `cuda  # boilerplate
    """
)
MESSAGE_LINES = 12
GAP = 6  # lines. A frame that stands further above a "Traceback" line is left over from something else


class NumberedText(NamedTuple):
    number: int
    text: str


@dataclass
class Frame:
    path: str
    line: str
    shown: list[NumberedText]  # its place, and its code if the log has that

    @property
    def text(self) -> str:
        return "\n".join(each.text for each in self.shown)


@dataclass
class Raised:
    """One exception."""

    start: NumberedText | None = None  # the line "Traceback (most recent call last):"
    frames: list[Frame] = field(default_factory=list)  # the outermost first
    message: list[NumberedText] = field(default_factory=list)
    chained: bool = False  # it belongs with the exception above it
    line_above: str = ""

    @property
    def origin(self) -> str:
        """The innermost frame. A pasted log may have only its line of code."""
        if self.frames:
            return self.frames[-1].text
        return self.line_above

    @property
    def text(self) -> str:
        return "\n".join(each.text.strip() for each in self.message)

    @property
    def is_relay(self) -> bool:
        return bool(self.message and _RELAY.search(self.message[0].text))


@dataclass(frozen=True)
class Chain:
    """An exception, with those that it led to."""

    exceptions: list[Raised]  # the root first
    relays: list[Raised]  # those that only passed it on from a worker

    @property
    def root(self) -> Raised:
        return self.exceptions[0]

    @property
    def stack(self) -> list[Frame]:
        """All frames, from the program's start to where the root was raised."""
        return [frame for each in (*self.relays, *reversed(self.exceptions)) for frame in each.frames]

    @property
    def text(self) -> str:
        return "\n".join(each.text for each in self.exceptions)


def chain_of(error: Sighting) -> Chain:
    """Read the chain of exceptions that this line is in. A line with no traceback is a chain of one."""
    members: list[Raised] = []
    reached = False
    for raised in _exceptions(_lines_around(error), error):
        if not raised.chained:
            if reached:
                break
            members = []
        members.append(raised)
        reached = reached or raised.message[0].number == error.number
    own = [each for each in members if not each.is_relay]
    if not own:
        return Chain(members, [])
    return Chain(own, [each for each in members if each.is_relay])


def unnoticed_exception(start: Sighting) -> Sighting | None:
    """Find the line that ends a traceback, if the scan did not note it: an exception may have any name."""
    numbered = enumerate(lines.split(start.context)[1:], start.number + 1)
    body = [(number, line) for number, line in numbered if line.writer == start.line.writer]
    if start.warning or not body or not _FRAME.match(body[0][1].text):
        return None
    unindented = [(number, line) for number, line in body if not line.text.startswith(" ")]
    if not unindented:
        return None
    number, line = unindented[0]
    noted = any(each.number == number for each in start.log.sightings)
    if noted or not _EXCEPTION.match(line.text):
        return None
    context = start.context.split(b"\n", number - start.number)[-1]
    before = start.before + start.context.removesuffix(context)
    signature = _signature_of(line.text)
    return replace(start, signature=signature, number=number, line=line, column=0, context=context, before=before)


def _signature_of(exception: str) -> Signature:
    for signature in signatures():
        has_phrase = any(phrase in exception for phrase in signature.says)
        if has_phrase and not signature.near and signature.fits(exception):
            return signature
    return signature_named("exception")


def _lines_around(error: Sighting) -> Iterator[NumberedText]:
    """Yield what the same rank wrote around this line, and the line itself."""
    above = lines.split(error.before)[:-1]
    for number, line in enumerate(above, error.number - len(above)):
        if line.writer == error.line.writer:
            yield NumberedText(number, line.text)
    own, _, below = error.context.partition(b"\n")
    whole = lines.parse(own.partition(b"\r")[0]).text or error.line.text
    yield NumberedText(error.number, lines.from_exception(whole))
    for number, line in enumerate(lines.split(below), error.number + 1):
        if line.writer == error.line.writer:
            yield NumberedText(number, line.text)


def _exceptions(written: Iterable[NumberedText], error: Sighting) -> list[Raised]:
    """Part one rank's lines into exceptions. The line of `error` is one, whatever stands above it."""
    found: list[Raised] = []
    coming = Raised()
    in_message = False
    since_frame = 0
    for line in written:
        since_frame += 1
        if line.number == error.number or (coming.frames and _EXCEPTION.match(line.text)):
            coming.message.append(line)
            found.append(coming)
            coming = Raised(chained=coming.is_relay)
            in_message = True
        elif place := _FRAME.match(line.text):
            shown = NumberedText(line.number, line.text.rstrip("│ "))
            path, number = place["path"] or place["rich_path"], place["line"] or place["rich_line"]
            coming.frames.append(Frame(path or "", number or "", [shown]))
            in_message = False
            since_frame = 0
        elif "most recent call last" in line.text:
            if since_frame > GAP:
                coming.frames.clear()
            if not coming.frames:
                coming.start = NumberedText(line.number, "Traceback (most recent call last):")
            in_message = False
        elif _CHAINED.match(line.text):
            coming.chained = True
            in_message = False
        elif coming.frames and since_frame == 1 and line.text.startswith(("    ", "\t")):
            coming.frames[-1].shown.append(line)
        elif in_message:
            in_message = _continues(found[-1], line, has_prefix=error.line.rank is not None)
            if in_message and line.text:
                found[-1].message.append(line)
        coming.line_above = line.text
    return found


def _continues(raised: Raised, line: NumberedText, has_prefix: bool) -> bool:
    """Whether a line is more of an exception's message. Without a rank's prefix, an empty line mostly ends that."""
    if len(raised.message) >= MESSAGE_LINES:
        return False
    if not line.text:
        return has_prefix or raised.text.endswith(":")
    return not _NO_MESSAGE.match(line.text)
