"""Words the advice on a clue, with the names that its log holds."""

import re

from preflight.core.text import listing, size
from preflight.explain import blame
from preflight.explain.catalog import Advice, advice_for
from preflight.explain.gpu_oom import taken_by_others
from preflight.explain.quoting import safe
from preflight.explain.weigh import Clue

FIND_THE_HOLDER = (
    "See in nvidia-smi who holds it: another job, other ranks on the same GPU, or leftovers:\n  preflight clean"
)
WIDEST_NAME = 120


def advice_on(best: Clue, raised: Clue | None, phase: str | None) -> Advice:
    """Give the signature's own words, and its cause's where it has none. `raised` is the clue's exception."""
    signature = best.sighting.signature
    general = advice_for(best.cause, phase)
    summary = signature.summary or general.summary
    fix = signature.fix or general.fix
    if best.cause == "gpu-oom" and (taken := taken_by_others(best.sighting.line.text)):
        summary = f"a GPU ran out of memory, with {size(taken)} of it held outside this rank"
        fix = FIND_THE_HOLDER

    names = {key: safe(value, best.sighting.log, WIDEST_NAME) for key, value in _names(best, raised).items()}
    return Advice(
        summary=_filled(summary, names),
        fix=_filled(fix, names),
        check=general.check if signature.check is None else signature.check,
        others=(*signature.others, *general.others),
    )


def _names(best: Clue, raised: Clue | None) -> dict[str, str]:
    """Collect what the words may name: {exception}, {package}, {packages}, and the groups of the signature's `when`."""
    names = {"exception": "an exception", "package": "the library", "packages": "the libraries in the traceback"}
    texts = [best.sighting.line.text]
    if raised and raised.chain:
        chain = raised.chain
        texts += [each.text for each in chain.exceptions]
        if kind := re.match(r"(?:\w+\.)*(\w+)(?:: |:?$)", chain.root.text):
            names["exception"] = kind[1]
        if package := blame.package_at_fault(chain):
            names["package"] = package
            names["packages"] = listing(blame.libraries_called(chain)[:3] or [package])
    for text in texts:
        if found := re.search(best.sighting.signature.when, text):
            return names | {key: value or "" for key, value in found.groupdict().items()}
    return names


def _filled(words: str, names: dict[str, str]) -> str:
    return re.sub(r"\{(\w+)\}", lambda field: names.get(field[1], field[0]), words)
