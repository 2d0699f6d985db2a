"""Whether the nodes of one launch are all there, can reach each other, are alike, and agree: the outcome of --peers."""

from collections.abc import Iterator

from preflight.core.findings import Finding, failed, flagged, passed, unknown
from preflight.core.plugins import check
from preflight.core.text import count, listing
from preflight.facts.job import Job
from preflight.facts.peers import Objection, Peers, Roster, Vote

from ._attendance import attendance, repeated_ranks, unreached_master
from ._differences import odd_nodes
from ._links import broken_links


@check("peers")
def peers(peers: Peers, job: Job) -> Iterator[Finding]:
    """With --peers: every node arrives, reaches the others, and matches them."""
    roster = peers.roster
    if not roster:
        yield unreached_master(peers, job)
        return
    problems = [
        *repeated_ranks(roster),
        *attendance(roster, peers),
        *broken_links(peers),
        *odd_nodes(roster.nodes),
    ]
    yield from problems
    if peers.untested and roster.complete:
        yield unknown(f"connections of {listing(peers.untested, 3)} were not tried")
    elif not problems:
        yield _all_met(roster, peers.tried)


def _all_met(roster: Roster, directions: int) -> Finding:
    interfaces: set[str] = set()
    for node in roster.nodes:
        interfaces.update(endpoint.interface for endpoint in node.endpoints if endpoint.needed and endpoint.interface)
    summary = count(len(roster.nodes), "node")
    if len(roster.nodes) < roster.most:
        summary += f" of up to {roster.most}"
    summary += " met"
    if directions and interfaces:
        summary += f"; {count(directions, 'direction')} open on {listing(sorted(interfaces), 2)}"
    data = {"nodes": [node.name for node in roster.nodes], "directions": directions}
    return passed(summary, notable=True, data=data)


@check("peers")
def one_verdict(vote: Vote) -> Iterator[Finding]:
    """With --peers: what stops one node stops them all."""
    for objection in vote.objections:
        yield _stopped_elsewhere(objection)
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


def _stopped_elsewhere(objection: Objection) -> Finding:
    nodes = listing(objection.nodes, 3)
    fix = f"Read the report on {nodes}."
    if objection.fix:
        fix = f"On {nodes}: {objection.fix}"
    return failed(
        f"{nodes} can't launch: {objection.check}",
        cause=f"On {nodes}, {objection.check} ended as {objection.status}: {objection.summary}.",
        fix=fix,
        fault="job" if objection.fault == "job" else "environment",  # this node must not be drained for it
        transient=objection.transient,
        data={"nodes": list(objection.nodes), "check": objection.check},
    )
