"""Many nodes' findings as one report's: what is equal is said once, for a set of nodes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from preflight.cluster.nodes import fold
from preflight.core.findings import Finding, Status, passed, worst
from preflight.core.text import count, quote

CHECK = "fleet"
MOST_VARIANTS = 3  # more findings than this that differ only in their figures are shown by one of them
FIGURE = re.compile(r"\d[\d.,]*( [KMGT]iB)?")

Variants = dict[str, dict[str, Finding]]  # findings that differ only in their figures: by summary, and then by node


def fold_findings(results: Mapping[str, Sequence[Finding]], differences: Iterable[Finding] = ()) -> list[Finding]:
    """Merge the findings. Each names its nodes, in its summary and as `hosts`. The last lists those to exclude."""
    findings = merge_findings(results, differences)
    return [*findings, *_conclusion(findings, len(results))]


def merge_findings(results: Mapping[str, Sequence[Finding]], differences: Iterable[Finding]) -> list[Finding]:
    """Say once what several nodes say, and add the `differences` that their own checks have not named."""
    own: list[Finding] = []
    for variants in _group_alike(results):
        own += _fold_variants(variants, len(results))
    findings = list(own)
    for difference in differences:
        already_named = _nodes_by_check(own, least=difference.status)[difference.check]
        if not already_named.issuperset(difference.data["hosts"]):
            findings.append(difference)
    return findings


def _group_alike(results: Mapping[str, Sequence[Finding]]) -> Iterable[Variants]:
    groups: dict[tuple[object, int], Variants] = {}
    for node, findings in results.items():
        seen = Counter[object]()  # one node's "GPU 3 is lost" and "GPU 5 is lost" stay apart
        for finding in findings:
            kind = (finding.check, finding.status, finding.fault, FIGURE.sub("", finding.summary))
            seen[kind] += 1
            variants = groups.setdefault((kind, seen[kind]), {})
            variants.setdefault(finding.summary, {})[node] = finding
    return groups.values()


def _nodes_by_check(findings: Iterable[Finding], least: Status) -> defaultdict[str, set[str]]:
    """Return for each check the nodes where it ended with this status, or a worse one."""
    nodes = defaultdict[str, set[str]](set)
    for finding in findings:
        if finding.status.severity >= least.severity:
            nodes[finding.check].update(finding.data["hosts"])
    return nodes


def _fold_variants(variants: Variants, total: int) -> list[Finding]:
    """Make one finding of each variant where they are few and matter, and else one of them all."""
    groups = sorted(variants.values(), key=len, reverse=True)
    example_node, example = next(iter(groups[0].items()))
    few_problems = len(groups) <= MOST_VARIANTS and example.status.severity > Status.PASS.severity
    if len(groups) == 1 or few_problems:
        return [_as_one(group, total) for group in groups]
    by_node: dict[str, Finding] = {}
    for group in groups:
        by_node |= group
    merged = _as_one(by_node, total)
    notes = tuple(f"{fold(group)}: {summary}" for summary, group in variants.items())
    summary = f"{merged.summary} (on {example_node}; figures vary)"
    return [replace(merged, summary=summary, notes=merged.notes + notes)]


def _as_one(findings: Mapping[str, Finding], total: int) -> Finding:
    """Let the first node's finding speak for them all."""
    node, first = next(iter(findings.items()))
    cause = first.cause
    alike = all((other.cause, other.fix) == (first.cause, first.fix) for other in findings.values())
    if not alike:
        cause = f"On {node}, for one: {cause}".strip()
    on_most_nodes = 2 * len(findings) > total
    return replace(
        first,
        summary=f"{fold(findings)}: {first.summary}",
        cause=cause,
        data={**first.data, "hosts": list(findings)},
        notable=first.notable and on_most_nodes,
    )


def _conclusion(findings: list[Finding], total: int) -> Iterator[Finding]:
    """Say how many nodes answered, and which to leave out."""
    answered = total - len(_nodes_by_check(findings, least=Status.UNKNOWN)[CHECK])
    if answered:
        share = count(total, "node")
        if answered < total:
            share = f"{answered} of {total} nodes"
        yield passed(f"{share} answered", check=CHECK, notable=True, data={"nodes": total, "answered": answered})
    if reasons := list(reasons_to_exclude(findings, answered)):
        yield exclude_list(reasons, total, check=CHECK)


def nodes_of(findings: Iterable[Finding]) -> set[str]:
    names: set[str] = set()
    for finding in findings:
        names.update(finding.data["hosts"])
    return names


def exclude_list(reasons: Sequence[Finding], total: int, check: str) -> Finding:
    """List the nodes of these findings, for Slurm to leave out."""
    names = nodes_of(reasons)
    return Finding(
        check=check,
        status=worst(finding.status for finding in reasons),
        summary=f"{len(names)} of {count(total, 'node')} to leave out: {fold(names)}",
        fix=f"Give this to sbatch or srun:\n  --exclude={quote(fold(names))}",
        fault="environment",
        data={"exclude": fold(names), "excluded": len(names)},
    )


def reasons_to_exclude(findings: list[Finding], answered: int) -> Iterator[Finding]:
    """Yield what leaving nodes out mends: neither a job that fails on all of them, nor a risk that most share."""
    failing = _nodes_by_check(findings, least=Status.FAIL)
    flagged = _nodes_by_check(findings, least=Status.WARN)
    for finding in findings:
        if finding.check == CHECK:
            helps = finding.fault in ("node", "environment")
        elif finding.status is Status.FAIL:
            helps = finding.fault == "node" or len(failing[finding.check]) < answered
        else:
            helps = finding.status is Status.WARN and 2 * len(flagged[finding.check]) < answered
        if helps:
            yield finding
