"""Ranks what the logs show, from the likeliest cause down."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from preflight.explain import tracebacks
from preflight.explain.catalog import signature_named, signatures
from preflight.explain.scan import Log, Sighting

SCORES = {"certain": 90, "likely": 70, "error": 60, "symptom": 30, "hint": 10}
OVERTAKEN = 50  # the job went on to another phase, so the error may have been caught
EARLIER_RUN = 45  # it ended a run, but another follows in the same file
WARNING = 40
QUOTED = 35  # a line of code in a traceback, which counts where the log was cut before the exception
SURVIVED_STEPS = 3  # other ranks may log a step or two after one has died
REPORT_LINES = 60  # the most that our own report is taken to have
LAST_LINES = 40  # a hint counts only this near the end
_CODE = re.compile(r"\s+(raise|assert) ")


@dataclass(frozen=True)
class Clue:
    sighting: Sighting
    score: int

    @property
    def cause(self) -> str:
        return self.sighting.signature.cause


def weigh(logs: Sequence[Log]) -> list[Clue]:
    """Of two equal clues the earlier comes first. Empty if nothing points to a cause."""
    troubled = any(map(ends_in_trouble, logs))
    healthy = not troubled and any(map(shows_progress, logs))
    clues = [Clue(each, score) for log in logs for each in _suspects(log) if (score := _score(each, troubled))]
    if healthy:
        clues = [clue for clue in clues if clue.score > EARLIER_RUN or _is_symptom(clue)]
    present = {name for clue in clues for name in (clue.cause, clue.sighting.signature.id)}
    present |= {each.signature.id for log in logs for each in log.sightings if each.signature.mark}
    clues = [clue for clue in clues if present.isdisjoint(clue.sighting.signature.yields)]
    return sorted(clues, key=lambda clue: (-clue.score, clue.cause == "unknown" and _is_symptom(clue)))


def marks(log: Log, *kinds: str) -> list[Sighting]:
    return [each for each in log.sightings if each.signature.mark in kinds]


def ends_in_trouble(log: Log) -> bool:
    signs = marks(log, "exit", "trouble", "summary") + [each for each in marks(log, "traceback") if not each.warning]
    # Steps that follow the launcher's end with no new start are another stream's, or another node's.
    last = marks(log, "start", "finish", "exit")[-1:]
    return any(each.signature.id == "launcher-gave-up" for each in last) or not all(map(_outlived, signs))


def shows_progress(log: Log) -> bool:
    return bool(log.moment.steps or marks(log, "finish"))


def _is_symptom(clue: Clue) -> bool:
    return clue.score == SCORES["symptom"]


def _suspects(log: Log) -> list[Sighting]:
    """The lines that point to a cause, in the order of the log and then of the catalog."""
    order = {signature: index for index, signature in enumerate(signatures())}
    exception = signature_named("exception")
    found = [each for each in log.sightings if each.signature.cause]
    known = {each.offset for each in found + marks(log, "exit", "trouble") if each.signature is not exception}
    found = [each for each in found if each.signature is not exception or each.offset not in known]
    ends = map(tracebacks.unnoticed_exception, marks(log, "traceback"))
    found += [each for each in ends if each and each.signature.cause]
    found.sort(key=lambda each: (each.number, order[each.signature]))
    return [_placed(each) if each.signature is exception else each for each in found]


def _placed(error: Sighting) -> Sighting:
    """An unknown exception is no bug of the script's if it was raised in, say, the loader of weights."""
    frame = tracebacks.innermost_frame(error)
    for signature in signatures():
        if signature.raised_in and re.search(signature.raised_in, frame) and signature.fits(error.line.text):
            return replace(error, signature=replace(signature, weight="error", inferred=True))
    return error


def _score(sighting: Sighting, troubled: bool) -> int:
    """Zero for what the job survived."""
    signature, log = sighting.signature, sighting.log
    score = SCORES[signature.weight]
    if any(0 <= verdict.number - sighting.number <= REPORT_LINES for verdict in marks(log, "verdict")):
        return 0
    if signature.weight == "hint":
        last_word = sighting.moment == log.moment and log.lines - sighting.number <= LAST_LINES
        return score if last_word and not troubled else 0
    if _CODE.match(sighting.line.text):
        score = min(score, QUOTED)
    if sighting.warning and signature.warning == "doubted":
        return WARNING if signature.weight == "certain" and not _outlived(sighting, steps=1) else 0
    ending = next((each for each in marks(log, "exit") if each.offset >= sighting.offset), None)
    if ending and ending.moment.steps - sighting.moment.steps < SURVIVED_STEPS:
        if _outlived(ending) or any(each.offset > ending.offset for each in marks(log, "start")):
            return min(score, EARLIER_RUN) if troubled else 0
    elif _outlived(sighting):
        return 0
    firm = signature.weight == "certain" and re.search("Error|ERROR|WARN|Exception", sighting.line.text)
    if not firm and (ending.moment if ending else log.moment).phase != sighting.moment.phase:
        return min(score, OVERTAKEN)
    return score


def _outlived(sighting: Sighting, steps: int = SURVIVED_STEPS) -> bool:
    """Whether the job trained on, or reached its end, after this line."""
    log = sighting.log
    last = marks(log, "finish", "exit")[-1:]
    finished = any(each.signature.mark == "finish" and each.offset > sighting.offset for each in last)
    return finished or log.moment.steps - sighting.moment.steps >= steps
