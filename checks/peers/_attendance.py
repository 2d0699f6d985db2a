"""For `peers`: who came to the meeting, and why this node did not."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from preflight.core.findings import Finding, failed
from preflight.core.text import age, listing
from preflight.facts.job import Job
from preflight.facts.peers import Peers, Roster

from ._nodes import grouped, names


class UnreachedMessage(NamedTuple):
    summary: str
    cause: str
    fix: str


# For each way of missing the master.
UNREACHED = {
    "refused": UnreachedMessage(
        "the master {master} refused connections for {waited}",
        "That machine is up, but nothing listened on the port: its launch has not started, has already given up, or "
        "uses another port.",
        "Read that node's log, and start the same command there. {serves}",
    ),
    "filtered": UnreachedMessage(
        "the master {master} is filtered: no answer for {waited}",
        "Packets there vanish, so a firewall or a security group drops them, or the machine is off.",
        "Allow TCP on all ports between the nodes, and check the address.",
    ),
    "unreachable": UnreachedMessage(
        "the master {master} is unreachable: no route for {waited}",
        "The machine is down or on another network, or a firewall rejects us.",
        "Check that it is up, and give an address of it that all nodes can reach.",
    ),
    "unresolvable": UnreachedMessage(
        "the master {master} does not resolve",
        "This node found no address for that name in {waited}.",
        "Correct the name, give the master's IP address, or add it to /etc/hosts.",
    ),
    "stranger": UnreachedMessage(
        "{master} is another program, or another torch",
        "It answers, but not as this node's torch expects. Something else holds the port, or the master has an older "
        "torch, whose store a newer one can't talk to.",
        "Use a free port, and the same torch, on every node.",
    ),
    "lost": UnreachedMessage(
        "the master {master} was lost while the nodes gathered",
        "Its launch was stopped or killed, or the network to it failed.",
        "Read that node's log, then start all nodes again.",
    ),
}


def unreached_master(peers: Peers, job: Job) -> Finding:
    serves = "That node needs node rank 0."
    if job.rendezvous == "c10d":
        serves = "If the address is not that of its hostname, it needs --rdzv-conf is_host=1."
    message = UNREACHED[peers.obstacle or "lost"]
    blanks = {"master": peers.master, "waited": age(peers.waited), "serves": serves}
    return failed(
        message.summary.format_map(blanks),
        cause=message.cause.format_map(blanks),
        fix=message.fix.format_map(blanks),
        fault="environment",
        data={"master": peers.master, "obstacle": peers.obstacle},
    )


def repeated_ranks(roster: Roster) -> Iterator[Finding]:
    missing = _missing_ranks(roster)
    cause = "The launchers would wait for each other until they time out."
    if missing:
        cause += f" No node has {_node_ranks(missing)}."
    for rank, nodes in grouped(roster.nodes, lambda node: node.rank).items():
        if rank is not None and len(nodes) > 1:
            yield failed(
                f"node rank {rank} is repeated: {names(nodes)}",
                cause=cause,
                fix=f"Give each node its own node rank, from 0 to {roster.most - 1}.",
                data={"rank": rank, "nodes": [node.name for node in nodes], "missing": missing},
            )


def attendance(roster: Roster, peers: Peers) -> Iterator[Finding]:
    """Judge whether the nodes that came are those that the job needs."""
    missing = _missing_ranks(roster)
    came = names(roster.nodes, 8)
    data = {"missing": missing, "absent": list(peers.absent), "nodes": [node.name for node in roster.nodes]}
    ranks_are_fixed = roster.nodes[0].rank is not None
    if roster.intruded:
        intruder = _node_ranks(missing) if len(missing) == 1 else "a node"
        yield failed(
            f"{intruder} launched without --peers",
            cause=f"A real launcher connected to the meeting, and fails when that closes. Only {came} had --peers.",
            fix="Start every node with `preflight run --peers`, or none.",
            data=data,
        )
    elif not roster.complete:
        cause = f"Only {came} came"
        if missing:
            cause += f", without {_node_ranks(missing)}"
        yield failed(
            _who_is_missing(roster, peers),
            cause=f"{cause}.",
            fix="Read the missing node's log: it says if the master was out of its reach. Start the same command "
            "there, or lower the number of nodes.",
            fault="environment",
            data=data,
        )
    elif peers.late and ranks_are_fixed:
        yield failed(
            f"this node came after all {roster.most} had met",
            cause=f"The job is complete with {came}.",
            fix="Start it on fewer nodes, or raise the number of nodes on all of them.",
        )


def _who_is_missing(roster: Roster, peers: Peers) -> str:
    present = {node.name for node in roster.nodes}
    died = [node for node in roster.left if node.name not in present]
    if died:
        return f"{names(died)} came, but died before the rest came"
    missing = _missing_ranks(roster)
    if peers.absent:
        who = listing(peers.absent, 3)
    elif missing:
        who = _node_ranks(missing)
    else:
        who = f"{roster.fewest - len(roster.nodes)} of {roster.fewest} nodes"
    return f"{who} did not arrive in {age(roster.waited)}"


def _missing_ranks(roster: Roster) -> list[int]:
    ranks = {node.rank for node in roster.nodes}
    if None in ranks:  # the rendezvous assigns them
        return []
    return [rank for rank in range(roster.most) if rank not in ranks]


def _node_ranks(ranks: Sequence[int]) -> str:
    noun = "node ranks" if len(ranks) > 1 else "node rank"
    return f"{noun} {listing(ranks, 4)}"
