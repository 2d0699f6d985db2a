"""The one comparison of nodes, for --peers, fleet and compare: which node differs, in what, and whether that is fatal.

Each of them reads the nodes in its own way, and words its own findings. None of them decides anything of this.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from preflight.core.findings import Fault
from preflight.core.text import size
from preflight.knowledge import versions

Traits = Mapping[str, Mapping[str, object]]
"""A node's values, by subject and then by name. A subject that was not seen is left out, and is no difference."""

TOLERANCE = 0.02  # like machines differ a little in what their firmware and kernels keep
UNLIMITED = "unlimited"
NODE_COUNT = "the number of nodes"  # a trait of the rendezvous: "4", or "2:4" for an elastic range
# Variables that name a node's own hardware or paths, or only steer logging.
OWN_VARIABLES = re.compile(
    r"DEBUG|_FILE|IFNAME|_HCA|GID_INDEX|HOSTID|_(HOME|ROOT|DIR|PATH|VERSION)$|_RAS_|^CUDA_VISIBLE_DEVICES$"
)


class ApproximateBytes(int):
    """Bytes, which count as equal where they are close."""

    def __str__(self) -> str:
        return size(self)


class Subject(NamedTuple):
    """Something in which nodes can differ."""

    title: str
    check: str  # the id of the check that it concerns
    fault: Fault
    effect: str  # of a difference
    absent: str = "none"  # the value of a trait that only other nodes have
    amounts: bool = False  # its numbers say how much a node has, so in a tie the side with less is the odd one


# The keys cross the network under --peers and fleet, so they never change.
SUBJECTS = {
    "rendezvous": Subject(
        title="rendezvous",
        check="launch",
        fault="job",
        effect="The launchers would never form one group.",
    ),
    "gpus": Subject(
        title="GPUs",
        check="gpu-health",
        fault="node",
        effect="A job may lack a GPU there, or every rank may wait for the slowest.",
        amounts=True,
    ),
    "driver": Subject(
        title="driver",
        check="cuda-stack",
        fault="node",
        effect="What runs on one driver may fail, or take another path, on the other.",
    ),
    "memory": Subject(
        title="memory",
        check="host-memory",
        fault="node",
        effect="A job that fits the other nodes may be killed there.",
        amounts=True,
    ),
    "cpus": Subject(
        title="CPUs",
        check="cpu",
        fault="node",
        effect="Every rank waits for the node that loads its data slowest.",
        amounts=True,
    ),
    "shm": Subject(
        title="/dev/shm",
        check="shm",
        fault="environment",
        effect="NCCL and the data loaders may run out of it there.",
        amounts=True,
    ),
    "limits": Subject(
        title="limits",
        check="limits",
        fault="environment",
        effect="A job may run out of locked memory or open files there.",
        amounts=True,
    ),
    "interfaces": Subject(
        title="interfaces",
        check="network",
        fault="node",
        effect="NCCL may choose another interface there, and unequal MTUs make transfers hang.",
    ),
    "mtu": Subject(
        title="MTU",
        check="network",
        fault="node",
        effect="Large packets can be dropped between them, which hangs the first big collective.",
    ),
    "infiniband": Subject(
        title="InfiniBand",
        check="infiniband",
        fault="node",
        effect="NCCL may hang there, or slow the whole job.",
    ),
    "nccl": Subject(
        title="NCCL",
        check="nccl",
        fault="environment",
        effect=f"From {versions.NCCL_COMPARES_VERSIONS.since} NCCL refuses ranks of another version; "
        "before that they can hang.",
    ),
    "settings": Subject(
        title="NCCL settings",
        check="nccl",
        fault="environment",
        effect="Ranks that choose different algorithms or transports hang.",
        absent="unset",
    ),
    "variables": Subject(
        title="variables",
        check="nccl",
        fault="environment",
        effect="torch and CUDA may behave otherwise there.",
        absent="unset",
    ),
    "torch": Subject(
        title="torch",
        check="packages",
        fault="environment",
        effect="Ranks of different releases can disagree on a collective, and hang.",
    ),
    "packages": Subject(
        title="packages",
        check="packages",
        fault="environment",
        effect="The ranks would not all run the same code.",
    ),
    "ranks": Subject(
        title="ranks",
        check="gpu-count",
        fault="environment",
        effect="Most trainers assume as many ranks on each node.",
        amounts=True,
    ),
    "job": Subject(
        title="job",
        check="launch",
        fault="job",
        effect="Ranks that run different steps hang in a collective, or train different models.",
        absent="unset",
    ),
    "model": Subject(
        title="model",
        check="model-files",
        fault="environment",
        effect="The ranks would build different models.",
    ),
    "weights": Subject(
        title="weights",
        check="model-files",
        fault="environment",
        effect="One copy may be unfinished, or of another checkpoint.",
    ),
}


