"""Many nodes' findings as one report's: what is equal is said once, for a set of nodes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from preflight.cluster.nodes import fold
from preflight.core.findings import Finding, Status, passed, worst
from preflight.core.text import count, quote

CHECK = "fleet"
VARIANTS = 3  # more findings than this that differ only in their figures are shown by one of them

Variants = dict[str, dict[str, Finding]]  # by summary, and then by node


def fold_findings(results: Mapping[str, Sequence[Finding]], differences: Iterable[Finding] = ()) -> list[Finding]:
    """Each finding names its nodes, in its summary and as `hosts` in its data. The last is the list to exclude.

    `differences` between nodes are added where the nodes' own checks have not said as much.
    """
    kinds: dict[tuple[object, ...], Variants] = {}
    for node, findings in results.items():
        seen = Counter[object]()  # one node's "GPU 3 is lost" and "GPU 5 is lost" stay apart
        for finding in findings:
            kind = finding.check, finding.status, finding.fault, re.sub(r"\d[\d.,]*( [KMGT]iB)?", "", finding.summary)
            seen[kind] += 1
            kinds.setdefault((kind, seen[kind]), {}).setdefault(finding.summary, {})[node] = finding
    folded = [finding for variants in kinds.values() for finding in _folded(variants, len(results))]
    flagged = _flagged(folded, Status.WARN)
    folded += [each for each in differences if not flagged[each.check].issuperset(each.data["hosts"])]
    return [*folded, *_conclusion(folded, len(results))]


def _flagged(findings: Iterable[Finding], least: Status) -> defaultdict[str, set[str]]:
    """For each check, the nodes where it ended at least so."""
    nodes = defaultdict[str, set[str]](set)
    for finding in findings:
        if finding.status.severity >= least.severity:
            nodes[finding.check].update(finding.data["hosts"])
    return nodes


def _folded(variants: Variants, total: int) -> Iterator[Finding]:
    groups = sorted(variants.values(), key=len, reverse=True)
    node, first = next(iter(groups[0].items()))
    if len(groups) == 1 or (len(groups) <= VARIANTS and first.status.severity > Status.PASS.severity):
        yield from (_as_one(group, total) for group in groups)
        return
    every = _as_one({node: finding for group in groups for node, finding in group.items()}, total)
    notes = tuple(f"{fold(group)}: {summary}" for summary, group in variants.items())
    yield replace(every, summary=f"{every.summary} (on {node}; figures vary)", notes=every.notes + notes)


def _as_one(findings: Mapping[str, Finding], total: int) -> Finding:
    """The first node's finding, speaking for them all."""
    node, first = next(iter(findings.items()))
    alike = all((each.cause, each.fix) == (first.cause, first.fix) for each in findings.values())
    return replace(
        first,
        summary=f"{fold(findings)}: {first.summary}",
        cause=first.cause if alike else f"On {node}, for one: {first.cause}".strip(),
        data={**first.data, "hosts": list(findings)},
        notable=first.notable and 2 * len(findings) > total,
    )


def _conclusion(findings: list[Finding], total: int) -> Iterator[Finding]:
    answered = total - len(_flagged(findings, Status.UNKNOWN)[CHECK])
    if answered:
        share = count(total, "node") if answered == total else f"{answered} of {total} nodes"
        yield passed(f"{share} answered", check=CHECK, notable=True, data={"nodes": total, "answered": answered})
    if reasons := list(_reasons_to_exclude(findings, answered)):
        names = {node for finding in reasons for node in finding.data["hosts"]}
        yield Finding(
            check=CHECK,
            status=worst(finding.status for finding in reasons),
            summary=f"{len(names)} of {count(total, 'node')} to leave out: {fold(names)}",
            fix=f"Give this to sbatch or srun:\n  --exclude={quote(fold(names))}",
            fault="environment",
            data={"exclude": fold(names), "excluded": len(names)},
        )


def _reasons_to_exclude(findings: list[Finding], answered: int) -> Iterator[Finding]:
    """Leaving nodes out mends neither a job that fails on all of them, nor a risk that most of them share."""
    failing, flagged = _flagged(findings, Status.FAIL), _flagged(findings, Status.WARN)
    for finding in findings:
        if finding.check == CHECK:
            helps = finding.fault in ("node", "environment")
        elif finding.status is Status.FAIL:
            helps = finding.fault == "node" or len(failing[finding.check]) < answered
        else:
            helps = finding.status is Status.WARN and 2 * len(flagged[finding.check]) < answered
        if helps:
            yield finding
