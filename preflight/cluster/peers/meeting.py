"""How the nodes of one launch meet, tell each other things, and part.

The node that serves the store leads: it alone decides who is there and who is lost, and publishes each step's outcome.
So every node judges the same facts.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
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


@dataclass(frozen=True)
class Arrival:
    """A node that has come, with its time limits on the leader's clock."""

    node: Node
    waits_until: float  # for the others to come
    end: float  # of the whole meeting


class Meeting:
    """One node's side of the meeting. A node's ticket is the order of its arrival, and its seat that in the roster.

    Every method raises `Lost` when the leader is gone.
    """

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
        while True:
            published = self.store.get("roster")
            if published:
                break
            progress.show(f"waiting for nodes: {self.store.add('arrived', 0)} of {job.nnodes} have come")
            self._pause(0.1)
        roster, self._tickets, seconds = published
        if self._ticket in self._tickets:
            self.seat = self._tickets.index(self._ticket)
            self.end = min(self.end, time.monotonic() + seconds)
        return decode(Roster, roster)

    def _call_roll(self, job: Job, progress: Progress) -> list[Any]:
        """Wait for the nodes, as the leader. Return the roster, its tickets, and the seconds that the meeting has."""
        began = time.monotonic()
        elastic = job.rendezvous == "c10d"
        arrivals: dict[int, Arrival] = {}  # by ticket
        enough_since = None
        while True:
            keys = self.store.size()
            arrived = self.store.add("arrived", 0)
            now = time.monotonic()
            newcomers = set(range(arrived)) - set(arrivals)
            for ticket, (node, wait, seconds) in self._posts("node", newcomers).items():
                arrivals[ticket] = Arrival(decode(Node, node), now + wait, now + seconds)
            # One that was stopped may be started again, so the meeting goes on waiting for its rank.
            left = self._silent(arrivals, SILENCE)
            present = set(arrivals) - left
            until = min(arrivals[ticket].waits_until for ticket in present)
            if elastic and len(present) >= job.min_nodes:
                enough_since = enough_since or now
                until = min(until, enough_since + LAST_CALL)
            else:
                enough_since = None
            our_keys = 2 + 2 * arrived  # "leader" and "arrived", and each node's card and pulse
            intruded = keys > our_keys
            if len(present) >= job.nnodes or now >= until or intruded:
                break
            progress.show(f"waiting for nodes: {len(present)} of {job.nnodes} have come")
            self._pause(0.1)
        seated = _seat({ticket: arrivals[ticket].node for ticket in present})
        roster = Roster(
            nodes=tuple(seated.values()),
            left=tuple(arrivals[ticket].node for ticket in sorted(left)),
            leader=seated[self._ticket].name,
            fewest=job.min_nodes if elastic else job.nnodes,
            most=job.nnodes,
            waited=now - began,
            intruded=intruded,
        )
        end = min(arrivals[ticket].end for ticket in present)
        return [encode(roster), list(seated), end - time.monotonic()]

    @property
    def in_session(self) -> bool:
        """Whether this node has a seat, and none is lost."""
        return self.seat is not None and not self.lost

    def remaining(self) -> float:
        """Return the seconds that are left for the steps before the vote."""
        return max(self.end - VOTING - time.monotonic(), 0)

    def exchange(self, step: str, value: object) -> list[Any]:
        """Share a value, and return every node's by seat: None for one that is lost or slow.

        Raises `Unavailable` if a node has gone on to vote.
        """
        return self._share(step, value, self.end - VOTING)

    def vote(self, value: object) -> list[Any]:
        """Make the last exchange. A node may come to it from anywhere, as after trouble of our own."""
        if self.seat is not None:
            self.store.put("voting", self.seat + 1)
        return self._share("vote", value, self.end - PARTING)

    def _share(self, step: str, value: object, until: float) -> list[Any]:
        self.store.put(f"{step}/{self._ticket}", value)
        if self._leads:
            self.store.put(step, self._collect(step, until))
        while True:
            skipped = self._is_skipped(step)  # read first: an outcome precedes every vote
            if outcome := self.store.get(step):
                values, lost = outcome
                self.lost = set(lost)
                return list(values)
            if skipped:
                raise Unavailable(SKIPPED)
            self._pause()

    def _is_skipped(self, step: str) -> bool:
        """Whether a node has gone on to vote, and so will never come to this step."""
        return step != "vote" and bool(self.store.get("voting"))

    def _collect(self, step: str, until: float) -> list[Any]:
        """Wait for the nodes' values, as the leader. Return them by seat, and the seats that are lost."""
        values: dict[int, Any] = {}
        lost = self._lost_tickets()
        awaited = set(self._tickets) - lost
        while awaited:
            out_of_time = time.monotonic() >= until
            silent = self._silent(awaited, QUIET if out_of_time else SILENCE)
            values |= self._posts(step, awaited)
            lost |= silent - set(values)
            awaited = awaited - set(values) - lost
            if out_of_time or not awaited:
                break
            if self._is_skipped(step):
                raise Unavailable(SKIPPED)
            self._pause()
        by_seat = [values.get(ticket) for ticket in self._tickets]
        lost_seats = [self._tickets.index(ticket) for ticket in lost]
        return [by_seat, lost_seats]

    def part(self) -> None:
        """Leave the meeting. It returns only when the store is closed, so that no launcher can take it for its own."""
        until = self.end
        if self._leads:
            until -= 0.5  # the others must still see the store close
        try:
            with contextlib.suppress(Lost, Unavailable):
                self.store.put(f"parted/{self._ticket}", True)
                while time.monotonic() < until and not self._all_parted():
                    self._pause()
        finally:
            self.store.close()

    def _all_parted(self) -> bool:
        tickets = set(range(self.store.add("arrived", 0)))  # for the others, this raises `Lost` in the end
        if not self._leads:
            return False
        parted = set(self._posts("parted", tickets))
        staying = tickets - parted - self._lost_tickets()
        return staying == self._silent(staying, SILENCE)

    def _lost_tickets(self) -> set[int]:
        return {self._tickets[seat] for seat in self.lost}

    def _posts(self, step: str, tickets: Iterable[int]) -> Mapping[int, Any]:
        """Return what these nodes have posted for a step so far, by ticket."""
        tickets = list(tickets)
        texts = self.store.read(f"{step}/{ticket}" for ticket in tickets)
        return {ticket: unpack(text) for ticket, text in zip(tickets, texts, strict=True) if text}

    def _silent(self, tickets: Iterable[int], seconds: float) -> set[int]:
        """Return the tickets of those that have gone, or whose pulse has stood still this long."""
        others = [ticket for ticket in tickets if ticket != self._ticket]
        now = time.monotonic()
        pulses = self.store.read(f"pulse/{ticket}" for ticket in others)
        silent = set()
        for ticket, pulse in zip(others, pulses, strict=True):
            last_pulse, since = self._pulses.get(ticket, (pulse, now))
            if pulse != last_pulse:
                since = now
            self._pulses[ticket] = (pulse, since)
            if pulse == "gone" or now - since >= seconds:
                silent.add(ticket)
        return silent

    def _pause(self, least: float = 0.02) -> None:
        """Sleep between two questions to the store. The more nodes, the less often each asks."""
        if time.monotonic() > self.end:
            raise Lost
        seconds = max(least, len(self._tickets) / 2000)
        time.sleep(min(seconds, 0.25))


def _seat(nodes: Mapping[int, Node]) -> dict[int, Node]:
    """Order the nodes by rank and name, and tell apart those that share a name, as containers can."""
    names = Counter(node.name for node in nodes.values())
    tickets = sorted(nodes, key=lambda ticket: (nodes[ticket].rank or 0, nodes[ticket].name))
    seated = {}
    for seat, ticket in enumerate(tickets):
        node = nodes[ticket]
        if names[node.name] > 1:
            node = replace(node, name=f"{node.name}#{seat}")
        seated[ticket] = node
    return seated
