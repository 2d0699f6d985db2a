"""Runs the ranks with the job's own settings, and after a failure with each remedy in turn."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from preflight.cluster.codec import decode, encode
from preflight.cluster.helper import HelperProcess
from preflight.cluster.peers.meeting import Meeting
from preflight.cluster.peers.store import PREFIX
from preflight.cluster.progress import Progress
from preflight.core.plugins import Unavailable
from preflight.core.text import count
from preflight.facts.rehearsal import STAGES, Attempt, Backend, Rank, Rehearsal, Remedy

FIRST_SHARE = 0.55  # of the time, for the job's own settings, where there are remedies to try
FAIR_TRY = 10.0  # seconds that a remedy gets while there are as many
SHORTEST_TRY = 2.0
LONGEST_STALL = 120.0  # a long --timeout may be meant for the meeting
AFTERMATH = 1.0  # how long after one rank's error the others may still show how far they get


@dataclass(frozen=True, kw_only=True)
class Contribution:
    """What one node brings to a rehearsal."""

    backend: Backend
    ranks: tuple[Rank, ...]  # numbered from 0
    remedies: tuple[Remedy, ...]  # the likeliest first
    doubt: str = ""


class Rehearser:
    """Runs this node's ranks. With a meeting, every node runs one of these in step with the others."""

    def __init__(
        self, helper: HelperProcess, own: Contribution, end: float, meeting: Meeting | None, progress: Progress
    ) -> None:
        self._helper = helper
        self._own = own
        self._end = end
        self._meeting = meeting
        self._progress = progress
        self._seat = 0
        if meeting and meeting.seat is not None:
            self._seat = meeting.seat

    def run(self, master: tuple[str, int] | None, whole_job: bool) -> Rehearsal:
        """Rehearse with the job's settings, and then with each remedy until one passes or time runs out."""
        if not self._await_ready("importing torch"):
            raise Unavailable("torch was not imported in time to rehearse", "raise --timeout")
        nodes = [decode(Contribution, data) for data in self._exchange("parts", encode(self._own))]
        if len({node.backend for node in nodes}) > 1:
            raise Unavailable("only some nodes have GPUs to rehearse on")
        plan = {
            "backend": self._own.backend,
            "world": sum(len(node.ranks) for node in nodes),
            "first": sum(len(node.ranks) for node in nodes[: self._seat]),
            "ranks": len(self._own.ranks),
        }
        untried = _merge_remedies(nodes)
        seconds = self._seconds_left()
        if untried:
            seconds *= FIRST_SHARE
        first = self._attempt(plan, master, None, seconds)
        _require_start(first)
        attempts = [first]
        while untried and not attempts[-1].passed:
            self._await_ready("ending the ranks")
            left = min(self._exchange(f"left/{untried[0].name}", self._seconds_left()))
            if left < SHORTEST_TRY:
                break
            seconds = max(left / len(untried), min(left, FAIR_TRY))
            attempts.append(self._attempt(plan, master, untried.pop(0), seconds))
        if attempts[-1].passed:
            untried = []
        doubts = [node.doubt for node in nodes if node.doubt]
        return Rehearsal(
            backend=self._own.backend,
            world_size=len(first.ranks),
            nodes=len(nodes),
            whole_job=whole_job,
            attempts=tuple(attempts),
            untried=tuple(untried),
            doubt=doubts[0] if doubts else "",
        )

    def _attempt(
        self, plan: dict[str, Any], master: tuple[str, int] | None, remedy: Remedy | None, seconds: float
    ) -> Attempt:
        """Run the ranks once, and return how far those of all nodes came."""
        step = "attempt/own"
        doing = f"rehearsing {count(len(self._own.ranks), 'rank')}"
        env = {}
        if remedy:
            step = f"attempt/{remedy.name}"
            doing = f"{remedy.name}={remedy.value}"
            # An interface has its own name on each node, and only some nodes may need to change theirs.
            env = {own.name: own.value for own in self._own.remedies if own.name == remedy.name}
        store = None
        if master:
            store = (*master, PREFIX + step)
        self._helper.send(plan | {"env": env, "store": store})
        began = time.monotonic()
        own_ranks = self._watch(plan["first"], step, doing, began + seconds)
        own_attempt = Attempt(ranks=own_ranks, seconds=time.monotonic() - began)
        reports = self._exchange(step, encode(own_attempt))
        self._helper.send("stop")  # not sooner, or another node's ranks would take it for a failure
        attempts = [decode(Attempt, report) for report in reports]
        ranks: list[Rank] = []
        for attempt in attempts:
            ranks += attempt.ranks
        return Attempt(ranks=tuple(ranks), seconds=max(attempt.seconds for attempt in attempts), remedy=remedy)

    def _watch(self, first: int, step: str, doing: str, until: float) -> tuple[Rank, ...]:
        """Follow this node's ranks, whose numbers begin at `first`, until each has ended or time is up."""
        ranks = {number: replace(rank, rank=number) for number, rank in enumerate(self._own.ranks, first)}
        last_moved = dict.fromkeys(ranks, time.monotonic())
        failed = False
        while not all(rank.passed or rank.error for rank in ranks.values()):
            stall_limit = max(last_moved.values()) + LONGEST_STALL
            if time.monotonic() >= min(until, stall_limit):
                break
            event = self._helper.receive(min(until, time.monotonic() + 0.2))
            if event:
                number = event["rank"]
                ranks[number] = replace(ranks[number], **event)
                last_moved[number] = time.monotonic()
            failed_here = any(rank.error for rank in ranks.values())
            if not failed and self._failed_anywhere(step, failed_here):
                failed = True
                until = min(until, time.monotonic() + AFTERMATH)
            earliest_stage = min((rank.stage for rank in ranks.values()), key=STAGES.index)
            self._progress.show(f"{doing}: {earliest_stage}")
        now = time.monotonic()
        return tuple(replace(rank, stalled=now - last_moved[number]) for number, rank in ranks.items())

    def _failed_anywhere(self, step: str, failed_here: bool) -> bool:
        if not self._meeting:
            return failed_here
        return self._meeting.store.add(f"{step}/failed", int(failed_here)) > 0

    def _await_ready(self, doing: str) -> bool:
        """Wait until the helper can start ranks. Return whether that was in time."""
        while True:
            message = self._helper.receive(time.monotonic() + 0.2)
            if message and message.get("ready"):
                return True
            self._progress.show(doing)
            if self._seconds_left() < SHORTEST_TRY:
                return False

    def _exchange(self, step: str, value: object) -> Sequence[Any]:
        if not self._meeting:
            return [value]
        values = self._meeting.exchange(step, value)
        if None in values:
            raise Unavailable("a node dropped out of the rehearsal")
        return values

    def _seconds_left(self) -> float:
        return self._end - time.monotonic()


def _require_start(attempt: Attempt) -> None:
    """Raise `Unavailable` if a rank never started, which says nothing of the job."""
    for rank in attempt.ranks:
        if rank.stage == "start":
            raise Unavailable(f"rank {rank.rank} on {rank.host} did not start: {rank.error or 'out of time'}")


def _merge_remedies(nodes: Sequence[Contribution]) -> list[Remedy]:
    """Make one list for all nodes. The longest comes first, since it alone may hold another interface."""
    merged: dict[str, Remedy] = {}
    for node in sorted(nodes, key=lambda node: -len(node.remedies)):
        for remedy in node.remedies:
            merged.setdefault(remedy.name, remedy)
    return list(merged.values())
