"""How the nodes of one launch meet, tell each other things, and part.

The node that serves the store leads: it alone decides who is there and who is lost, and publishes each step's outcome.
So every node judges the same facts.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from preflight.cluster.codec import decode, encode
from preflight.cluster.peers.store import Lost, Store, unpack
from preflight.cluster.progress import Progress
from preflight.core.plugins import Unavailable
from preflight.facts.job import Job
from preflight.facts.peers import Node, Roster

LAST_CALL = 30.0  # how long an elastic launch waits for more than its fewest nodes [dynamic_rendezvous.py]
VOTING = 2.0  # seconds kept for the vote and the parting
PARTING = 1.0
SILENCE = 20.0  # a node whose pulse stands still this long is lost
QUIET = 3.0  # when time runs out, a node that has been silent this long is lost, not slow
SKIPPED = "another node did not take part; its own report says why"


class Meeting:
    """Every method raises `Lost` when the leader is gone."""

    def __init__(self, store: Store, leads: bool, end: float) -> None:
        self.store = store
        self.end = end  # after `gather`, the earliest deadline of all the nodes
        self.seat: int | None = None  # this node's place in the roster; None if it came too late
        self.lost: set[int] = set()  # seats
        self._leads = leads
        self._ticket = store.add("arrived", 1) - 1
        self._tickets: list[int] = []  # by seat
        self._pulses: dict[int, tuple[str | None, float]] = {}  # by ticket: the last value, and since when
        store.pulse_at(f"pulse/{self._ticket}")

    def gather(self, job: Job, me: Node, until: float, progress: Progress) -> Roster:
        """Wait for the others, but for no longer than the least patient of them can."""
        now = time.monotonic()
        self.store.put(f"node/{self._ticket}", [encode(me), until - now, self.end - now])
        if self._leads:
            self.store.put("roster", self._call_roll(job, progress))
        while not (published := self.store.get("roster")):
            progress.show(f"waiting for nodes: {self.store.add('arrived', 0)} of {job.nnodes} have come")
            self._pause(0.1)
        roster, self._tickets, seconds = published
        if self._ticket in self._tickets:
            self.seat = self._tickets.index(self._ticket)
            self.end = min(self.end, time.monotonic() + seconds)
        return decode(Roster, roster)

    def _call_roll(self, job: Job, progress: Progress) -> list[Any]:
        began = time.monotonic()
        nodes: dict[int, Node] = {}
        limits: dict[int, tuple[float, float]] = {}
        enough_since = None
        while True:
            keys, arrived, now = self.store.size(), self.store.add("arrived", 0), time.monotonic()
            for ticket, (node, patience, seconds) in self._posts("node", set(range(arrived)) - set(nodes)).items():
                nodes[ticket], limits[ticket] = decode(Node, node), (now + patience, now + seconds)
            # One that was stopped may be started again, so the meeting goes on waiting for its rank.
            left = self._silent(nodes, SILENCE)
            present = sorted(set(nodes) - left, key=lambda ticket: (nodes[ticket].rank or 0, nodes[ticket].name))
            until, end = map(min, zip(*(limits[ticket] for ticket in present), strict=True))
            if job.rendezvous == "c10d" and len(present) >= job.min_nodes:
                enough_since = enough_since or now
                until = min(until, enough_since + LAST_CALL)
            else:
                enough_since = None
            intruded = keys > 2 + 2 * arrived  # "leader" and "arrived", and each node's card and pulse
            if len(present) >= job.nnodes or now >= until or intruded:
                break
            progress.show(f"waiting for nodes: {len(present)} of {job.nnodes} have come")
            self._pause(0.1)
        nodes |= _told_apart({ticket: nodes[ticket] for ticket in present})
        roster = Roster(
            nodes=tuple(nodes[ticket] for ticket in present),
            left=tuple(nodes[ticket] for ticket in sorted(left)),
            leader=nodes[self._ticket].name,
            fewest=job.min_nodes if job.rendezvous == "c10d" else job.nnodes,
            most=job.nnodes,
            waited=now - began,
            intruded=intruded,
        )
        return [encode(roster), present, end - time.monotonic()]

    @property
    def in_session(self) -> bool:
        """Whether this node has a seat, and none is lost."""
        return self.seat is not None and not self.lost

    def remaining(self) -> float:
        """Seconds for the steps before the vote."""
        return max(self.end - VOTING - time.monotonic(), 0)

    def exchange(self, step: str, value: object) -> list[Any]:
        """Every node's value, by seat; None for one that is lost or slow. Unavailable if one has gone on to vote."""
        return self._share(step, value, self.end - VOTING)

    def vote(self, value: object) -> list[Any]:
        """The last exchange. A node may come to it from anywhere, as after trouble of our own."""
        if self.seat is not None:
            self.store.put("voting", self.seat + 1)
        return self._share("vote", value, self.end - PARTING)

    def _share(self, step: str, value: object, until: float) -> list[Any]:
        self.store.put(f"{step}/{self._ticket}", value)
        if self._leads:
            self.store.put(step, self._collect(step, until))
        while True:
            skipped = step != "vote" and self.store.get("voting")  # read first: an outcome precedes every vote
            if outcome := self.store.get(step):
                values, lost = outcome
                self.lost = set(lost)
                return list(values)
            if skipped:
                raise Unavailable(SKIPPED)
            self._pause()

    def _collect(self, step: str, until: float) -> list[Any]:
        values: dict[int, Any] = {}
        lost = {self._tickets[seat] for seat in self.lost}
        while awaited := set(self._tickets) - set(values) - lost:
            over = time.monotonic() >= until
            silent = self._silent(awaited, QUIET if over else SILENCE)
            values |= self._posts(step, awaited)
            lost |= silent - set(values)
            if over or not awaited - set(values) - lost:
                break
            if step != "vote" and self.store.get("voting"):
                raise Unavailable(SKIPPED)
            self._pause()
        return [[values.get(ticket) for ticket in self._tickets], [self._tickets.index(ticket) for ticket in lost]]

    def part(self) -> None:
        """Return only when the store is closed, so that no launcher can take it for its own."""
        try:
            with contextlib.suppress(Lost, Unavailable):
                self.store.put(f"parted/{self._ticket}", True)
                while time.monotonic() < self.end - (0.5 if self._leads else 0) and not self._all_parted():
                    self._pause()
        finally:
            self.store.close()

    def _all_parted(self) -> bool:
        tickets = set(range(self.store.add("arrived", 0)))  # for the others, this raises `Lost` in the end
        if not self._leads:
            return False
        staying = tickets - set(self._posts("parted", tickets)) - {self._tickets[seat] for seat in self.lost}
        return staying == self._silent(staying, SILENCE)

    def _posts(self, step: str, tickets: Iterable[int]) -> Mapping[int, Any]:
        tickets = list(tickets)
        texts = self.store.read(f"{step}/{ticket}" for ticket in tickets)
        return {ticket: unpack(text) for ticket, text in zip(tickets, texts, strict=True) if text}

    def _silent(self, tickets: Iterable[int], seconds: float) -> set[int]:
        """Those that have gone, or whose pulse has stood still this long."""
        tickets = [ticket for ticket in tickets if ticket != self._ticket]
        now = time.monotonic()
        for ticket, pulse in zip(tickets, self.store.read(f"pulse/{ticket}" for ticket in tickets), strict=True):
            if ticket not in self._pulses or self._pulses[ticket][0] != pulse:
                self._pulses[ticket] = pulse, now
        last = {ticket: self._pulses[ticket] for ticket in tickets}
        return {ticket for ticket, (pulse, since) in last.items() if pulse == "gone" or now - since >= seconds}

    def _pause(self, least: float = 0.02) -> None:
        """The more nodes, the less often each asks."""
        if time.monotonic() > self.end:
            raise Lost
        time.sleep(min(max(least, len(self._tickets) / 2000), 0.25))


def _told_apart(nodes: Mapping[int, Node]) -> dict[int, Node]:
    """Containers, and launchers on one machine, can share a name."""
    names = Counter(node.name for node in nodes.values())
    return {
        ticket: replace(node, name=f"{node.name}#{seat}")
        for seat, (ticket, node) in enumerate(nodes.items())
        if names[node.name] > 1
    }
