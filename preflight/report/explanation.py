"""An explanation for people: the lines that show it, and then the cause and its fix, where a log's tail keeps them."""

import re
from collections.abc import Iterator

from preflight.core.text import listing, printable
from preflight.explain import Explanation
from preflight.report.layout import advice, wrap

PHASES = {
    "startup": "while connecting",
    "tokenising": "while tokenising",
    "loading": "while loading the model",
    "optimizer": "while building the optimizer",
    "training": "in training",
    "evaluating": "in an evaluation",
    "saving": "at the save",
}
_INSTALL_FOLDER = re.compile(r'File "[^"]*-packages/')


def render(explanation: Explanation, *, places: bool = True) -> str:
    """Write an explanation as text. With `places`, each line of evidence has its file and number."""
    paragraphs = (
        list(_evidence(explanation, places)),
        list(_verdict(explanation)),
        advice(explanation.fix or "", indent=""),
    )
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"


def _evidence(explanation: Explanation, places: bool) -> Iterator[str]:
    width = max((len(str(each.line)) for each in explanation.evidence), default=0)
    file = "-"
    for each in explanation.evidence:
        if places and each.file != file:
            file = each.file
            yield f"{printable(file)}:"
        margin = str(each.line).rjust(width + 2) if places else " "
        yield from wrap(_INSTALL_FOLDER.sub('File ".../', each.text), f"{margin} | ", " |   ".rjust(len(margin) + 5))


def _verdict(explanation: Explanation) -> Iterator[str]:
    if explanation.cause is None:
        reached = f" up to step {explanation.step}" if explanation.step else ""
        yield from wrap(f"No cause: {explanation.summary}{reached}")
        return
    yield from wrap(f"{explanation.cause}: {explanation.summary}", rest="  ")
    for name, value in _details(explanation).items():
        if value:
            yield from wrap(value, f"  {name:<15}")


def _details(explanation: Explanation) -> dict[str, str | None]:
    """Give the rows under the cause, by their labels. An empty one is not shown."""
    details: dict[str, str | None] = {}
    if explanation.found:
        details["confidence"] = explanation.confidence
    if explanation.absent_ranks:
        details["waited for"] = listing(f"rank {rank}" for rank in explanation.absent_ranks)
    elif explanation.cause in ("unknown", "collective-timeout"):
        details["seen on"] = _culprit(explanation)
    else:
        details["failed first"] = _culprit(explanation)
    if explanation.phase:
        step = f" (step {explanation.step})" if explanation.step else ""
        details["when"] = PHASES[explanation.phase] + step
    details["raised in"] = explanation.package
    details["could also be"] = ", ".join(explanation.others)
    if explanation.check == "smoke":
        details["check for it"] = "preflight check --smoke"
    elif explanation.check:
        details["check for it"] = f"preflight check ({explanation.check})"
    return details


def _culprit(explanation: Explanation) -> str:
    parts = []
    if explanation.rank is not None:
        parts.append(f"rank {explanation.rank}")
    if explanation.host:
        parts.append(explanation.host)
    return " on ".join(parts)
