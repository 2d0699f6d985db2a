"""compare: the odd nodes out, among those with the same kind of GPU."""

from collections import Counter
from collections.abc import Iterator, Mapping

from preflight.cluster.nodes import fold
from preflight.cluster.snapshots.profile import NO_DRIVER, SUBJECTS, ApproximateBytes, NodeProfile
from preflight.core.findings import Finding, passed, unknown, warned
from preflight.core.text import count, listing, quote, shorten

CHECK = "compare"
TOLERANCE = 0.02  # like machines differ a little in what their firmware and kernels keep
ABSENT = "none"
Difference = tuple[str, str, str, bool]  # the trait, these nodes' value, the usual one, and whether most have that


def compare(nodes: Mapping[str, NodeProfile]) -> Iterator[Finding]:
    groups: dict[str, dict[str, NodeProfile]] = {}
    for name, makeup in nodes.items():
        groups.setdefault(makeup.group, {})[name] = makeup
    for kind, group in groups.items():
        if kind == NO_DRIVER:
            yield _without_driver(group)
        elif len(group) == 1:
            yield unknown(f"{fold(group)}: the only node with {kind}", check=CHECK, data={"hosts": list(group)})
        else:
            yield from _within(kind, group)


def _without_driver(group: Mapping[str, NodeProfile]) -> Finding:
    return warned(
        f"{fold(group)}: the GPUs were not seen",
        check=SUBJECTS["GPUs"].check,
        cause=f"{listing(dict.fromkeys(makeup.problem for makeup in group.values()), 2)}.",
        fix=_leave_out(list(group)),
        fault="node",
        data={"hosts": list(group)},
    )


def _within(kind: str, group: Mapping[str, NodeProfile]) -> Iterator[Finding]:
    """One finding for each set of nodes that differs in one subject, however many of its traits do."""
    odd: dict[tuple[str, tuple[str, ...]], list[Difference]] = {}
    for subject in dict.fromkeys(subject for makeup in group.values() for subject in makeup.subjects):
        seen = {name: makeup.subjects[subject] for name, makeup in group.items() if subject in makeup.subjects}
        for names, difference in _differences(seen):
            odd.setdefault((subject, names), []).append(difference)
        if unseen := [name for name, makeup in group.items() if subject in makeup.unseen]:
            summary = f"{fold(unseen)}: no {subject} in the snapshot"
            yield unknown(summary, check=SUBJECTS[subject].check, data={"hosts": unseen})
    differing = {name for _, names in odd for name in names}
    if alike := [name for name in group if name not in differing]:
        summary = f"{count(len(alike), 'node')} with {kind} {'agree' if alike[1:] else 'for reference'}: {fold(alike)}"
        yield passed(summary, check=CHECK, notable=True, data={"hosts": alike, "group": kind})
    for (subject, names), differences in odd.items():
        yield _odd_ones(kind, subject, list(names), differences)


def _differences(nodes: Mapping[str, Mapping[str, object]]) -> Iterator[tuple[tuple[str, ...], Difference]]:
    first = next(iter(nodes.values()))
    disputed = {trait for own in nodes.values() if own != first for trait, _ in own.items() ^ first.items()}
    for trait in sorted(disputed):
        sides = _sides({name: own.get(trait, ABSENT) for name, own in nodes.items()})
        # In a tie, the side that has less of something is the odd one.
        ranks = {value: (-len(names), -value if isinstance(value, int) else 0) for value, names in sides.items()}
        usual, *others = sorted(ranks, key=ranks.__getitem__)
        for value in others:
            yield tuple(sides[value]), (trait, str(value), str(usual), len(sides[usual]) > len(sides[others[0]]))


def _sides(values: Mapping[str, object]) -> dict[object, list[str]]:
    """The nodes that have each value. A size that is close to a more common one counts as that one."""
    stands_for: dict[object, object] = {}
    anchors: list[ApproximateBytes] = []
    for value, _ in Counter(values.values()).most_common():
        if isinstance(value, ApproximateBytes):
            close = next((anchor for anchor in anchors if abs(anchor - value) <= TOLERANCE * anchor), None)
            anchors += [value] if close is None else []
            stands_for[value] = value if close is None else close
    sides: dict[object, list[str]] = {}
    for name, value in values.items():
        sides.setdefault(stands_for.get(value, value), []).append(name)
    return sides


def _odd_ones(kind: str, subject: str, names: list[str], differences: list[Difference]) -> Finding:
    told = [f"{trait} {shorten(value, 60)}, not {shorten(usual, 60)}" for trait, value, usual, _ in differences]
    more = f", and {len(told) - 3} more" if len(told) > 3 else ""
    tie = "" if all(clear for *_, clear in differences) else " As many nodes are on either side."
    return warned(
        f"{fold(names)}: {'; '.join(told[:3])}{more}",
        check=SUBJECTS[subject].check,
        cause=f"{SUBJECTS[subject].effect}{tie}",
        fix=_leave_out(names),
        fault=SUBJECTS[subject].fault,
        notes=tuple(told[3:]),
        data={
            "hosts": names,
            "group": kind,
            "subject": subject,
            "differences": [{"trait": trait, "value": value, "usual": usual} for trait, value, usual, _ in differences],
        },
    )


def _leave_out(names: list[str]) -> str:
    return f"Until that is mended, leave {'them' if names[1:] else 'it'} out:\n  --exclude={quote(fold(names))}"
