"""Whether the nodes can connect to where the others will listen."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from preflight.cluster.peers import sockets
from preflight.cluster.peers.meeting import Meeting
from preflight.cluster.peers.store import Lost
from preflight.core.plugins import Unavailable
from preflight.facts.peers import Endpoint, Link, Node, Obstacle, Peers
from preflight.system.threads import side_by_side

SeatAndAddress = tuple[int, str]


class FailedCall(NamedTuple):
    """A connection that was not made. It crosses the network as a list."""

    seat: int  # of the node that was called
    endpoint: int  # the index among that node's
    obstacle: Obstacle
    better_is_open: bool  # its interface that leads to the master could be reached


def try_links(meeting: Meeting, peers: Peers) -> Peers:
    """Call this node's partners, and return `peers` with the results of all nodes."""
    nodes = peers.roster.nodes if peers.roster else ()
    reports: list[Any] = []
    with contextlib.suppress(Lost, Unavailable):  # the vote names the node
        timeout = min(sockets.CONNECT_TIMEOUT + 1, meeting.remaining() * 0.7)
        own_report: object = False  # None would stand for a lost node
        if meeting.seat is not None and timeout >= sockets.LEAST_TIMEOUT:
            own_report = _call_partners(nodes, meeting.seat, timeout)
        reports = meeting.exchange("links", own_report)
    failures = {}  # by the seat of each node that made its calls
    for seat, report in enumerate(reports):
        if isinstance(report, list):
            failures[seat] = [FailedCall(*call) for call in report]
    tried = 0
    for seat in failures:
        tried += len(failures.keys() & sockets.partners(seat, len(nodes)))
    untested = tuple(node.name for seat, node in enumerate(nodes) if seat not in failures)
    return replace(peers, tried=tried, broken=tuple(_broken_links(nodes, failures)), untested=untested)


def _call_partners(nodes: Sequence[Node], me: int, timeout: float) -> list[FailedCall]:
    calls = list(_endpoints_to_call(nodes, me))
    targets: set[SeatAndAddress] = set()
    for seat, _, endpoint in calls:
        targets.update((seat, address) for address in (endpoint.address, endpoint.better_address) if address)
    obstacles = _connect(nodes, me, targets, timeout)
    failures = []
    for seat, index, endpoint in calls:
        obstacle = obstacles.get((seat, endpoint.address), "unresolvable")
        better_obstacle = obstacles.get((seat, endpoint.better_address), "unresolvable")
        if obstacle:
            failures.append(FailedCall(seat, index, obstacle, better_is_open=better_obstacle is None))
    return failures


def _endpoints_to_call(nodes: Sequence[Node], me: int) -> Iterator[tuple[int, int, Endpoint]]:
    """Yield each endpoint with its node's seat, and its index there."""
    for seat in sockets.partners(me, len(nodes)):
        for index, endpoint in enumerate(nodes[seat].endpoints):
            if endpoint.purpose != "store" or seat == _first_by_name(nodes):
                yield seat, index, endpoint


def _first_by_name(nodes: Sequence[Node]) -> int:
    """Return the seat that gets rank 0: c10d sorts the nodes by name [elastic/rendezvous/dynamic_rendezvous.py]."""
    names = []
    for seat, node in enumerate(nodes):
        names += [(endpoint.address, seat) for endpoint in node.endpoints if endpoint.purpose == "store"]
    _, first_seat = min(names)
    return first_seat


def _connect(
    nodes: Sequence[Node], me: int, targets: Iterable[SeatAndAddress], timeout: float
) -> dict[SeatAndAddress, Obstacle | None]:
    """Try all the addresses at once, and return what stands in the way of each."""
    own_endpoints = nodes[me].endpoints
    tasks = {}
    for seat, address in targets:
        scoped = address
        if address.startswith("fe80:") and own_endpoints:  # a link-local address needs our interface
            scoped = f"{address}%{own_endpoints[0].interface}"
        tasks[seat, address] = functools.partial(sockets.obstacle_to, scoped, nodes[seat].port, nodes[seat].token)
    if_late: Obstacle | None = "filtered"
    obstacles = side_by_side(list(tasks.values()), timeout, if_late)
    return dict(zip(tasks, obstacles, strict=True))


def _broken_links(nodes: Sequence[Node], failures: Mapping[int, list[FailedCall]]) -> Iterator[Link]:
    for source, calls in failures.items():
        for call in calls:
            if call.seat not in failures:  # one that died refuses too
                continue
            target = nodes[call.seat]
            endpoint = target.endpoints[call.endpoint]
            if not call.better_is_open:
                endpoint = replace(endpoint, better=None)
            yield Link(source=nodes[source].name, target=target.name, endpoint=endpoint, obstacle=call.obstacle)
