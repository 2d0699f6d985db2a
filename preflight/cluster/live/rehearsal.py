"""Runs the ranks with the job's own settings, and after a failure with each remedy in turn."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from preflight.cluster.codec import decode, encode
from preflight.cluster.peers.meeting import Meeting
from preflight.cluster.peers.store import PREFIX
from preflight.cluster.program import Program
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
class Part:
    """What one node brings."""

    backend: Backend
    ranks: tuple[Rank, ...]  # numbered from 0
    remedies: tuple[Remedy, ...]  # the likeliest first
    doubt: str = ""


class Rehearser:
    """With a meeting, every node runs one of these in step with the others."""

    def __init__(self, program: Program, part: Part, end: float, meeting: Meeting | None, progress: Progress) -> None:
        self._program, self._part, self._end, self._meeting, self._progress = program, part, end, meeting, progress
        self._seat = (meeting and meeting.seat) or 0

    def run(self, master: tuple[str, int] | None, whole_job: bool) -> Rehearsal:
        self._await_ready("importing torch")
        parts = [decode(Part, part) for part in self._exchange("parts", encode(self._part))]
        if len({part.backend for part in parts}) > 1:
            raise Unavailable("only some nodes have GPUs to rehearse on")
        plan = {
            "backend": self._part.backend,
            "world": sum(len(part.ranks) for part in parts),
            "first": sum(len(part.ranks) for part in parts[: self._seat]),
            "ranks": len(self._part.ranks),
        }
        remedies = _merged(parts)
        attempts = [self._attempt(plan, master, None, self._left() * (FIRST_SHARE if remedies else 1))]
        if ours := next((rank for rank in attempts[0].ranks if rank.stage == "start"), None):
            raise Unavailable(f"rank {ours.rank} on {ours.host} did not start: {ours.error or 'out of time'}")
        while remedies and not attempts[-1].passed:
            self._await_ready("ending the ranks", needed=False)
            left = min(self._exchange(f"left/{remedies[0].name}", self._left()))
            if left < SHORTEST_TRY:
                break
            seconds = max(left / len(remedies), min(left, FAIR_TRY))
            attempts.append(self._attempt(plan, master, remedies.pop(0), seconds))
        return Rehearsal(
            backend=self._part.backend,
            world_size=len(attempts[0].ranks),
            nodes=len(parts),
            whole_job=whole_job,
            attempts=tuple(attempts),
            untried=() if attempts[-1].passed else tuple(remedies),
            doubt=next((part.doubt for part in parts if part.doubt), ""),
        )

    def _attempt(
        self, plan: dict[str, Any], master: tuple[str, int] | None, remedy: Remedy | None, seconds: float
    ) -> Attempt:
        name = f"attempt/{remedy.name if remedy else 'own'}"
        # An interface has its own name on each node, and only some nodes may need to change theirs.
        own = next((each for each in self._part.remedies if remedy and each.name == remedy.name), None)
        store = master and (*master, PREFIX + name)
        self._program.send(plan | {"env": {own.name: own.value} if own else {}, "store": store})
        began = time.monotonic()
        ranks = self._watch(plan["first"], name, remedy, began + seconds)
        took = time.monotonic() - began
        reports = self._exchange(name, encode(Attempt(ranks=ranks, seconds=took)))
        self._program.send("stop")  # not sooner, or another node's ranks would take it for a failure
        attempts = [decode(Attempt, report) for report in reports]
        return Attempt(
            ranks=tuple(rank for attempt in attempts for rank in attempt.ranks),
            seconds=max(attempt.seconds for attempt in attempts),
            remedy=remedy,
        )

    def _watch(self, first: int, name: str, remedy: Remedy | None, until: float) -> tuple[Rank, ...]:
        ranks = {first + rank.rank: replace(rank, rank=first + rank.rank) for rank in self._part.ranks}
        moved = dict.fromkeys(ranks, time.monotonic())
        trying = f"{remedy.name}={remedy.value}" if remedy else f"rehearsing {count(len(ranks), 'rank')}"
        failed = False
        while not all(rank.passed or rank.error for rank in ranks.values()):
            if time.monotonic() >= min(until, max(moved.values()) + LONGEST_STALL):
                break
            if event := self._program.receive(min(until, time.monotonic() + 0.2)):
                ranks[event["rank"]] = replace(ranks[event["rank"]], **event)
                moved[event["rank"]] = time.monotonic()
            if not failed and self._has_failed(name, any(rank.error for rank in ranks.values())):
                failed, until = True, min(until, time.monotonic() + AFTERMATH)
            self._progress.show(f"{trying}: {min((rank.stage for rank in ranks.values()), key=STAGES.index)}")
        return tuple(replace(rank, stalled=time.monotonic() - moved[number]) for number, rank in ranks.items())

    def _has_failed(self, name: str, here: bool) -> bool:
        """Whether a rank on any node has."""
        return bool(self._meeting.store.add(f"{name}/failed", int(here))) if self._meeting else here

    def _await_ready(self, doing: str, needed: bool = True) -> None:
        while not (self._program.receive(time.monotonic() + 0.2) or {}).get("ready"):
            self._progress.show(doing)
            if self._left() < SHORTEST_TRY:
                if needed:
                    raise Unavailable("torch was not imported in time to rehearse", "raise --timeout")
                return

    def _exchange(self, step: str, value: object) -> Sequence[Any]:
        values = self._meeting.exchange(step, value) if self._meeting else [value]
        if None in values:
            raise Unavailable("a node dropped out of the rehearsal")
        return values

    def _left(self) -> float:
        return self._end - time.monotonic()


def _merged(parts: Sequence[Part]) -> list[Remedy]:
    """One list for all nodes. The longest comes first, since it alone may hold another interface."""
    merged: dict[str, Remedy] = {}
    for part in sorted(parts, key=lambda part: -len(part.remedies)):
        for remedy in part.remedies:
            merged.setdefault(remedy.name, remedy)
    return list(merged.values())
