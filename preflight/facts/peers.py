"""What --peers learnt of the other nodes. All nodes that met hold the same."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from preflight.core.findings import Fault, Status

Obstacle = Literal["refused", "filtered", "unreachable", "unresolvable", "stranger", "stalled"]
Purpose = Literal["nccl", "gloo", "store"]  # "store" is the name by which a c10d launch finds its first node


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """Where the job will listen."""

    purpose: Purpose
    address: str  # empty where the interface has none, or doesn't exist
    interface: str = ""
    mtu: int | None = None
    needed: bool = True  # False where the job is not seen to connect this way
    better: str | None = None  # the interface that leads to the master, where that is another
    better_address: str = ""


@dataclass(frozen=True, kw_only=True)
class LaunchTraits:
    """This node's part in a job of several: what --peers and fleet compare with the other nodes'."""

    endpoints: tuple[Endpoint, ...]
    traits: Mapping[str, Mapping[str, str]]  # as in `Node`


@dataclass(frozen=True, kw_only=True)
class Node:
    """What a node tells the others at the meeting."""

    name: str
    rank: int | None = None  # None where the rendezvous assigns it
    token: str = ""  # what its listener answers
    port: int = 0  # of its listener
    endpoints: tuple[Endpoint, ...] = ()
    traits: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # by subject; one not seen is left out


@dataclass(frozen=True, kw_only=True)
class Roster:
    """Who came."""

    nodes: tuple[Node, ...]
    leader: str
    fewest: int  # that the launcher would start with
    most: int
    waited: float = 0
    left: tuple[Node, ...] = ()  # came, but were gone before the rest
    intruded: bool = False  # a real launcher connected to the meeting

    @property
    def complete(self) -> bool:
        return len(self.nodes) >= self.fewest and not self.intruded


@dataclass(frozen=True, kw_only=True)
class Link:
    """A direction that is broken."""

    source: str
    target: str
    endpoint: Endpoint  # the target's; it has `better` only if that could be reached
    obstacle: Obstacle


@dataclass(frozen=True, kw_only=True)
class Peers:
    """How the meeting went, up to the vote."""

    master: str  # as in "node1:29500"
    roster: Roster | None = None  # None where this node did not get to the meeting
    obstacle: Obstacle | Literal["lost"] | None = None  # why not
    waited: float = 0
    absent: tuple[str, ...] = ()  # the names of those that did not come, where they are known
    late: bool = False  # this node came after the roster was closed
    tried: int = 0  # directions
    broken: tuple[Link, ...] = ()
    untested: tuple[str, ...] = ()  # nodes whose directions were not tried


@dataclass(frozen=True, kw_only=True)
class Objection:
    """A finding that stops another node."""

    check: str
    status: Status
    summary: str
    fix: str = ""
    fault: Fault | None = None
    transient: bool = False
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Vote:
    """The meeting's last step: what stops one node stops all."""

    objections: tuple[Objection, ...] = ()  # without what every node finds by itself
    lost: tuple[str, ...] = ()  # nodes that died on the way
    unheard: tuple[str, ...] = ()  # alive, but too slow to vote
    enough: bool = True  # the launcher would start without the lost ones
