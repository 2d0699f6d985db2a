"""Turns the weighed clues into an answer."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from preflight.core.redaction import redact
from preflight.core.text import GiB, KiB, MiB, printable, shorten, size
from preflight.explain import lines, tracebacks
from preflight.explain.catalog import advice_for
from preflight.explain.scan import Log, Moment, Sighting
from preflight.explain.weigh import SCORES, WARNING, Clue, ends_in_trouble, marks, shows_progress, weigh

SCHEMA = 1
WIDEST = 400  # characters of one line of evidence
UNITS = {"bytes": 1, "KiB": KiB, "MiB": MiB, "GiB": GiB}
Confidence = Literal["high", "medium", "low"]


@dataclass(frozen=True)
class Evidence:
    file: str
    line: int
    text: str


@dataclass(frozen=True, kw_only=True)
class Explanation:
    cause: str | None  # None for a healthy log
    summary: str
    confidence: Confidence | None = None
    rank: int | None = None  # the one that failed first
    host: str | None = None
    phase: str | None = None
    step: str | None = None
    evidence: tuple[Evidence, ...] = ()
    fix: str | None = None
    check: str | None = None  # the check that looks for this before a launch
    others: tuple[str, ...] = ()  # causes that the log leaves open

    @property
    def found(self) -> bool:
        return self.cause not in (None, "unknown")

    def as_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **asdict(self)}


def explain(logs: Sequence[Log]) -> Explanation:
    """The cause of the crash in these closed logs. Of two that fail alike, the earlier is taken to be first."""
    clues = weigh(logs)
    if not clues:
        return _without_clues(logs)
    best = clues[0]
    sighting, signature = best.sighting, best.sighting.signature
    moment = _moment(sighting, logs)
    advice = advice_for(best.cause, moment.phase)
    summary, fix = signature.summary or advice.summary, signature.fix or advice.fix
    if best.cause == "gpu-oom" and (taken := _taken_by_others(sighting.line.text)):
        summary = f"a GPU ran out of memory, with {size(taken)} of it held outside this rank"
        fix = (
            "See in nvidia-smi who holds it: another job, other ranks on the same GPU, or leftovers:\n  preflight clean"
        )
    rank, host = _culprit(clues, logs)
    rivals = [clue.cause for clue in clues if clue.score >= max(WARNING, best.score - 20)]
    others = dict.fromkeys([*rivals, *signature.others, *advice.others])
    return Explanation(
        cause=best.cause,
        summary=summary,
        confidence=_confidence(best),
        rank=rank,
        host=host,
        phase=moment.phase,
        step=moment.step,
        evidence=_evidence(clues),
        fix=fix,
        check=signature.check or advice.check or None,
        others=tuple(cause for cause in others if cause not in (best.cause, "unknown", "script-error")),
    )


def _without_clues(logs: Sequence[Log]) -> Explanation:
    troubled = [log for log in logs if ends_in_trouble(log)]
    moment = max((log.moment for log in logs), key=lambda each: (each.steps, bool(each.phase)), default=Moment())
    unfinished = moment.step and not _at_last_step(moment) and not any(marks(log, "finish") for log in logs)
    if not troubled and not unfinished and any(map(shows_progress, logs)):
        return Explanation(cause=None, summary="the log shows no failure", phase=moment.phase, step=moment.step)
    advice = advice_for("unknown", moment.phase)
    endings = [each for log in troubled for each in marks(log, "exit") or marks(log, "trouble", "traceback")]
    rank, host = _culprit([], logs)
    silence = "the log shows neither a failure nor any training"
    if unfinished:
        silence = f"the log stops at step {moment.step} with no error: the job still runs, hangs or was killed"
    return Explanation(
        cause="unknown",
        summary=advice.summary if troubled else silence,
        confidence="low",
        rank=rank,
        host=host,
        phase=moment.phase,
        step=moment.step,
        evidence=tuple(map(_quote, endings[:1])),
        fix=advice.fix,
    )


def _moment(sighting: Sighting, logs: Sequence[Log]) -> Moment:
    """Often only rank 0 logs its progress, and to another file."""
    elsewhere = [log.moment for log in logs if log is not sighting.log]
    moment = next((each for each in [sighting.moment, *elsewhere] if each.phase), Moment())
    if moment.phase == "training" and _at_last_step(moment):
        return Moment(phase="saving", step=moment.step)
    if not moment.phase and re.search(r"SeqNum=[12],", sighting.line.text):
        return Moment(phase="startup")
    return moment


def _at_last_step(moment: Moment) -> bool:
    return bool(re.fullmatch(r"(\d+)/\1", moment.step or ""))


def _confidence(clue: Clue) -> Confidence:
    signature = clue.sighting.signature
    if clue.cause == "unknown" or clue.score < WARNING:
        return "low"
    return "medium" if signature.inferred or clue.score < SCORES["error"] else "high"


def _culprit(clues: Sequence[Clue], logs: Sequence[Log]) -> tuple[int | None, str | None]:
    """The rank and host from the best line itself, or else from the launcher's account."""
    own = [clue.sighting for clue in clues[:1]]
    rank = next((rank for each in own for rank in (each.line.rank, each.log.rank) if rank is not None), None)
    host = next((each.line.host for each in own), None)
    for log in [each.log for each in own] + list(logs):
        for report in marks(log, "summary")[-1:] + marks(log, "exit"):
            text = "\n".join(line.text for line in lines.split(report.context)[:8]) or report.line.text
            named, place = re.search(r"rank *: (\d{1,6})\b", text), re.search(r"host +: (\S+)", text)
            if named and rank in (None, int(named[1])):
                return int(named[1]), host or (printable(place[1]) if place else report.line.host)
    return rank, host


