"""Lines for an 80-column terminal. Whatever passes through here is free of control characters."""

import re
import textwrap

from preflight.core.text import printable

WIDTH = 80
_COLOURS = {
    "pass": 32,
    "unknown": 36,
    "warn": 33,
    "FAIL": 31,
    "No blockers": 32,
    "Not ready": 31,
    "Next to nothing was checked": 36,
}
_LABEL = re.compile(rf"(?m)^({'|'.join(_COLOURS)})(?=[ :;])")


def wrap(text: str, first: str = "", rest: str | None = None) -> list[str]:
    """Prose, after the prefix `first`, and continued after `rest` or under its own start."""
    rest = " " * len(first) if rest is None else rest
    lines = textwrap.wrap(
        printable(text), WIDTH, initial_indent=first, subsequent_indent=rest,
        break_long_words=False, break_on_hyphens=False,
    )  # fmt: skip
    return lines or [first.rstrip()]


def advice(text: str, indent: str = "  ") -> list[str]:
    """A fix: its prose is wrapped, and its indented lines stay whole for pasting."""
    lines = []
    for line in filter(None, text.split("\n")):
        lines += [indent + printable(line)] if line.startswith("  ") else wrap(line, indent)
    return lines


def coloured(text: str) -> str:
    """Colour the statuses and the verdict."""
    return _LABEL.sub(lambda label: f"\x1b[1;{_COLOURS[label[1]]}m{label[1]}\x1b[0m", text)
