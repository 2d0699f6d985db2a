"""Many nodes' findings as one report's: what is equal is said once, for a set of nodes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from preflight.cluster.nodes import fold
from preflight.findings import Finding, Status, passed, worst
from preflight.text import count, quote

CHECK = "fleet"
VARIANTS = 3  # more findings than this that differ only in their figures are shown by one of them

Variants = dict[str, tuple[Finding, list[str]]]  # by summary


def fold_findings(results: Mapping[str, Sequence[Finding]]) -> list[Finding]:
    """Each finding names its nodes, in its summary and as `hosts` in its data. The last is the list to exclude."""
    kinds: dict[tuple[object, ...], Variants] = {}
    for node, findings in results.items():
        for finding in findings:
            kind = finding.check, finding.status, finding.fault, re.sub(r"\d[\d.,]*( [KMGT]iB)?", "", finding.summary)
            kinds.setdefault(kind, {}).setdefault(finding.summary, (finding, []))[1].append(node)
    folded = [finding for variants in kinds.values() for finding in _folded(variants, len(results))]
    return [*folded, *_conclusion(results)]


def _folded(variants: Variants, total: int) -> Iterator[Finding]:
    first, its_nodes = max(variants.values(), key=lambda variant: len(variant[1]))
    if len(variants) == 1 or (len(variants) <= VARIANTS and first.status.severity > Status.PASS.severity):
        yield from (_named(finding, nodes, total) for finding, nodes in variants.values())
        return
    notes = tuple(f"{fold(nodes)}: {summary}" for summary, (_, nodes) in variants.items())
    example = replace(first, summary=f"{first.summary} (on {its_nodes[0]}; figures vary)", notes=first.notes + notes)
    yield _named(example, [node for _, nodes in variants.values() for node in nodes], total)


def _named(finding: Finding, nodes: list[str], total: int) -> Finding:
    nodes = list(dict.fromkeys(nodes))
    return replace(
        finding,
        summary=f"{fold(nodes)}: {finding.summary}",
        data={**finding.data, "hosts": nodes},
        notable=finding.notable and 2 * len(nodes) > total,
    )


def _conclusion(results: Mapping[str, Sequence[Finding]]) -> Iterator[Finding]:
    answered = [node for node, findings in results.items() if not any(each.check == CHECK for each in findings)]
    if len(answered) == len(results):
        yield passed(f"{count(len(answered), 'node')} answered", check=CHECK, notable=True)
    if excluded := _excluded(results, answered):
        nodes = fold(excluded)
        yield Finding(
            check=CHECK,
            status=worst(excluded.values()),
            summary=f"{len(excluded)} of {count(len(results), 'node')} to leave out: {nodes}",
            fix=f"Give this to sbatch or srun:\n  --exclude={quote(nodes)}",
            fault="environment",
            data={"exclude": nodes},
        )


def _excluded(results: Mapping[str, Sequence[Finding]], answered: list[str]) -> dict[str, Status]:
    """The nodes that are down, stuck or failing. Leaving nodes out doesn't mend what fails on all of them."""
    failing = [{each.check for each in results[node] if each.status is Status.FAIL} for node in answered]
    everywhere = set.intersection(*failing) if failing else set()

    def counts(finding: Finding) -> bool:
        if finding.check == CHECK:
            return finding.fault in ("node", "environment")
        return finding.status is Status.FAIL and (finding.fault == "node" or finding.check not in everywhere)

    statuses = {node: [each.status for each in findings if counts(each)] for node, findings in results.items()}
    return {node: worst(own) for node, own in statuses.items() if own}
