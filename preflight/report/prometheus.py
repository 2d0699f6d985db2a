"""Prometheus text, for node_exporter's textfile collector.

Labels hold names only, never a summary or a figure, so that a new run makes no new time series.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from preflight.core.findings import Status, worst
from preflight.core.text import printable
from preflight.report import Report
from preflight.report.plain import by_check, figures

Sample = tuple[Mapping[str, str], float]


def render(report: Report, verbose: bool = False) -> str:
    checks = by_check(report.findings)
    sick = any(finding.status is Status.FAIL and finding.fault == "node" for finding in report.findings)
    nodes: dict[str, Status] = {}
    for finding in report.findings:
        for node in finding.data.get("hosts", ()):
            nodes[node] = worst([finding.status, nodes.get(node, Status.SKIP)])
    values: list[Sample] = []
    for check, findings in checks.items():
        values += [({"check": check, "name": name}, number) for name, number in figures(findings).items()]
    statuses = {check: own[0].status for check, own in checks.items()}
    warned = Counter(finding.check for finding in report.node_warnings)
    warnings: list[Sample] = [({"check": check}, warned[check]) for check in checks]
    gauges = [
        _gauge("verdict", "1 for the worst status of the run.", _states(report.verdict)),
        _gauge("node_fault", "1 if a check failed for a fault of the node.", [({}, int(sick))]),
        _gauge("node_warnings", "How many of the check's warnings are faults of the node.", warnings),
        _gauge("check_status", "1 for the status in which the check ended.", _each("check", statuses)),
        _gauge("check_value", "A figure that the check measured; sizes are bytes.", values),
        _gauge("host_status", "1 for the worst status of one node among many.", _each("host", nodes)),
        _gauge("duration_seconds", "How long the run took.", [({}, round(report.seconds, 3))]),
    ]
    return "".join(gauges)


def _states(status: Status, **labels: str) -> list[Sample]:
    return [({**labels, "status": str(state)}, int(state is status)) for state in Status]


def _each(label: str, statuses: Mapping[str, Status]) -> Iterator[Sample]:
    for name, status in statuses.items():
        yield from _states(status, **{label: name})


def _gauge(name: str, meaning: str, samples: Iterable[Sample]) -> str:
    lines = "".join(f"preflight_{name}{_labels(labels)} {value}\n" for labels, value in samples)
    if not lines:
        return ""
    return f"# HELP preflight_{name} {meaning}\n# TYPE preflight_{name} gauge\n{lines}"


def _labels(labels: Mapping[str, str]) -> str:
    if not labels:
        return ""
    pairs = []
    for name, value in labels.items():
        escaped = printable(value).replace("\\", "\\\\").replace('"', '\\"')
        pairs.append(f'{name}="{escaped}"')
    return "{" + ",".join(pairs) + "}"
