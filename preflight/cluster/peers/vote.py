"""The meeting's last step: each node tells what would stop it, so that all launch or none does."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from preflight.cluster.codec import decode, encode
from preflight.cluster.peers.meeting import Meeting
from preflight.cluster.peers.store import Lost
from preflight.core.findings import Finding
from preflight.core.plugins import Unavailable
from preflight.core.text import shorten
from preflight.facts.peers import Objection, Roster, Vote

LONGEST = 1000  # characters of a summary or a fix
MOST = 10  # objections of one node


def take_vote(meeting: Meeting, roster: Roster, blockers: Sequence[Finding]) -> Vote:
    """Vote, and close the meeting. The blockers cross the network, so their secrets must be hidden already."""
    own = [_objection(finding) for finding in blockers[:MOST]]
    try:
        ballots = meeting.vote(encode(own))
    except Lost:
        return Vote(lost=(roster.leader,), enough=False)
    except Unavailable:  # our end of the store was killed, so the others stop for this node
        if meeting.seat is None:
            return Vote()
        return Vote(lost=(roster.nodes[meeting.seat].name,), enough=False)
    finally:
        meeting.part()
    silent = [seat for seat, ballot in enumerate(ballots) if ballot is None]
    return Vote(
        objections=_new_objections(roster, ballots, own),
        lost=tuple(roster.nodes[seat].name for seat in silent if seat in meeting.lost),
        unheard=tuple(roster.nodes[seat].name for seat in silent if seat not in meeting.lost),
        enough=len(ballots) - len(meeting.lost) >= roster.fewest,
    )


def _new_objections(roster: Roster, ballots: Sequence[Any], own: Sequence[Objection]) -> tuple[Objection, ...]:
    """Return what this node has not found itself: each objection once, with the nodes that raise it."""
    known = {(objection.check, objection.summary) for objection in own}
    objections: dict[tuple[str, str], Objection] = {}
    for node, ballot in zip(roster.nodes, ballots, strict=True):
        for data in ballot or ():
            objection = decode(Objection, data)
            key = (objection.check, objection.summary)
            if key not in known:
                first = objections.get(key, objection)
                objections[key] = replace(first, nodes=(*first.nodes, node.name))
    return tuple(objections.values())


def _objection(finding: Finding) -> Objection:
    return Objection(
        check=finding.check,
        status=finding.status,
        summary=shorten(finding.summary, LONGEST),
        fix=finding.fix if len(finding.fix) <= LONGEST else "",
        fault=finding.fault,
        transient=finding.transient,
    )
