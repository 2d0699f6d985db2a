"""Lines for an 80-column terminal. Whatever passes through here is free of control characters."""

import re
import textwrap
from collections.abc import Sequence

from preflight.core.text import printable

WIDTH = 80
GAP = 2  # between columns
_COLOURS = {
    "pass": 32,
    "unknown": 36,
    "warn": 33,
    "FAIL": 31,
    "No blockers": 32,
    "Ready": 32,
    "Not ready": 31,
    "Next to nothing was checked": 36,
}
_LABEL = rf"(?m)^({'|'.join(_COLOURS)})(?=[ :;])"


def wrap(text: str, first: str = "", rest: str | None = None, *, width: int = WIDTH) -> list[str]:
    """Wrap prose after the prefix `first`, and continue it after `rest` or under its own start."""
    if rest is None:
        rest = " " * len(first)
    lines = textwrap.wrap(
        printable(text),
        width,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines or [first.rstrip()]


def after(prefix: str, lines: Sequence[str]) -> list[str]:
    """Put a prefix before the first line, and indent the others as far."""
    first, *others = lines
    return [prefix + first, *(" " * len(prefix) + line for line in others)]


def columns(rows: Sequence[tuple[str, str]]) -> list[str]:
    """Draw a table of names beside their wrapped texts."""
    from tabulate import tabulate  # slow to load, and the default view of a check has no use for it

    name_width = max((len(printable(name)) for name, _ in rows), default=0)
    cells = []
    for name, text in rows:
        lines = wrap(text, width=WIDTH - name_width - GAP)
        cells.append((printable(name), "\n".join(lines)))
    return tabulate(cells, tablefmt="plain", disable_numparse=True).splitlines()


def advice(text: str, indent: str = "  ") -> list[str]:
    """Lay a fix out: its prose is wrapped, and its indented lines stay whole for pasting."""
    lines = []
    for line in text.split("\n"):
        if line.startswith("  "):
            lines.append(indent + printable(line))
        elif line:
            lines += wrap(line, indent)
    return lines


def coloured(text: str) -> str:
    """Colour the statuses and the verdict."""
    return re.sub(_LABEL, lambda label: f"\x1b[1;{_COLOURS[label[1]]}m{label[1]}\x1b[0m", text)
