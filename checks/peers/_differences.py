"""For `peers`: what is not the same on every node."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from preflight.core.findings import Finding, flagged
from preflight.core.text import listing, shorten, version_of
from preflight.facts.peers import Node

from ._nodes import grouped, names

NCCL_COMPARES_VERSIONS = (2, 23, 0)  # [init.cc initTransportsRank]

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


def differences(nodes: Sequence[Node]) -> Iterator[Finding]:
    for subject, consequence in DIFFERENCES.items():
        seen = [node for node in nodes if subject in node.traits]
        traits = dict.fromkeys(name for node in seen for name in node.traits[subject])
        splits = {name: split for name in traits if len(split := _split(seen, subject, name)) > 1}
        if not splits:
            continue
        name, split = next(iter(splits.items()))
        (usual, _), *others = split.items()
        odd = [node for _, same in others for node in same]
        strict = subject == "nccl" and max(map(version_of, split)) >= NCCL_COMPARES_VERSIONS
        values = listing((f"{value} on {names(same)}" for value, same in split.items()), 4)
        more = f" So does {listing(list(splits)[1:], 5)}." if len(splits) > 1 else ""
        yield flagged(
            f"{name} differs on {names(odd, 2)}: {shorten(others[0][0], 20)}, not {shorten(usual, 20)}",
            certain=strict or (subject == "rendezvous" and not _only_elastic_ranges(splits)),
            cause=f"{name} differs: {values}.{more} {consequence}",
            fix=f"Make {listing(splits, 5)} the same on every node.",
            fault="job" if subject in ("rendezvous", "job") else "environment",
            data={"differs": list(splits), "nodes": [node.name for node in odd]},
        )


def _only_elastic_ranges(splits: Mapping[str, Iterable[str]]) -> bool:
    """Whether the nodes differ only in their MIN:MAX, and some number of nodes suits them all."""
    if list(splits) != ["the number of nodes"]:
        return False
    ranges = [re.fullmatch(r"(\d+):(\d+)", value) for value in splits["the number of nodes"]]
    bounds = [(int(found[1]), int(found[2])) for found in ranges if found]
    return len(bounds) == len(ranges) and max(low for low, _ in bounds) <= min(high for _, high in bounds)


def _split(nodes: Iterable[Node], subject: str, name: str) -> dict[str, list[Node]]:
    """The nodes by their value, the commonest first."""
    groups = grouped(nodes, lambda node: node.traits[subject].get(name, "unset"))
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))
