"""Turns the weighed clues into an answer."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from preflight.core.text import printable
from preflight.explain import blame, known, lines
from preflight.explain.advice import advice_on
from preflight.explain.catalog import advice_for
from preflight.explain.progress import Moment
from preflight.explain.quoting import (
    WIDEST_MESSAGE,
    QuotedLine,
    evidence_for,
    last_words,
    quote_all,
    safe,
    telling_exceptions,
)
from preflight.explain.scan import Log, Sighting
from preflight.explain.weigh import SCORES, WARNING, Clue, ends_in_trouble, last_complaint, marks, shows_progress, weigh
from preflight.knowledge.issues import find_by_error

SCHEMA = 1
RIVAL_MARGIN = 20  # a cause that scores within this of the best is left open
SUMMARY_LINES = 8  # of a launcher's summary, which name the first rank to fail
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
    check: str | None = None  # the check that looks for this very fault, or else "smoke" if that would show it
    others: tuple[str, ...] = ()  # causes that the log leaves open
    error: str | None = None  # the root exception's message, and then those that it led to, where they say more
    place: str | None = None  # the last frame of the user's own code, as "train.py:41"
    package: str | None = None  # the one that raised it
    issue: str | None = None  # the id of the known issue
    absent_ranks: tuple[int, ...] = ()  # those that never entered a collective, by the flight recorder

    @property
    def found(self) -> bool:
        return self.cause not in (None, "unknown")

    def as_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **asdict(self)}


def explain_text(text: str, *, secrets: Collection[str] = (), versions: Mapping[str, str] | None = None) -> Explanation:
    """Explain the output, or just the traceback, of a job that is known to have failed."""
    log = Log("-", secrets=secrets)
    log.feed(text.encode(errors="replace"))
    log.close().observe_failure(1)
    return explain([log], versions)


def explain(logs: Sequence[Log], versions: Mapping[str, str] | None = None) -> Explanation:
    """Name the cause of the crash in these closed logs. Of two that fail alike, the earlier is taken to be first.

    `versions` are those of the job's packages, by distribution. They tell known issues apart.
    """
    clues = weigh(logs)
    if not clues:
        return _without_clues(logs)
    best = clues[0]
    raised = _exception_behind(clues)
    moment = _moment_of(best.sighting, logs)
    evidence = evidence_for(clues, raised)
    cause = best.cause
    confidence = _confidence(best)
    advice = advice_on(best, raised, moment.phase)

    issues = find_by_error("\n".join(line.text for line in evidence), versions)
    if issues:
        advice = known.advice_of(issues[0], versions or {}, advice)
        if confidence != "high" or cause == "script-error":
            cause = known.CAUSES.get(issues[0].check, cause)
            confidence = "medium"

    rank, host = _culprit(best.sighting, logs)
    rivals = [clue.cause for clue in clues if _is_rival(clue, best)]
    others = dict.fromkeys([*rivals, *advice.others])
    explanation = Explanation(
        cause=cause,
        summary=advice.summary,
        confidence=confidence,
        rank=rank,
        host=host,
        phase=moment.phase,
        step=moment.step,
        evidence=evidence,
        fix=advice.fix,
        check=advice.check or None,
        others=tuple(other for other in others if other not in (cause, "unknown")),
        issue=issues[0].id if issues else None,
    )
    return _with_exception(explanation, raised)


def _exception_behind(clues: Sequence[Clue]) -> Clue | None:
    """Find the exception that goes with the best clue: that line itself, or another of its cause, or one just above."""
    best = clues[0]
    raised = [clue for clue in clues if clue.chain]
    for clue in raised:
        holds_the_line = clue.chain and best.sighting.line.text.strip() in clue.chain.text
        if clue.cause == best.cause or (holds_the_line and not best.sighting.observed):
            return clue
    return None


def _is_rival(clue: Clue, best: Clue) -> bool:
    """Whether a clue leaves another cause open. An exception that is only blamed on a party leaves none."""
    signature = clue.sighting.signature
    only_blamed = clue.cause == "script-error" or not (signature.says or signature.raised_in or signature.through)
    return not only_blamed and clue.score >= max(WARNING, best.score - RIVAL_MARGIN)


def _with_exception(explanation: Explanation, raised: Clue | None) -> Explanation:
    if not raised or not raised.chain:
        return explanation
    chain, log = raised.chain, raised.sighting.log
    messages = [line.text for each in telling_exceptions(chain) for line in each.message]
    own = blame.last_own_frame(chain)
    package = blame.package_at_fault(chain)
    return replace(
        explanation,
        error="\n".join(safe(text, log, WIDEST_MESSAGE) for text in messages),
        place=safe(f"{own.path}:{own.line}", log) if own else None,
        package=safe(package, log) if package else None,
    )


def _without_clues(logs: Sequence[Log]) -> Explanation:
    """Tell a healthy log from one that ends badly, or early, for no reason that we know."""
    troubled = [log for log in logs if ends_in_trouble(log)]
    moment = max((log.moment for log in logs), key=lambda each: (each.steps, bool(each.phase)), default=Moment())
    finished = moment.at_last_step or any(marks(log, "finish") for log in logs)
    stops_early = bool(moment.step) and not finished
    complaints = [line for line in map(last_complaint, logs) if line]
    if not troubled and not stops_early and any(map(shows_progress, logs)):
        return Explanation(cause=None, summary="the log shows no failure", phase=moment.phase, step=moment.step)

    advice = advice_for("unknown", moment.phase)
    if complaints:
        summary = "the job stopped after this error, which is of no kind that we know"
    elif troubled:
        summary = advice.summary
    elif stops_early:
        summary = f"the log stops at step {moment.step} with no error: the job still runs, hangs or was killed"
    else:
        summary = "the log shows neither a failure nor any training"

    endings = []
    for log in troubled:
        endings += marks(log, "exit") or marks(log, "trouble", "traceback")
    said = quote_all(complaints[:1])
    if troubled and not said:
        for first_sign in marks(troubled[0], "exit", "trouble")[:1]:
            said = last_words(first_sign)
    rank, host = _culprit(None, logs)
    return Explanation(
        cause="unknown",
        summary=summary,
        confidence="low",
        rank=rank,
        host=host,
        phase=moment.phase,
        step=moment.step,
        evidence=said + quote_all(endings[:1]),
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
    if clue.cause == "unknown" or clue.sighting.signature.guess or clue.score < WARNING:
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
