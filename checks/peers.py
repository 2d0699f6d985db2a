"""Whether the nodes of one launch are all there, can reach each other, are alike, and agree: the outcome of --peers."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from preflight.facts.job import Job
from preflight.facts.peers import Endpoint, Link, Node, Peers, Roster, Vote
from preflight.facts.rehearsal import VARIABLES, Rehearsal
from preflight.findings import Finding, failed, flagged, passed, unknown
from preflight.plugins import check
from preflight.text import age, count, listing, quote, shorten, version_of

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
NCCL_COMPARES_VERSIONS = (2, 23, 0)  # [init.cc initTransportsRank]

# For each way of missing the master: the summary, the cause and the fix.
UNREACHED = {
    "refused": (
        "the master {master} refused connections for {waited}",
        "That machine is up, but nothing listened on the port: its launch has not started, has already given up, or "
        "uses another port.",
        "Read that node's log, and start the same command there. {serves}",
    ),
    "filtered": (
        "the master {master} is filtered: no answer for {waited}",
        "Packets there vanish, so a firewall or a security group drops them, or the machine is off.",
        "Allow TCP on all ports between the nodes, and check the address.",
    ),
    "unreachable": (
        "the master {master} is unreachable: no route for {waited}",
        "The machine is down or on another network, or a firewall rejects us.",
        "Check that it is up, and give an address of it that all nodes can reach.",
    ),
    "unresolvable": (
        "the master {master} does not resolve",
        "This node found no address for that name in {waited}.",
        "Correct the name, give the master's IP address, or add it to /etc/hosts.",
    ),
    "stranger": (
        "the master {master} answers, but not as torch's store",
        "Another program holds the port, or the master's torch is too far from this node's to talk to it.",
        "Use a free port, and the same torch, on every node.",
    ),
    "lost": (
        "the master {master} was lost while the nodes gathered",
        "Its launch was stopped or killed, or the network to it failed.",
        "Read that node's log, then start all nodes again.",
    ),
}

# For each subject: what follows when it differs.
DIFFERENCES = {
    "rendezvous": "The launchers would never form one group.",
    "nccl": "From 2.23 NCCL refuses ranks of another version; before that they can hang.",
    "torch": "Ranks of different releases can disagree on a collective, and hang.",
    "driver": "Ranks on different drivers can choose different transports, and a node left behind often lacks more.",
    "gpus": "A node may have lost a GPU.",
    "ranks": "Most trainers assume as many ranks on each node.",
    "mtu": "Large packets can be dropped between them, which hangs the first big collective.",
    "settings": "Ranks that choose different algorithms or transports hang.",
    "job": "Ranks that run different steps hang in a collective, or train different models.",
    "model": "The ranks would build different models.",
    "weights": "One copy may be unfinished, or of another checkpoint.",
}


@check("peers")
def peers(peers: Peers, job: Job, rehearsal: Rehearsal | None) -> Iterator[Finding]:
    """With --peers: every node arrives, reaches the others, and matches them."""
    if not peers.roster:
        yield _unreached(peers, job)
        return
    roster = peers.roster
    problems = [*_attendance(roster, peers.late), *_links(peers, rehearsal), *_differences(roster.nodes)]
    yield from problems
    if peers.untested and roster.complete:
        yield unknown(f"connections of {listing(peers.untested, 3)} were not tried")
    elif not problems:
        used = {each.interface for node in roster.nodes for each in node.endpoints if each.needed and each.interface}
        met = count(len(roster.nodes), "node") + (f" of up to {roster.most}" if len(roster.nodes) < roster.most else "")
        over = f"; {count(peers.tried, 'direction')} open on {listing(sorted(used), 2)}" if peers.tried and used else ""
        data = {"nodes": [node.name for node in roster.nodes], "directions": peers.tried}
        yield passed(f"{met} met{over}", notable=True, data=data)


@check("peers")
def one_verdict(vote: Vote) -> Iterator[Finding]:
    """With --peers: what stops one node stops them all."""
    for objection in vote.objections:
        nodes = listing(objection.nodes, 3)
        yield failed(
            f"{nodes} can't launch: {objection.check}",
            cause=f"On {nodes}, {objection.check} ended as {objection.status}: {objection.summary}.",
            fix=f"On {nodes}: {objection.fix}" if objection.fix else f"Read the report on {nodes}.",
            fault="job" if objection.fault == "job" else "environment",  # this node must not be drained for it
            transient=objection.transient,
            data={"nodes": list(objection.nodes), "check": objection.check},
        )
    if vote.lost:
        yield flagged(
            f"{listing(vote.lost, 3)} died or fell silent midway",
            certain=not vote.enough,
            cause="It came to the meeting, but its launch was then stopped or killed, or the network to it failed.",
            fix="Read that node's log, then start all nodes again.",
            fault="environment",
            data={"lost": list(vote.lost)},
        )
    if vote.unheard:
        yield unknown(f"no verdict came from {listing(vote.unheard, 3)} in time", fix="raise --timeout")


def _unreached(peers: Peers, job: Job) -> Finding:
    serves = "That node needs node rank 0."
    if job.rendezvous == "c10d":
        serves = "If the address is not that of its hostname, it needs --rdzv-conf is_host=1."
    summary, cause, fix = (
        text.format(master=peers.master, waited=age(peers.waited), serves=serves)
        for text in UNREACHED[peers.obstacle or "lost"]
    )
    data = {"master": peers.master, "obstacle": peers.obstacle}
    return failed(summary, cause=cause, fix=fix, fault="environment", data=data)


def _attendance(roster: Roster, late: bool) -> Iterator[Finding]:
    by_rank = _grouped(roster.nodes, lambda node: node.rank)
    numbered = None not in by_rank
    missing = [rank for rank in range(roster.most) if rank not in by_rank] if numbered else []
    absent = f"node rank{'s' * (len(missing) > 1)} {listing(missing, 4)}"
    for rank, nodes in by_rank.items():
        if rank is not None and len(nodes) > 1:
            yield failed(
                f"node rank {rank} is repeated: {_names(nodes)}",
                cause="The launchers would wait for each other until they time out."
                + (f" No node has {absent}." if missing else ""),
                fix=f"Give each node its own node rank, from 0 to {roster.most - 1}.",
                data={"rank": rank, "nodes": [node.name for node in nodes], "missing": missing},
            )
    if roster.intruded:
        yield failed(
            f"{absent if len(missing) == 1 else 'a node'} launched without --peers",
            cause="A real launcher connected to the meeting, and would fail when that closes. "
            f"Those that came with --peers are {_names(roster.nodes)}.",
            fix="Start every node with `preflight run --peers`, or none.",
            data={"missing": missing},
        )
    elif not roster.complete:
        present = {node.name for node in roster.nodes}
        left = [node for node in roster.left if node.name not in present]
        short = f"{roster.fewest - len(roster.nodes)} of {roster.fewest} nodes"
        yield failed(
            f"{_names(left)} came, but was gone again before the rest"
            if left
            else f"{absent if missing else short} did not arrive in {age(roster.waited)}",
            cause=f"Only {_names(roster.nodes, 8)} met" + (f", without {absent}." if missing else "."),
            fix="Read the missing node's log: it says if the master was out of its reach. Start the same command "
            "there, or lower the number of nodes.",
            fault="environment",
            data={"missing": missing, "nodes": [node.name for node in roster.nodes]},
        )
    elif late and numbered:
        yield failed(
            f"this node came after all {roster.most} had met",
            cause=f"The job is complete with {_names(roster.nodes, 8)}.",
            fix="Start it on fewer nodes, or raise the number of nodes on all of them.",
        )


def _links(peers: Peers, rehearsal: Rehearsal | None) -> Iterator[Finding]:
    for (purpose, needed, wrong), links in _grouped(peers.broken, _kind).items():
        # A backend opens only some directions, so it may get by without these.
        proved = bool(rehearsal and rehearsal.proves(purpose, between_nodes=True))
        summary, cause, fix = (_unnamed if purpose == "store" else _misplaced if wrong else _blocked)(links, peers)
        directions = [{"from": link.source, "to": link.target, "obstacle": link.obstacle} for link in links]
        yield flagged(
            summary,
            certain=needed and not proved,
            cause=cause
            + (" The rehearsal got by all the same." if proved else "")
            + ("" if needed else " The job is not seen to connect this way, so it may not matter."),
            fix=fix,
            fault="environment",
            data={"broken": directions},
        )


def _kind(link: Link) -> tuple[str, bool, bool]:
    return link.endpoint.purpose, link.endpoint.needed, link.endpoint.better is not None


def _misplaced(links: Sequence[Link], peers: Peers) -> tuple[str, str, str]:
    targets = {link.target: link.endpoint for link in sorted(links, key=lambda link: link.target)}
    first = next(iter(targets.values()))
    chosen = listing((f"{name} on {_interface(each)}" for name, each in targets.items()), 4)
    fixes = (
        f"On {listing((name for name, _ in same), 4)}:\n  export {VARIABLES[first.purpose]}={quote(better)}"
        for better, same in _grouped(targets.items(), lambda target: target[1].better).items()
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


def _differences(nodes: Sequence[Node]) -> Iterator[Finding]:
    for subject, consequence in DIFFERENCES.items():
        seen = [node for node in nodes if subject in node.traits]
        names = dict.fromkeys(name for node in seen for name in node.traits[subject])
        splits = {name: split for name in names if len(split := _split(seen, subject, name)) > 1}
        if not splits:
            continue
        name, split = next(iter(splits.items()))
        (usual, _), *others = split.items()
        odd = [node for _, same in others for node in same]
        strict = subject == "nccl" and max(map(version_of, split)) >= NCCL_COMPARES_VERSIONS
        values = listing((f"{value} on {_names(same)}" for value, same in split.items()), 4)
        more = f" So does {listing(list(splits)[1:], 5)}." if len(splits) > 1 else ""
        yield flagged(
            f"{name} differs on {_names(odd, 2)}: {shorten(others[0][0], 20)}, not {shorten(usual, 20)}",
            certain=subject == "rendezvous" or strict,
            cause=f"{name} differs: {values}.{more} {consequence}",
            fix=f"Make {listing(splits, 5)} the same on every node.",
            fault="job" if subject in ("rendezvous", "job") else "environment",
            data={"differs": list(splits), "nodes": [node.name for node in odd]},
        )


def _split(nodes: Iterable[Node], subject: str, name: str) -> dict[str, list[Node]]:
    """The nodes by their value, the commonest first."""
    groups = _grouped(nodes, lambda node: node.traits[subject].get(name, "unset"))
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def _grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _names(nodes: Iterable[Node], most: int = 3) -> str:
    return listing((node.name for node in nodes), most)
