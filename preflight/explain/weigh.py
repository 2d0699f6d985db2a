"""Ranks what the logs show, from the likeliest cause down."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from preflight.explain import blame, tracebacks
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
MOST_CHAINS = 24  # tracebacks that are read
_CODE = re.compile(r"\s+(raise|assert) ")
_SEVERE = re.compile("Error|ERROR|WARN|Exception")


@dataclass(frozen=True)
class Clue:
    sighting: Sighting
    score: int
    chain: tracebacks.Chain | None = None  # where the line is an exception

    @property
    def cause(self) -> str:
        return self.sighting.signature.cause


def weigh(logs: Sequence[Log]) -> list[Clue]:
    """Rank the clues, best first; of two equal ones, the earlier. Empty if nothing points to a cause."""
    troubled = any(map(ends_in_trouble, logs))
    clues = []
    for log in logs:
        for sighting in _suspects(log):
            if score := _score(sighting, troubled):
                clues.append(Clue(sighting, score))
    healthy = not troubled and any(map(shows_progress, logs))
    if healthy:
        clues = [clue for clue in clues if clue.score > EARLIER_RUN or _is_symptom(clue)]
    clues = _without_the_better_explained(_with_chains(clues), logs)
    return sorted(clues, key=lambda clue: (-clue.score, clue.cause == "unknown" and _is_symptom(clue)))


def _without_the_better_explained(clues: Sequence[Clue], logs: Sequence[Log]) -> list[Clue]:
    """Drop each clue that yields to a cause, a signature or a landmark which is there too."""
    present = {clue.cause for clue in clues}
    present.update(clue.sighting.signature.id for clue in clues)
    for log in logs:
        present.update(each.signature.id for each in log.sightings if each.signature.mark)
    return [clue for clue in clues if present.isdisjoint(clue.sighting.signature.yields)]


def marks(log: Log, *kinds: str) -> list[Sighting]:
    """List the log's landmarks of these kinds."""
    return [each for each in log.sightings if each.signature.mark in kinds]


def ends_in_trouble(log: Log) -> bool:
    """Whether the log has a sign of failure that the job did not outlive."""
    # Steps that follow the launcher's end with no new start are another stream's, or another node's.
    milestones = marks(log, "start", "finish", "exit")
    if milestones and milestones[-1].signature.id == "launcher-gave-up":
        return True
    signs = marks(log, "exit", "trouble", "summary")
    signs += [each for each in marks(log, "traceback") if not each.warning]
    return not all(map(_outlived, signs))


def last_complaint(log: Log) -> Sighting | None:
    """Find the last line that was logged as an error or worse, if the job made no step after it."""
    endings = marks(log, "exit")
    for line in reversed(marks(log, "complaint")):
        before_the_end = not endings or line.offset < endings[-1].offset
        if before_the_end and not _outlived(line, steps=1) and not _is_in_our_report(line):
            return line
    return None


def shows_progress(log: Log) -> bool:
    return bool(log.moment.steps or marks(log, "finish"))


def _is_symptom(clue: Clue) -> bool:
    return clue.score == SCORES["symptom"]


def _suspects(log: Log) -> list[Sighting]:
    """List the lines that point to a cause, in the order of the log and then of the catalog."""
    exception = signature_named("exception")
    found = [each for each in log.sightings if each.signature.cause]
    recognised = {each.offset for each in found + marks(log, "exit", "trouble") if each.signature is not exception}
    found = [each for each in found if each.signature is not exception or each.offset not in recognised]
    for start in marks(log, "traceback"):
        end = tracebacks.unnoticed_exception(start)
        if end and end.signature.cause:
            found.append(end)

    order = {signature: index for index, signature in enumerate(signatures())}
    found.sort(key=lambda each: (each.number, order[each.signature]))
    return found


def _with_chains(clues: Sequence[Clue]) -> list[Clue]:
    """Read the tracebacks of the best exceptions, and judge by them those that no phrase knows. Drop the others."""
    read = []
    left = MOST_CHAINS
    for clue in sorted(clues, key=lambda each: -each.score):
        sighting = clue.sighting
        is_unknown = sighting.signature.id == "exception"
        if (sighting.context or is_unknown) and left:
            left -= 1
            chain = tracebacks.chain_of(sighting)
            if is_unknown:
                sighting = replace(sighting, signature=blame.judge(chain))
            read.append(Clue(sighting, clue.score, chain))
        elif not is_unknown:
            read.append(clue)
    return read


def _score(sighting: Sighting, troubled: bool) -> int:
    """Score a line as the cause of the crash. Zero for what the job survived."""
    signature = sighting.signature
    if _is_in_our_report(sighting):
        return 0
    if signature.weight == "hint":
        if troubled or not _is_last_word(sighting):
            return 0
        return SCORES["hint"]
    if sighting.warning and signature.warning == "doubted":
        if signature.weight != "certain" or _outlived(sighting, steps=1):
            return 0
        return WARNING

    score = SCORES[signature.weight]
    if _CODE.match(sighting.line.text):
        score = min(score, QUOTED)
    ending = _next_exit(sighting)
    ended_its_run = ending is not None and ending.moment.steps - sighting.moment.steps < SURVIVED_STEPS
    if ending and ended_its_run and _another_run_follows(ending):
        return min(score, EARLIER_RUN) if troubled else 0
    if not ended_its_run and _outlived(sighting):
        return 0

    last_moment = ending.moment if ending else sighting.log.moment
    firm = signature.weight == "certain" and _SEVERE.search(sighting.line.text)
    if not firm and last_moment.phase != sighting.moment.phase:
        return min(score, OVERTAKEN)
    return score


def _is_in_our_report(sighting: Sighting) -> bool:
    """Whether the line is of the report that `preflight run` printed, which quotes the errors that it foresees."""
    return any(0 <= verdict.number - sighting.number <= REPORT_LINES for verdict in marks(sighting.log, "verdict"))


def _is_last_word(sighting: Sighting) -> bool:
    log = sighting.log
    return sighting.moment == log.moment and log.lines - sighting.number <= LAST_LINES


def _next_exit(sighting: Sighting) -> Sighting | None:
    for ending in marks(sighting.log, "exit"):
        if ending.offset >= sighting.offset:
            return ending
    return None


def _another_run_follows(ending: Sighting) -> bool:
    return _outlived(ending) or any(start.offset > ending.offset for start in marks(ending.log, "start"))


def _outlived(sighting: Sighting, steps: int = SURVIVED_STEPS) -> bool:
    """Whether the job trained on, or reached its end, after this line."""
    log = sighting.log
    ends = marks(log, "finish", "exit")
    if ends and ends[-1].signature.mark == "finish" and ends[-1].offset > sighting.offset:
        return True
    return log.moment.steps - sighting.moment.steps >= steps
