"""Numbers and other people's text, made fit to print."""

import re
from collections.abc import Iterable

KiB, MiB, GiB, TiB = 2**10, 2**20, 2**30, 2**40


def size(amount: float) -> str:
    """Bytes to three digits, as in "31.7 GiB"."""
    for unit, name in ((TiB, "TiB"), (GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB")):
        if amount >= unit:
            value = amount / unit
            return f"{value:.0f} {name}" if value >= 100 else f"{value:.3g} {name}"
    return f"{max(amount, 0):.0f} bytes"


def age(seconds: float) -> str:
    for unit, name in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * unit:
            return f"{seconds // unit:.0f} {name}"
    return f"{max(seconds, 0):.0f} s"


def count(number: int, noun: str) -> str:
    """As in "1 rank" and "2 processes"."""
    return f"{number} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def listing(items: Iterable[object], most: int = 8) -> str:
    """As in "a, b and 3 more"."""
    words = [str(item) for item in items]
    if len(words) > most:
        words[most:] = [f"{len(words) - most} more"]
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known word that a mistyped one may stand for."""
    import difflib

    return next(iter(difflib.get_close_matches(word, known, 1, cutoff)), None)


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def printable(text: str) -> str:
    """One line with no control characters: they are shown as escapes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def quote(word: object) -> str:
    """One shell word that is safe to paste and to print."""
    text = str(word)
    if re.fullmatch(r"(?!=)[\w@%+=:,./-]+", text, re.ASCII):  # zsh expands a leading =
        return text
    if text.isprintable():
        return "'" + text.replace("'", "'\"'\"'") + "'"
    data = re.sub("[\ud800-\udc7f\udd00-\udfff]", "?", text).encode(errors="surrogateescape")  # JSON allows those
    return (
        "$'"
        + "".join(chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in data)
        + "'"
    )


def version_of(text: str) -> tuple[int, ...]:
    """The leading numbers of a version, at least three: "2.6+cu124" is (2, 6, 0). Empty if there are none."""
    found = re.match(r"v?(\d{1,9}(?:\.\d{1,9})*)", text.strip())
    numbers = tuple(map(int, found[1].split("."))) if found else ()
    return numbers and numbers + (0,) * (3 - len(numbers))


def dotted(version: Iterable[int]) -> str:
    return ".".join(map(str, version))