def _evidence(clues: Sequence[Clue]) -> tuple[Evidence, ...]:
    """The best line, and up to two more that show the same cause in another way."""
    best = clues[0].sighting
    if best.signature.cause == "script-error":
        frames = (Evidence(best.log.name, number, _fit(text, best.log)) for number, text in tracebacks.leading_to(best))
        return (*frames, _quote(best))
    by_signature: dict[str, Sighting] = {}
    for clue in clues:
        if clue.cause == clues[0].cause:
            by_signature.setdefault(clue.sighting.signature.id, clue.sighting)
    by_line = {(each.log.name, each.number): _quote(each) for each in reversed(list(by_signature.values())[:3])}
    return tuple(by_line[place] for place in sorted(by_line))


def _quote(sighting: Sighting) -> Evidence:
    text = sighting.line.text
    if sighting.column > WIDEST // 2:
        text = "..." + redact(text, sighting.log.secrets)[-(len(text) - sighting.column + 60) :]
    return Evidence(sighting.log.name, sighting.number, _fit(text.strip(), sighting.log))


def _fit(text: str, log: Log) -> str:
    return shorten(printable(redact(text, log.secrets).expandtabs(4)), WIDEST)


def _taken_by_others(message: str) -> int | None:
    """From torch's out-of-memory message: what is neither free nor this rank's, if that is much."""

    def amount(pattern: str) -> float | None:
        found = re.search(pattern.replace("SIZE", r"(\d{1,9}(?:\.\d+)?) (bytes|[KMG]iB)"), message)
        return float(found[1]) * UNITS[found[2]] if found else None

    total = amount("SIZE total capacity") or amount("total capaci?ty of SIZE")
    free = amount("SIZE (?:is )?free")
    own = amount("SIZE reserved in total") or amount("SIZE is allocated by PyTorch")
    if total is None or free is None or own is None:
        return None
    taken = total - free - own - (amount("SIZE is reserved by PyTorch") or 0)
    return int(taken) if taken > max(total / 4, 3 * GiB) else None
