"""Finds, in the ranks' flight-recorder dumps, the ranks that all others wait for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from preflight.core.text import listing, printable, shorten
from preflight.explain.catalog import advice_for
from preflight.explain.dumps import Dump, RecordedCollective
from preflight.explain.explanation import Explanation
from preflight.explain.quoting import WIDEST, QuotedLine

SAME_SHAPES = ("all_reduce", "broadcast", "_all_gather_base", "_reduce_scatter_base")  # on every rank
MOST_QUOTED = 4
LOOK_AT_THEM = (
    "The other ranks only waited. Look in the log of {ranks} for an error, a stall (data, a download, a save) or a "
    "branch that the others did not take, and on that node for a failed GPU:\n  dmesg -T | grep -i xid"
)
NO_DUMP = "A rank that was killed leaves no dump. If it ran on another node, pass that node's dumps too. "
NOT_THE_RANKS = (
    "So no rank is late: the network or a GPU stalled, or the job had not hung yet. Look for Xid lines in dmesg, and "
    "to test the network, put this before your command:\n  preflight check --live --"
)


class LoggedWait(NamedTuple):
    """A rank is in a collective that another has not entered."""

    waiter: Dump
    call: RecordedCollective
    absent: int


def with_dumps(from_logs: Explanation, dumps: Sequence[Dump]) -> Explanation:
    """Add what the dumps show. An error that the logs name is why a rank stayed away, so it remains the cause."""
    hang = explain_hang(dumps)
    says_little = not from_logs.found or from_logs.cause == "collective-timeout" or from_logs.confidence == "low"
    if not says_little:
        return replace(from_logs, absent_ranks=hang.absent_ranks)
    if not hang.found and from_logs.found:
        return replace(from_logs, summary=f"{from_logs.summary}, but {hang.summary}")
    return replace(hang, phase=from_logs.phase, step=from_logs.step, evidence=from_logs.evidence + hang.evidence)


def explain_hang(dumps: Sequence[Dump]) -> Explanation:
    """Say why the ranks of one job stand still."""
    by_rank = {dump.rank: dump for dump in dumps}
    if differing := _differing_calls(dumps):
        return _ranks_differ("the ranks entered the same collective with different calls", differing)
    waits = list(_waits(by_rank))
    if not waits:
        summary = "the dumps show no rank that stayed away from a collective"
        return Explanation(cause="unknown", summary=summary, confidence="low", fix=NOT_THE_RANKS)
    absent = _waited_for(waits, by_rank)
    if not absent:
        by_group = {wait.call.group: (wait.waiter, wait.call) for wait in reversed(waits)}
        return _ranks_differ("the ranks wait for each other in different groups", list(by_group.values()))

    direct = [wait for wait in waits if wait.absent in absent]
    first_waits: dict[int, tuple[Dump, RecordedCollective]] = {}
    for wait in sorted(direct, key=lambda wait: wait.call.started):
        first_waits.setdefault(wait.absent, (wait.waiter, wait.call))
    summary = f"{_ranks(absent)} never entered the others' collective"
    fix = LOOK_AT_THEM.format(ranks=_ranks(absent))
    without_dump = [rank for rank in absent if rank not in by_rank]
    if without_dump:
        summary = f"{_ranks(absent)} left no dump, and most likely never entered the others' collective"
        fix = NO_DUMP + fix
    return Explanation(
        cause="collective-timeout",
        summary=summary,
        confidence="medium" if without_dump else "high",
        rank=absent[0],
        evidence=_quote(list(first_waits.values())),
        fix=fix,
        absent_ranks=tuple(absent),
    )


def _open_collectives(dump: Dump) -> Iterator[RecordedCollective]:
    return (call for call in dump.calls if not call.completed and not call.is_p2p)


def _differing_calls(dumps: Sequence[Dump]) -> list[tuple[Dump, RecordedCollective]]:
    """Find the first collective that the ranks called differently, and give one rank for each way."""
    ways: dict[tuple[int, str], dict[str, tuple[Dump, RecordedCollective]]] = defaultdict(dict)
    for dump in dumps:
        # Calls that were coalesced share a number, and the last stands for them all.
        by_number = {(call.number, call.group): call for call in _open_collectives(dump)}
        for key, call in by_number.items():
            shapes = call.shapes if call.operation in SAME_SHAPES else ""
            ways[key].setdefault(call.operation + shapes, (dump, call))
    for key in sorted(ways):
        if len(ways[key]) > 1:
            return list(ways[key].values())
    return []


def _waits(by_rank: dict[int, Dump]) -> Iterator[LoggedWait]:
    """Yield, for each rank and group, the first collective that each other member has not entered."""
    open_calls: dict[str, dict[int, list[RecordedCollective]]] = defaultdict(lambda: defaultdict(list))
    for rank, dump in sorted(by_rank.items()):
        for call in _open_collectives(dump):
            open_calls[call.group][rank].append(call)

    for by_waiter in open_calls.values():
        rank, calls = next(iter(by_waiter.items()))
        members = _members(calls[0], by_rank[rank], by_rank)
        entered = {member: _last_entered(by_rank.get(member), calls[0]) for member in members}
        furthest = max(entered.values(), default=0)
        behind = {member: number for member, number in entered.items() if number < furthest}
        for rank, calls in by_waiter.items():
            for member, number in behind.items():
                if missed := next((call for call in calls if call.number > number), None):
                    yield LoggedWait(by_rank[rank], missed, member)


def _members(call: RecordedCollective, dump: Dump, by_rank: dict[int, Dump]) -> list[int]:
    """List the ranks of a call's group. Where the dump does not, those that are seen to use it."""
    if listed := dump.members.get(call.group):
        return listed
    if call.description == "default_pg":
        return list(range(max(by_rank) + 1))
    return [rank for rank, other in by_rank.items() if any(each.group == call.group for each in other.calls)]


