"""Whether the nodes of one launch are all there, can reach each other, are alike, and agree: the outcome of --peers."""

from collections.abc import Iterator, Sequence

from preflight.core.findings import Finding, failed, flagged, passed, unknown
from preflight.core.plugins import check
from preflight.core.text import age, count, listing
from preflight.facts.job import Job
from preflight.facts.peers import Peers, Roster, Vote

from ._differences import odd_nodes
from ._links import broken_links
from ._nodes import grouped, names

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
        "{master} is another program, or another torch",
        "It answers, but not as this node's torch expects. Something else holds the port, or the master has an older "
        "torch, whose store a newer one can't talk to.",
        "Use a free port, and the same torch, on every node.",
    ),
    "lost": (
        "the master {master} was lost while the nodes gathered",
        "Its launch was stopped or killed, or the network to it failed.",
        "Read that node's log, then start all nodes again.",
    ),
}


@check("peers")
def peers(peers: Peers, job: Job) -> Iterator[Finding]:
    """With --peers: every node arrives, reaches the others, and matches them."""
    if not peers.roster:
        yield _unreached(peers, job)
        return
    roster = peers.roster
    problems = [
        *_repeated(roster),
        *_attendance(roster, peers),
        *broken_links(peers),
        *odd_nodes(roster.nodes),
    ]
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


def _missing_ranks(roster: Roster) -> list[int]:
    ranks = {node.rank for node in roster.nodes}
    return [] if None in ranks else [rank for rank in range(roster.most) if rank not in ranks]


def _node_ranks(ranks: Sequence[int]) -> str:
    return f"node rank{'s' * (len(ranks) > 1)} {listing(ranks, 4)}"


def _repeated(roster: Roster) -> Iterator[Finding]:
    missing = _missing_ranks(roster)
    for rank, nodes in grouped(roster.nodes, lambda node: node.rank).items():
        if rank is not None and len(nodes) > 1:
            yield failed(
                f"node rank {rank} is repeated: {names(nodes)}",
                cause="The launchers would wait for each other until they time out."
                + (f" No node has {_node_ranks(missing)}." if missing else ""),
                fix=f"Give each node its own node rank, from 0 to {roster.most - 1}.",
                data={"rank": rank, "nodes": [node.name for node in nodes], "missing": missing},
            )


def _attendance(roster: Roster, peers: Peers) -> Iterator[Finding]:
    missing, came = _missing_ranks(roster), names(roster.nodes, 8)
    data = {"missing": missing, "absent": list(peers.absent), "nodes": [node.name for node in roster.nodes]}
    if roster.intruded:
        yield failed(
            f"{_node_ranks(missing) if len(missing) == 1 else 'a node'} launched without --peers",
            cause=f"A real launcher connected to the meeting, and fails when that closes. Only {came} had --peers.",
            fix="Start every node with `preflight run --peers`, or none.",
            data=data,
        )
    elif not roster.complete:
        left = [node for node in roster.left if node.name not in {each.name for each in roster.nodes}]
        number = f"{roster.fewest - len(roster.nodes)} of {roster.fewest} nodes"
        who = listing(peers.absent, 3) or (_node_ranks(missing) if missing else number)
        yield failed(
            f"{names(left)} came, but died before the rest came"
            if left
            else f"{who} did not arrive in {age(roster.waited)}",
            cause=f"Only {came} came" + (f", without {_node_ranks(missing)}." if missing else "."),
            fix="Read the missing node's log: it says if the master was out of its reach. Start the same command "
            "there, or lower the number of nodes.",
            fault="environment",
            data=data,
        )
    elif peers.late and roster.nodes[0].rank is not None:
        yield failed(
            f"this node came after all {roster.most} had met",
            cause=f"The job is complete with {came}.",
            fix="Start it on fewer nodes, or raise the number of nodes on all of them.",
        )
