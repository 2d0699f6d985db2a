"""The code blocks of the README and docs/."""

import re

from tests.support.running import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, *languages):
    found = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())
    return [text for language, text in found if language in languages]


def samples():
    """The output that is shown for each command."""
    parts = (block.partition("\n") for page in PAGES for block in blocks(page, "console"))
    return {command.removeprefix("$ "): output for command, _, output in parts}


def assert_as_shown(command, printed):
    """Figures may differ, and a line of three dots stands for any lines."""

    def blurred(text):
        return " ".join(re.sub(r"\d+(\.\d+)?", "0", text).split())

    pieces = re.split(r"(?m)^\.\.\.$", samples()[command])
    assert re.fullmatch(".*".join(re.escape(blurred(piece)) for piece in pieces), blurred(printed)), printed
