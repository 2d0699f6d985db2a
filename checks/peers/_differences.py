"""For `peers`: what is not the same on every node, in words."""

from collections.abc import Iterator, Sequence

from preflight.cluster.differences import SUBJECTS, Difference, find_differences, is_fatal
from preflight.core.findings import Fault, Finding, flagged
from preflight.core.text import listing, shorten
from preflight.facts.peers import Node


def odd_nodes(nodes: Sequence[Node]) -> Iterator[Finding]:
    """Yield a finding for each subject in which the nodes differ."""
    traits = {node.name: node.traits for node in nodes}
    for subject, differences in find_differences(traits).items():
        yield _describe(subject, differences)


def _describe(subject: str, differences: Sequence[Difference]) -> Finding:
    """Give the values of the first trait that differs, and name the rest."""
    first = differences[0]
    traits = [difference.trait for difference in differences]
    odd: list[str] = []
    for side in first.odd:
        odd += side.nodes
    values = [f"{side.value} on {listing(side.nodes, 3)}" for side in first.sides]
    cause = f"{first.trait} differs: {listing(values, 4)}."
    if len(traits) > 1:
        cause += f" So does {listing(traits[1:], 5)}."
    fault: Fault = SUBJECTS[subject].fault
    if fault == "node":  # every node reports this, and the healthy ones must not be drained for it
        fault = "environment"
    odd_value = shorten(first.odd[0].value, 20)
    usual_value = shorten(first.usual.value, 20)
    return flagged(
        f"{first.trait} differs on {listing(odd, 2)}: {odd_value}, not {usual_value}",
        certain=is_fatal(subject, differences),
        cause=f"{cause} {SUBJECTS[subject].effect}",
        fix=f"Make {listing(traits, 5)} the same on every node.",
        fault=fault,
        data={"differs": traits, "nodes": odd},
    )