def _last_entered(dump: Dump | None, like: RecordedCollective) -> int:
    """Give the number of the last collective that a rank entered in this call's group."""
    if dump is None:
        return -1
    numbers = [call.number for call in dump.calls if call.group == like.group and not call.is_p2p]
    return max(numbers, default=dump.last_started.get(like.group_id, -1))


def _waited_for(waits: Sequence[LoggedWait], by_rank: dict[int, Dump]) -> list[int]:
    """Pick the ranks that are waited for, and do not wait themselves."""
    late = {wait.absent for wait in waits}
    waiting = {wait.waiter.rank for wait in waits}
    dumped = [rank for rank in sorted(late - waiting) if rank in by_rank]
    # One that is in a send or a receive may only be waiting for its neighbour in a pipeline.
    free = [rank for rank in dumped if all(call.completed or not call.is_p2p for call in by_rank[rank].calls)]
    return free or dumped or sorted(late - by_rank.keys())


def _ranks_differ(summary: str, calls: Sequence[tuple[Dump, RecordedCollective]]) -> Explanation:
    advice = advice_for("ranks-differ", None)
    return Explanation(cause="ranks-differ", summary=summary, confidence="high", evidence=_quote(calls), fix=advice.fix)


def _quote(calls: Sequence[tuple[Dump, RecordedCollective]]) -> tuple[QuotedLine, ...]:
    """Describe some calls. In place of a line's number stands the call's place in its dump."""
    quoted = []
    for dump, call in calls[:MOST_QUOTED]:
        group = f"group {call.group} ({call.description})"
        text = f"rank {dump.rank} is in {call.operation} of [{call.shapes}], collective {call.number} of {group}"
        quoted.append(QuotedLine(dump.file, dump.calls.index(call) + 1, shorten(printable(text), WIDEST)))
    return tuple(sorted(dict.fromkeys(quoted), key=lambda line: line.file))


def _ranks(ranks: Sequence[int]) -> str:
    noun = "rank" if len(ranks) == 1 else "ranks"
    return f"{noun} {listing(ranks)}"
