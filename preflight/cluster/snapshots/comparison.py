"""compare: the odd nodes out, among those with the same kind of GPU."""

from collections.abc import Container, Iterator, Mapping, Sequence

from preflight.cluster.differences import SUBJECTS, Difference, find_differences
from preflight.cluster.nodes import fold
from preflight.cluster.snapshots.profile import NO_DRIVER, NodeProfile
from preflight.core.findings import Finding, flagged, passed, unknown, warned
from preflight.core.text import count, listing, shorten

CHECK = "compare"
MOST_IN_SUMMARY = 3  # traits; the rest go to the notes
FIX = "Have it made like the others, or leave it out."


def compare(nodes: Mapping[str, NodeProfile], sick: Container[str] = ()) -> Iterator[Finding]:
    """Group the nodes by their kind of GPU, and compare those of each group. The `sick` are never said to agree."""
    groups: dict[str, dict[str, NodeProfile]] = {}
    for name, profile in nodes.items():
        groups.setdefault(profile.group, {})[name] = profile
    for kind, group in groups.items():
        if kind == NO_DRIVER:
            yield _without_driver(group)
        elif len(group) == 1:
            yield unknown(f"{fold(group)}: the only node with {kind}", check=CHECK, data={"hosts": list(group)})
        else:
            yield from _compare_group(kind, group, sick)


def _without_driver(group: Mapping[str, NodeProfile]) -> Finding:
    problems = dict.fromkeys(profile.problem for profile in group.values())
    return warned(
        f"{fold(group)}: the GPUs were not seen",
        check=SUBJECTS["gpus"].check,
        cause=f"{listing(problems, 2)}.",
        fix=FIX,
        fault="node",
        data={"hosts": list(group)},
    )


def _compare_group(kind: str, group: Mapping[str, NodeProfile], sick: Container[str]) -> Iterator[Finding]:
    yield from _unseen_subjects(group)
    traits = {name: profile.traits for name, profile in group.items()}
    findings: list[Finding] = []
    for subject, differences in find_differences(traits).items():
        findings += name_odd_nodes(subject, differences, group)
    odd: set[str] = set()
    for finding in findings:
        odd.update(finding.data["hosts"])
    alike = [name for name in group if name not in odd and name not in sick]
    if alike:
        role = "agree" if len(alike) > 1 else "for reference"
        summary = f"{count(len(alike), 'node')} with {kind} {role}: {fold(alike)}"
        yield passed(summary, check=CHECK, notable=True, data={"hosts": alike, "group": kind})
    yield from findings


def _unseen_subjects(group: Mapping[str, NodeProfile]) -> Iterator[Finding]:
    """Say which snapshots lack something that others of the group tell."""
    for key, subject in SUBJECTS.items():
        unseen = [name for name, profile in group.items() if key in profile.unseen]
        if 0 < len(unseen) < len(group):
            summary = f"{fold(unseen)}: no {subject.title} in the snapshot"
            yield unknown(summary, check=subject.check, data={"hosts": unseen})


def name_odd_nodes(
    key: str, differences: Sequence[Difference], profiles: Mapping[str, NodeProfile], *, fatal: bool = False
) -> Iterator[Finding]:
    """Yield one finding for each set of nodes that differs in this subject, however many of its traits do."""
    subject = SUBJECTS[key]
    by_nodes: dict[tuple[str, ...], list[tuple[Difference, str]]] = {}
    for difference in differences:
        for side in difference.odd:
            by_nodes.setdefault(side.nodes, []).append((difference, side.value))
    for names, own in by_nodes.items():
        phrases = []
        records = []
        for difference, value in own:
            usual = difference.usual.value
            phrases.append(f"{difference.trait} {shorten(value, 60)}, not {shorten(usual, 60)}")
            records.append({"trait": difference.trait, "value": value, "usual": usual})
        summary = f"{fold(names)}: {'; '.join(phrases[:MOST_IN_SUMMARY])}"
        notes = tuple(phrases[MOST_IN_SUMMARY:])
        if notes:
            summary += f", and {len(notes)} more"
        cause = subject.effect
        if any(difference.is_tie for difference, _ in own):
            cause += " As many nodes are on either side."
        profile = profiles.get(names[0])
        yield flagged(
            summary,
            certain=fatal,
            check=subject.check,
            cause=cause,
            fix=FIX,
            fault=subject.fault,
            notes=notes,
            data={
                "hosts": list(names),
                "group": profile.group if profile else NO_DRIVER,
                "subject": subject.title,
                "differences": records,
            },
        )
