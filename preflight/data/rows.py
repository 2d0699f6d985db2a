"""Parses the start of a text file into rows, and refuses only what the job's loader refuses.

Each parser takes the text and whether that is all of the file. It yields (place, row), and raises `BadRow`, or
`Unjudged` where it can't go on without knowing more than the loader's documented habits.
"""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from preflight.core.text import printable

Rows = Iterator[tuple[str, Any]]
SPACE = re.compile(r"[ \t\r\n]*")
CUT_MARGIN = 16  # an error this near to the end of a sample may be a literal or an escape that we cut
LAST_ROW = "\x1e"  # put after a CSV file, where only an open quote can swallow it


class BadRow(Exception):
    """The loader would refuse the file. `detail` completes "FILE ..."."""

    def __init__(self, detail: str, advice: str = "") -> None:
        super().__init__(detail)
        self.detail = detail
        self.advice = advice


class Unjudged(Exception):
    """The rest of the file is left unread."""


def json_rows(text: str, whole: bool) -> Rows:
    """Parse as the json builder of `datasets` does: one array, or objects with any white space between them."""
    text = text.removeprefix("\ufeff")
    start = _after_space(text, 0)
    if text.startswith("[", start):
        return _array(text, start, whole, lenient=True)
    return _objects(text, start, whole)


def json_document(text: str, whole: bool) -> Rows:
    """Parse as json.load does."""
    _refuse_mark(text)
    start = _after_space(text, 0)
    if text.startswith("[", start):
        yield from _array(text, start, whole, lenient=False)
        return
    row, end = _decode(json.JSONDecoder(), text, start, whole)
    _refuse_more(text, end)
    yield "row 1", row


def json_lines(text: str, whole: bool) -> Rows:
    """Parse as json.loads of each line does. A script may skip blank lines."""
    _refuse_mark(text)
    lines = io.StringIO(text, newline=None).readlines()
    if not whole:
        del lines[-1:]
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            yield f"line {number}", json.loads(line.strip())
        except json.JSONDecodeError as error:
            raise _bad_json(error, number) from None


def csv_rows(text: str, whole: bool, delimiter: str) -> Rows:
    """Parse as pandas does. Where the first row is longer than the header, its first fields are an index."""
    reader = csv.reader(io.StringIO(text.removeprefix("\ufeff") + "\n" + LAST_ROW, newline=""), delimiter=delimiter)
    header: list[str] = []
    width = 0
    line = 1
    for fields in reader:
        place, line = f"line {line}", reader.line_num + 1
        if fields == [LAST_ROW] or not delimiter.join(fields).strip(" \t"):
            continue
        if fields[-1].endswith(LAST_ROW):
            if whole:
                raise BadRow(f"has a quote on {place} that is never closed", 'Inside quotes, write a quote as "".')
            return
        if not header:
            header = [name or f"Unnamed: {at}" for at, name in enumerate(fields)]
            if len(set(header)) < len(header):  # pandas numbers them
                raise Unjudged
            continue
        width = width or max(len(header), len(fields))
        if len(fields) > width:
            advice = f"Put a field that holds {delimiter!r} in double quotes."
            if len(header) == 1:
                advice += " Its header has one field: look for another separator, or for a title above the header."
            raise BadRow(f"has {len(fields)} fields on {place}, not {width}", advice)
        values = fields[width - len(header) :]
        yield place, dict.fromkeys(header, "") | dict(zip(header, values, strict=False))


def _objects(text: str, position: int, whole: bool) -> Rows:
    decoder = json.JSONDecoder()
    line = 1 + text.count("\n", 0, position)
    while position < len(text):
        row, end = _decode(decoder, text, position, whole)
        if not isinstance(row, dict):
            if row is None:  # which pyarrow's releases treat differently
                raise Unjudged
            raise BadRow(f"has no JSON object on line {line}", 'Write each row as {"column": ...}.')
        yield f"line {line}", row
        following = _after_space(text, end)
        line += text.count("\n", position, following)
        position = following


def _array(text: str, start: int, whole: bool, lenient: bool) -> Rows:
    """Parse an array's items. The `lenient` parser of pandas takes control characters, and a comma before a brace."""
    decoder = json.JSONDecoder(strict=not lenient)
    position = _after_space(text, start + 1)
    number = 0
    while number or not text.startswith("]", position):
        row, end = _decode(decoder, text, position, whole, lenient)
        number += 1
        yield f"row {number}", row
        position = _after_space(text, end)
        if text.startswith("]", position):
            break
        if not text.startswith(",", position):
            if not whole and position >= len(text) - CUT_MARGIN:
                return
            raise _bad_json(json.JSONDecodeError("Expecting ',' or ']'", text, position))
        position = _after_space(text, position + 1)
    _refuse_more(text, position + 1)


def _decode(decoder: json.JSONDecoder, text: str, position: int, whole: bool, lenient: bool = False) -> tuple[Any, int]:
    try:
        return decoder.raw_decode(text, position)
    except json.JSONDecodeError as error:
        is_at_the_end = error.pos >= len(text) - CUT_MARGIN or error.msg.startswith("Unterminated string")
        is_infinity = text.startswith(("Inf", "-Inf"), error.pos)  # which some of pyarrow's releases take
        is_comma_before_brace = text[error.pos : error.pos + 200].lstrip(", \t\r\n").startswith("}")
        if (is_at_the_end and not whole) or is_infinity or (lenient and is_comma_before_brace):
            raise Unjudged from None
        raise _bad_json(error) from None


def _bad_json(error: json.JSONDecodeError, line: int | None = None) -> BadRow:
    reason = error.msg.removesuffix(" at").removesuffix(" starting")
    advice = f"Mend or remove that row. At column {error.colno}: {printable(reason)}."
    return BadRow(f"is not valid JSON on line {line or error.lineno}", advice)


def _refuse_more(text: str, end: int) -> None:
    position = _after_space(text, end)
    if position < len(text):
        line = 1 + text.count("\n", 0, position)
        advice = "This loader would read it as one document. Make it one array of objects."
        raise BadRow(f"goes on after its first JSON value, on line {line}", advice)


def _refuse_mark(text: str) -> None:
    if text.startswith("\ufeff"):
        raise BadRow("begins with a byte-order mark", 'Save it as UTF-8 without BOM, or open it as "utf-8-sig".')


def _after_space(text: str, position: int) -> int:
    match = SPACE.match(text, position)
    return match.end() if match else position
