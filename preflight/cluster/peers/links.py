"""Where each node's backend will listen, and whether the others can connect there."""

import contextlib
import functools
import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from preflight.cluster.peers import sockets
from preflight.cluster.peers.meeting import Meeting
from preflight.cluster.peers.store import Lost
from preflight.core.plugins import Unavailable
from preflight.facts.job import Job
from preflight.facts.network import Interface, Interfaces, Lookup
from preflight.facts.peers import Endpoint, Link, Node, Obstacle, Peers
from preflight.facts.rehearsal import VARIABLES, Backend, Transport
from preflight.system.threads import side_by_side


def endpoints(job: Job, transport: Transport, interfaces: Interfaces, own_name: Lookup) -> Iterator[Endpoint]:
    """That of the job's backend, that of the other if the user chose an interface for it, and c10d's."""
    for backend in get_args(Backend):
        variable = VARIABLES[backend]
        if backend == transport.backend or transport.setting(variable):
            needed = backend == transport.backend and variable not in transport.scripted and not job.accelerator
            yield replace(_endpoint(backend, transport, interfaces, own_name), needed=needed)
    if job.rendezvous == "c10d":
        yield Endpoint(purpose="store", address=job.local_addr or socket.getfqdn())


def _endpoint(backend: Backend, transport: Transport, interfaces: Interfaces, own_name: Lookup) -> Endpoint:
    wanted = transport.setting(VARIABLES[backend])
    chosen: Interface | None
    if backend == "nccl":
        chosen = next(iter(interfaces.for_nccl(transport.settings, transport.nccl)), None)
        family = ":" if transport.setting("NCCL_SOCKET_FAMILY") == "AF_INET6" else ""
        address = next((each for each in chosen.addresses if family in each), "").partition("/")[0] if chosen else ""
    elif wanted:
        chosen = interfaces.named(wanted.partition(",")[0])
        address = chosen.address if chosen else ""
    else:  # the first address of its name that gloo can bind, else loopback [ProcessGroupGloo createDefaultDevice]
        own = (each for each in own_name.addresses if each in interfaces.addresses or each.startswith("127."))
        address = next(own, "127.0.0.1")
        chosen = interfaces.holding(address) or interfaces.named("lo")
    better = transport.towards_master if transport.towards_master != chosen else None
    return Endpoint(
        purpose=backend,
        address=address,
        interface=chosen.name if chosen else wanted,
        mtu=chosen.mtu if chosen and not chosen.loopback else None,
        better=better.name if better else None,
        better_address=better.address if better else "",
    )


def try_links(meeting: Meeting, peers: Peers) -> Peers:
    """Each node calls its partners, and all learn every result."""
    nodes = peers.roster.nodes if peers.roster else ()
    reports: list[Any] = [None] * len(nodes)
    with contextlib.suppress(Lost, Unavailable):  # the vote names the node
        seconds = min(sockets.CONNECT_TIMEOUT + 1, meeting.remaining() * 0.7)
        able = meeting.seat is not None and seconds >= sockets.LEAST_TIMEOUT
        reports = meeting.exchange("links", _call(nodes, meeting.seat or 0, seconds) if able else False)
    heard = {seat: report for seat, report in enumerate(reports) if isinstance(report, list)}
    return replace(
        peers,
        tried=sum(target in heard for seat in heard for target in sockets.partners(seat, len(nodes))),
        broken=tuple(_broken(nodes, heard)),
        untested=tuple(node.name for seat, node in enumerate(nodes) if seat not in heard),
    )


def _call(nodes: Sequence[Node], me: int, seconds: float) -> list[tuple[int, int, Obstacle, bool]]:
    """For each failure: the target, its endpoint, the obstacle, and whether its other interface is open."""
    calls = [
        (seat, number, endpoint)
        for seat in sockets.partners(me, len(nodes))
        for number, endpoint in enumerate(nodes[seat].endpoints)
        if endpoint.purpose != "store" or seat == _first_by_name(nodes)
    ]
    scope = next((endpoint.interface for endpoint in nodes[me].endpoints), "")
    targets = list({(seat, each) for seat, _, to in calls for each in (to.address, to.better_address) if each})
    tasks = [
        functools.partial(sockets.obstacle_to, _scoped(address, scope), nodes[seat].port, nodes[seat].token)
        for seat, address in targets
    ]
    late: Obstacle | None = "filtered"
    found = dict(zip(targets, side_by_side(tasks, seconds, late), strict=True))
    return [
        (seat, number, obstacle, found.get((seat, endpoint.better_address), "unresolvable") is None)
        for seat, number, endpoint in calls
        if (obstacle := found.get((seat, endpoint.address), "unresolvable"))
    ]


def _scoped(address: str, interface: str) -> str:
    return f"{address}%{interface}" if address.startswith("fe80:") else address


def _first_by_name(nodes: Sequence[Node]) -> int:
    """c10d sorts the nodes by that name, and the first gets rank 0 [elastic/rendezvous/dynamic_rendezvous.py]."""
    names = [
        (each.address, seat) for seat, node in enumerate(nodes) for each in node.endpoints if each.purpose == "store"
    ]
    return min(names)[1]


def _broken(nodes: Sequence[Node], heard: Mapping[int, list[tuple[int, int, Obstacle, bool]]]) -> Iterator[Link]:
    for source, failures in heard.items():
        for target, number, obstacle, other_is_open in failures:
            if target in heard:  # one that died refuses too
                endpoint = nodes[target].endpoints[number]
                endpoint = endpoint if other_is_open else replace(endpoint, better=None)
                yield Link(source=nodes[source].name, target=nodes[target].name, endpoint=endpoint, obstacle=obstacle)
