"""For `peers`: the directions between nodes that are broken, by their cause."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from preflight.core.findings import Finding, Trial, flagged
from preflight.core.text import listing, quote
from preflight.facts.peers import Endpoint, Link, Node, Peers
from preflight.facts.rehearsal import VARIABLES

from ._nodes import grouped


def broken_links(peers: Peers) -> Iterator[Finding]:
    for (purpose, needed, wrong), links in grouped(peers.broken, _kind).items():
        fatal = any(_surely_opened(link, peers) for link in links)
        summary, cause, fix = (_unnamed if purpose == "store" else _misplaced if wrong else _blocked)(links, peers)
        directions = [{"from": link.source, "to": link.target, "obstacle": link.obstacle} for link in links]
        trial: Trial | None = Trial(backend=purpose, between_nodes=True, obstacle_seen=True)
        if not needed:
            trial = None
            cause += " The job is not seen to connect this way, so it may not matter."
        elif not fatal:
            cause += f" But {purpose} opens only some directions, so only --live shows whether it gets by."
        yield flagged(
            summary,
            certain=needed and fatal,
            cause=cause,
            fix=fix,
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
        order = [node.name for node in sorted(peers.roster.nodes if peers.roster else (), key=_place)]
        return order[0] in (link.source, link.target) or (link.source, link.target) in pairwise(order)
    return True


def _place(node: Node) -> tuple[int, list[str]]:
    """Orders the nodes as their launcher will: by node rank, or under c10d by the name that each gives it."""
    return node.rank or 0, [each.address for each in node.endpoints if each.purpose == "store"]


def _kind(link: Link) -> tuple[str, bool, bool]:
    return link.endpoint.purpose, link.endpoint.needed, link.endpoint.better is not None


def _misplaced(links: Sequence[Link], peers: Peers) -> tuple[str, str, str]:
    targets = {link.target: link.endpoint for link in sorted(links, key=lambda link: link.target)}
    first = next(iter(targets.values()))
    chosen = listing((f"{name} on {_interface(each)}" for name, each in targets.items()), 4)
    fixes = (
        f"On {listing((name for name, _ in same), 4)}:\n  export {VARIABLES[first.purpose]}={quote(better)}"
        for better, same in grouped(targets.items(), lambda target: target[1].better).items()
    )
    return (
        f"wrong interface on {listing(targets, 2)}: {_interface(first)}",
        f"For {first.purpose}, {chosen} would listen where others can't connect: {_directions(links)}.",
        "\n".join(fixes),
    )


def _interface(endpoint: Endpoint) -> str:
    return f"{endpoint.interface} ({endpoint.address or 'no address'})"


def _blocked(links: Sequence[Link], peers: Peers) -> tuple[str, str, str]:
    sources, targets = dict.fromkeys(link.source for link in links), dict.fromkeys(link.target for link in links)
    summary = f"{listing(sources, 3)} can't connect to {listing(targets, 3)}"
    if len(sources) > 1 and len(targets) > 1:
        summary = f"{len(links)} of {peers.tried} directions between nodes are blocked"
    if all(link.obstacle == "stalled" for link in links):
        cause = f"Connections open, but large packets don't arrive: {_directions(links)}."
        return summary, cause, "Lower the interfaces' MTU to what the switches or the tunnel between them carry."
    return (
        summary,
        f"The master's port is open, but {links[0].endpoint.purpose} listens on random ports, and those are not: "
        f"{_directions(links)}. The ranks would hang until their timeout.",
        f"In the firewall or security group of {listing(targets, 4)}, allow TCP from the other nodes on all ports.",
    )


def _unnamed(links: Sequence[Link], peers: Peers) -> tuple[str, str, str]:
    name, target = links[0].endpoint.address, links[0].target
    return (
        f"others can't reach {target} by its name {name}",
        f"A c10d launch makes that name MASTER_ADDR, with a random port: {_directions(links)}.",
        "Make the name lead there from every node, or give each node's torchrun its own IP address:\n"
        "  --local-addr ADDRESS",
    )


def _directions(links: Iterable[Link]) -> str:
    words = {"stranger": "another machine answers"}
    return listing(
        (f"{link.source} -> {link.target} ({words.get(link.obstacle, link.obstacle)})" for link in links), 12
    )