class Side(NamedTuple):
    """The nodes that have one value."""

    value: str
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Difference:
    """One trait on which the nodes disagree."""

    trait: str
    usual: Side
    odd: tuple[Side, ...]  # the largest first

    @property
    def sides(self) -> tuple[Side, ...]:
        return (self.usual, *self.odd)

    @property
    def is_tie(self) -> bool:
        return len(self.usual.nodes) == len(self.odd[0].nodes)


def is_nccl_setting(variable: str) -> bool:
    """Whether a variable is one of NCCL's that all nodes must share."""
    return variable.startswith("NCCL_") and not OWN_VARIABLES.search(variable)


def find_differences(nodes: Mapping[str, Traits]) -> dict[str, list[Difference]]:
    """Return the differences in each subject that has any. Where nothing else breaks a tie, the first node is usual."""
    found = {}
    for key, subject in SUBJECTS.items():
        seen = {name: traits[key] for name, traits in nodes.items() if key in traits}
        differences = []
        for trait in _disputed_traits(list(seen.values())):
            values = {name: own.get(trait, subject.absent) for name, own in seen.items()}
            usual, *odd = _sides(values, subject)
            if odd:
                differences.append(Difference(trait, usual, tuple(odd)))
        if differences:
            found[key] = differences
    return found


def is_fatal(subject: str, differences: Sequence[Difference]) -> bool:
    """Whether one job can't run on nodes that differ so."""
    if subject == "nccl":
        return any(versions.NCCL_COMPARES_VERSIONS.surely_holds_for(side.value) for side in differences[0].sides)
    if subject == "rendezvous":
        return not all(_ranges_overlap(difference) for difference in differences)
    return False


def _disputed_traits(nodes: Sequence[Mapping[str, object]]) -> list[str]:
    disputed: set[str] = set()
    for own in nodes[1:]:
        if own != nodes[0]:
            disputed.update(trait for trait, _ in own.items() ^ nodes[0].items())
    return sorted(disputed)


def _sides(values: Mapping[str, object], subject: Subject) -> list[Side]:
    """Group the nodes by their value, the usual one first."""
    stands_for = _merge_close_sizes(values.values())
    groups: dict[object, list[str]] = {}
    for name, value in values.items():
        groups.setdefault(stands_for.get(value, value), []).append(name)

    def weight(value: object) -> tuple[int, float]:
        return len(groups[value]), _amount(value) if subject.amounts else 0

    return [Side(str(value), tuple(groups[value])) for value in sorted(groups, key=weight, reverse=True)]


def _merge_close_sizes(values: Iterable[object]) -> dict[object, object]:
    """Map each size that is close to a more common one to that one."""
    stands_for: dict[object, object] = {}
    common: list[ApproximateBytes] = []
    for value, _ in Counter(values).most_common():
        if not isinstance(value, ApproximateBytes):
            continue
        close = [other for other in common if abs(other - value) <= TOLERANCE * other]
        if close:
            stands_for[value] = close[0]
        else:
            common.append(value)
    return stands_for


def _amount(value: object) -> float:
    """Say how much a value stands for. Numbers that crossed the network are text."""
    if value == UNLIMITED:
        return math.inf
    if isinstance(value, int):
        return value
    if isinstance(value, str) and value.isdecimal():
        return int(value)
    return 0


def _ranges_overlap(difference: Difference) -> bool:
    """Whether the nodes differ in their MIN:MAX, and some number of nodes suits them all."""
    if difference.trait != NODE_COUNT:
        return False
    least = []
    most = []
    for side in difference.sides:
        elastic = re.fullmatch(r"(\d+):(\d+)", side.value)
        if not elastic:
            return False
        least.append(int(elastic[1]))
        most.append(int(elastic[2]))
    return max(least) <= min(most)
