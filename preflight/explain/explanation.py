"""Turns the weighed clues into an answer."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from preflight.core.text import printable, size
from preflight.explain import lines
from preflight.explain.catalog import advice_for
from preflight.explain.gpu_oom import taken_by_others
from preflight.explain.quoting import QuotedLine, evidence_for, quote_all
from preflight.explain.scan import Log, Moment, Sighting
from preflight.explain.weigh import SCORES, WARNING, Clue, ends_in_trouble, marks, shows_progress, weigh

SCHEMA = 1
RIVAL_MARGIN = 20  # a cause that scores within this of the best is left open
SUMMARY_LINES = 8  # of a launcher's summary, which name the first rank to fail
FIND_THE_HOLDER = (
    "See in nvidia-smi who holds it: another job, other ranks on the same GPU, or leftovers:\n  preflight clean"
)
Confidence = Literal["high", "medium", "low"]


@dataclass(frozen=True, kw_only=True)
class Explanation:
    cause: str | None  # None for a healthy log
    summary: str
    confidence: Confidence | None = None
    rank: int | None = None  # the one that failed first
    host: str | None = None
    phase: str | None = None
    step: str | None = None
    evidence: tuple[QuotedLine, ...] = ()
    fix: str | None = None
    check: str | None = None  # the check that looks for this before a launch
    others: tuple[str, ...] = ()  # causes that the log leaves open

    @property
    def found(self) -> bool:
        return self.cause not in (None, "unknown")

    def as_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **asdict(self)}


def explain(logs: Sequence[Log]) -> Explanation:
    """Name the cause of the crash in these closed logs. Of two that fail alike, the earlier is taken to be first."""
    clues = weigh(logs)
    if not clues:
        return _without_clues(logs)
    best = clues[0]
    sighting = best.sighting
    signature = sighting.signature
    moment = _moment_of(sighting, logs)
    advice = advice_for(best.cause, moment.phase)

    summary = signature.summary or advice.summary
    fix = signature.fix or advice.fix
    if best.cause == "gpu-oom":
        taken = taken_by_others(sighting.line.text)
        if taken:
            summary = f"a GPU ran out of memory, with {size(taken)} of it held outside this rank"
            fix = FIND_THE_HOLDER

    rank, host = _culprit(sighting, logs)
    rivals = [clue.cause for clue in clues if clue.score >= max(WARNING, best.score - RIVAL_MARGIN)]
    others = dict.fromkeys([*rivals, *signature.others, *advice.others])
    return Explanation(
        cause=best.cause,
        summary=summary,
        confidence=_confidence(best),
        rank=rank,
        host=host,
        phase=moment.phase,
        step=moment.step,
        evidence=evidence_for(clues),
        fix=fix,
        check=signature.check or advice.check or None,
        others=tuple(cause for cause in others if cause not in (best.cause, "unknown", "script-error")),
    )


def _without_clues(logs: Sequence[Log]) -> Explanation:
    """Tell a healthy log from one that ends badly, or early, for no reason that we know."""
    troubled = [log for log in logs if ends_in_trouble(log)]
    moment = max((log.moment for log in logs), key=lambda each: (each.steps, bool(each.phase)), default=Moment())
    finished = moment.at_last_step or any(marks(log, "finish") for log in logs)
    stops_early = bool(moment.step) and not finished
    if not troubled and not stops_early and any(map(shows_progress, logs)):
        return Explanation(cause=None, summary="the log shows no failure", phase=moment.phase, step=moment.step)

    advice = advice_for("unknown", moment.phase)
    if troubled:
        summary = advice.summary
    elif stops_early:
        summary = f"the log stops at step {moment.step} with no error: the job still runs, hangs or was killed"
    else:
        summary = "the log shows neither a failure nor any training"

    endings = []
    for log in troubled:
        endings += marks(log, "exit") or marks(log, "trouble", "traceback")
    rank, host = _culprit(None, logs)
    return Explanation(
        cause="unknown",
        summary=summary,
        confidence="low",
        rank=rank,
        host=host,
        phase=moment.phase,
        step=moment.step,
        evidence=quote_all(endings[:1]),
        fix=advice.fix,
    )


def _moment_of(sighting: Sighting, logs: Sequence[Log]) -> Moment:
    """Say how far the job had got at this line. Often only rank 0 logs its progress, and to another file."""
    elsewhere = [log.moment for log in logs if log is not sighting.log]
    for moment in [sighting.moment, *elsewhere]:
        if moment.phase == "training" and moment.at_last_step:
            return Moment(phase="saving", step=moment.step)
        if moment.phase:
            return moment
    among_first_collectives = re.search(r"SeqNum=[12],", sighting.line.text)
    if among_first_collectives:
        return Moment(phase="startup")
    return Moment()


def _confidence(clue: Clue) -> Confidence:
    if clue.cause == "unknown" or clue.score < WARNING:
        return "low"
    if clue.sighting.signature.inferred or clue.score < SCORES["error"]:
        return "medium"
    return "high"


def _culprit(best: Sighting | None, logs: Sequence[Log]) -> tuple[int | None, str | None]:
    """Find the rank that failed first and its host, from the best line itself or else from the launcher's account."""
    rank, host = None, None
    if best:
        rank, host = best.line.rank, best.line.host
        if rank is None:
            rank = best.log.rank
        logs = [best.log, *logs]
    for log in logs:
        for report in marks(log, "summary")[-1:] + marks(log, "exit"):
            named_rank, named_host = _named_in(report)
            if named_rank is not None and rank in (None, named_rank):
                return named_rank, host or named_host
    return rank, host


def _named_in(report: Sighting) -> tuple[int | None, str | None]:
    """Read the rank and the host that a launcher's report blames."""
    summary = lines.split(report.context)[:SUMMARY_LINES]
    text = "\n".join(line.text for line in summary) or report.line.text
    rank = re.search(r"rank *: (\d{1,6})\b", text)
    if not rank:
        return None, None
    if host := re.search(r"host +: (\S+)", text):
        return int(rank[1]), printable(host[1])
    return int(rank[1]), report.line.host
