"""An explanation for people: the lines that show it, and then the cause and its fix, where a log's tail keeps them."""

from collections.abc import Iterator

from preflight.core.text import printable
from preflight.explain import Explanation
from preflight.report.layout import advice, wrap

PHASES = {
    "startup": "while connecting",
    "tokenising": "while tokenising",
    "loading": "while loading the model",
    "optimizer": "while building the optimizer",
    "training": "in training",
    "saving": "at the save",
}


def render(explanation: Explanation, *, places: bool = True) -> str:
    """With `places`, each line of evidence has its file and number."""
    parts = (_evidence(explanation, places), _verdict(explanation), _remedy(explanation))
    return "\n\n".join(filter(None, map("\n".join, parts))) + "\n"


def _evidence(explanation: Explanation, places: bool) -> Iterator[str]:
    width = max((len(str(each.line)) for each in explanation.evidence), default=0)
    file = "-"
    for each in explanation.evidence:
        if places and each.file != file:
            yield printable(file := each.file) + ":"
        margin = f"{each.line:>{width + 2}}" if places else " "
        yield from wrap(each.text, f"{margin} | ", " " * len(margin) + " |   ")


def _verdict(explanation: Explanation) -> Iterator[str]:
    if explanation.cause is None:
        yield from wrap(
            f"No cause: {explanation.summary}" + (f" up to step {explanation.step}" if explanation.step else "")
        )
        return
    yield from wrap(f"{explanation.cause}: {explanation.summary}", rest="  ")
    first = [f"rank {explanation.rank}" if explanation.rank is not None else "", explanation.host]
    step = f" (step {explanation.step})" if explanation.step else ""
    facts = {
        "confidence": explanation.confidence if explanation.found else None,
        "failed first" if explanation.found else "seen on": " on ".join(filter(None, first)),
        "when": explanation.phase and PHASES[explanation.phase] + step,
        "could also be": ", ".join(explanation.others),
        "check for it": explanation.check and f"preflight check ({explanation.check})",
    }
    for name, value in facts.items():
        yield from wrap(value, f"  {name:<15}") if value else ()


def _remedy(explanation: Explanation) -> list[str]:
    return advice(explanation.fix or "", indent="")
