"""For `peers`: the directions between nodes that are broken, by their cause."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from preflight.core.edits import AnyEdit, Fix, Variable
from preflight.core.findings import Finding, Trial, flagged
from preflight.core.text import listing
from preflight.facts.peers import Endpoint, Link, Node, Peers
from preflight.facts.rehearsal import VARIABLES

from ._nodes import grouped


class LinkMessage(NamedTuple):
    summary: str
    cause: str
    fix: Fix


def broken_links(peers: Peers) -> Iterator[Finding]:
    """Yield a finding for each kind of broken direction."""
    for links in grouped(peers.broken, _kind).values():
        yield _judge(links, peers)


def _kind(link: Link) -> tuple[str, bool, bool]:
    return link.endpoint.purpose, link.endpoint.needed, link.endpoint.better is not None


def _judge(links: Sequence[Link], peers: Peers) -> Finding:
    endpoint = links[0].endpoint
    if endpoint.purpose == "store":
        message = _unreachable_name(links)
    elif endpoint.better is not None:
        message = _wrong_interface(links)
    else:
        message = _blocked(links, peers)
    fatal = any(_surely_opened(link, peers) for link in links)
    cause = message.cause
    trial: Trial | None = Trial(backend=endpoint.purpose, between_nodes=True, obstacle_seen=True)
    if not endpoint.needed:
        trial = None
        cause += " The job is not seen to connect this way, so it may not matter."
    elif not fatal:
        cause += f" But {endpoint.purpose} opens only some directions, so only --live shows whether it gets by."
    directions = [{"from": link.source, "to": link.target, "obstacle": link.obstacle} for link in links]
    return flagged(
        message.summary,
        certain=endpoint.needed and fatal,
        cause=cause,
        fix=message.fix,
        fault="environment",
        data={"broken": directions},
        trial=trial,
    )


def _surely_opened(link: Link, peers: Peers) -> bool:
    """Whether the job can't do without this direction."""
    purpose = link.endpoint.purpose
    if purpose == "gloo":  # one connection joins each pair of ranks, and either may open it
        reverse = (link.target, link.source, purpose)
        return any((other.source, other.target, other.endpoint.purpose) == reverse for other in peers.broken)
    if purpose == "nccl":  # every rank talks with the first, both ways, and calls the next [bootstrap.cc]
        nodes = peers.roster.nodes if peers.roster else ()
        order = [node.name for node in sorted(nodes, key=_launch_order)]
        direction = (link.source, link.target)
        return order[0] in direction or direction in pairwise(order)
    return True


def _launch_order(node: Node) -> tuple[int, list[str]]:
    """Order the nodes as their launcher will: by node rank, or under c10d by the name that each gives it."""
    store_names = [endpoint.address for endpoint in node.endpoints if endpoint.purpose == "store"]
    return node.rank or 0, store_names


def _wrong_interface(links: Sequence[Link]) -> LinkMessage:
    endpoints = {link.target: link.endpoint for link in links}
    targets = sorted(endpoints)
    first = endpoints[targets[0]]
    chosen = [f"{name} on {_interface(endpoints[name])}" for name in targets]
    fix: list[str | AnyEdit] = []
    for better, names in grouped(targets, lambda name: endpoints[name].better).items():
        fix += [f"On {listing(names, 4)}:", Variable(VARIABLES[first.purpose], better)]
    return LinkMessage(
        summary=f"wrong interface on {listing(targets, 2)}: {_interface(first)}",
        cause=f"For {first.purpose}, {listing(chosen, 4)} would listen where others can't connect: "
        f"{_directions(links)}.",
        fix=fix,
    )


def _interface(endpoint: Endpoint) -> str:
    return f"{endpoint.interface} ({endpoint.address or 'no address'})"


def _blocked(links: Sequence[Link], peers: Peers) -> LinkMessage:
    sources = dict.fromkeys(link.source for link in links)
    targets = dict.fromkeys(link.target for link in links)
    summary = f"{listing(sources, 3)} can't connect to {listing(targets, 3)}"
    if len(sources) > 1 and len(targets) > 1:
        summary = f"{len(links)} of {peers.tried} directions between nodes are blocked"
    if all(link.obstacle == "stalled" for link in links):
        return LinkMessage(
            summary=summary,
            cause=f"Connections open, but large packets don't arrive: {_directions(links)}.",
            fix="Lower the interfaces' MTU to what the switches or the tunnel between them carry.",
        )
    return LinkMessage(
        summary=summary,
        cause=f"The master's port is open, but {links[0].endpoint.purpose} listens on random ports, and those are "
        f"not: {_directions(links)}. The ranks would hang until their timeout.",
        fix=f"In the firewall or security group of {listing(targets, 4)}, allow TCP from the other nodes on all ports.",
    )


def _unreachable_name(links: Sequence[Link]) -> LinkMessage:
    first = links[0]
    return LinkMessage(
        summary=f"others can't reach {first.target} by its name {first.endpoint.address}",
        cause=f"A c10d launch makes that name MASTER_ADDR, with a random port: {_directions(links)}.",
        fix="Make the name lead there from every node, or give each node's torchrun its own IP address "
        "with --local-addr.",
    )


def _directions(links: Iterable[Link]) -> str:
    shown = []
    for link in links:
        obstacle = "another machine answers" if link.obstacle == "stranger" else link.obstacle
        shown.append(f"{link.source} -> {link.target} ({obstacle})")
    return listing(shown, 12)
