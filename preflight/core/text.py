"""Numbers and other people's text, made fit to print."""

import re
from collections.abc import Iterable

KiB, MiB, GiB, TiB = 2**10, 2**20, 2**30, 2**40
NUMBER_LIMIT = 60  # characters of a number in a user's file, so that a product of a few still fits a float


def size(amount: float) -> str:
    """Write bytes to three digits, as in "31.7 GiB"."""
    for unit, name in ((TiB, "TiB"), (GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB")):
        if amount >= unit:
            value = amount / unit
            if value >= 100:
                return f"{value:.0f} {name}"
            return f"{value:.3g} {name}"
    return f"{max(amount, 0):.0f} bytes"


def age(seconds: float) -> str:
    """Write a span of time in its largest unit, as in "3 days"."""
    for unit, name in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * unit:
            return f"{seconds // unit:.0f} {name}"
    return f"{max(seconds, 0):.0f} s"


def count(number: int, noun: str) -> str:
    """Write a number with its noun, as in "1 rank" and "2 processes"."""
    if number == 1:
        return f"{number} {noun}"
    if noun.endswith("s"):
        return f"{number} {noun}es"
    return f"{number} {noun}s"


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join items for a sentence, as in "a, b and 3 more"."""
    words = [str(item) for item in items]
    if len(words) > most:
        words[most:] = [f"{len(words) - most} more"]
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} and {words[-1]}"


def closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Find the known word that a mistyped one may stand for."""
    import difflib

    matches = difflib.get_close_matches(word, known, 1, cutoff)
    return matches[0] if matches else None


def shorten(text: str, width: int) -> str:
    if len(text) <= width:
        return text
    return text[: width - 3] + "..."


def printable(text: str) -> str:
    """Make one line with no control characters: they are shown as escapes."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def quote(word: object) -> str:
    """Make one shell word that is safe to paste and to print."""
    text = str(word)
    if re.fullmatch(r"(?!=)[\w@%+=:,./-]+", text, re.ASCII):  # zsh expands a leading =
        return text
    if text.isprintable():
        return "'" + text.replace("'", "'\"'\"'") + "'"
    data = re.sub("[\ud800-\udc7f\udd00-\udfff]", "?", text).encode(errors="surrogateescape")  # JSON allows those
    return "$'" + "".join(_ansi_c_letter(byte) for byte in data) + "'"


def _ansi_c_letter(byte: int) -> str:
    """Write a byte as it stands in a shell's $'...'."""
    if 32 <= byte < 127 and byte not in b"'\\":
        return chr(byte)
    return f"\\x{byte:02x}"
