"""preflight compare"""

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from preflight.cli.options import Call, command
from preflight.cluster.fleet.folding import exclude_list, merge_findings, nodes_of, reasons_to_exclude
from preflight.cluster.snapshots.comparison import CHECK, compare
from preflight.cluster.snapshots.health import SpotChecker
from preflight.cluster.snapshots.profile import NodeProfile, profile_of
from preflight.cluster.snapshots.storage import load
from preflight.core.findings import Finding, Status, unknown
from preflight.core.plugins import Unavailable
from preflight.core.text import count
from preflight.facts.host import Host
from preflight.report import Report
from preflight.settings import Misuse
from preflight.settings.table import REPORT, VERDICT
from preflight.system.files import BadFile
from preflight.verdict import Circumstances, settle


class LoadedNode(NamedTuple):
    path: Path
    host: str  # empty where the snapshot doesn't tell
    profile: NodeProfile
    faults: list[Finding]  # by a spot check


@command(REPORT, VERDICT, only=("strict", "warn_only"))
def app(
    call: Call,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Snapshots, or folders that hold them.")],
) -> int:
    """Show the odd nodes out, among snapshots of nodes with the same kind of GPU.

    A difference is a warning. A node that `preflight check` would fail is a failure here too.

    \b
    Examples:
      preflight compare snapshots/
      preflight compare yesterday.json today.json
    """
    started = time.monotonic()
    nodes, unread = _load_all(dict.fromkeys(_each_file(files)), SpotChecker(call.options))
    if not nodes and unread:
        raise Misuse(unread[0].summary)
    if not nodes:
        raise Misuse(f"{files[0]} holds no .json file")
    named = _by_name(nodes)
    findings = settle(_judge(named), Circumstances(options=call.options))
    report = Report(
        findings=(*findings, *unread, *_nodes_to_exclude(findings, named)),
        host=os.uname().nodename,
        title=count(len(nodes), "snapshot"),
        seconds=time.monotonic() - started,
        options=call.options,
    )
    return call.conclude(report)


def _each_file(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        if not os.path.exists(path):
            raise Misuse(f"{path} does not exist")
        if path.is_dir():
            yield from sorted(path.glob("*.json"))
        else:
            yield path


def _load_all(paths: Iterable[Path], checker: SpotChecker) -> tuple[list[LoadedNode], list[Finding]]:
    """Return the nodes, and a finding for each file that can't be read."""
    nodes = []
    unread = []
    snapshot = None
    for path in paths:
        try:
            snapshot = load(path, last=snapshot)
        except BadFile as error:  # a node that was down leaves an empty file
            unread.append(unknown(f"{path} {error}", check=CHECK))
        except Unavailable as error:
            unread.append(unknown(str(error), check=CHECK))
        else:
            host = snapshot.known(Host)
            nodes.append(LoadedNode(path, host.name if host else "", profile_of(snapshot), checker.faults(snapshot)))
    return nodes, unread


def _by_name(nodes: list[LoadedNode]) -> dict[str, LoadedNode]:
    """Name each snapshot by its host, or by its file where several are of one host."""
    snapshots_of = Counter(node.host for node in nodes)
    named = {}
    for node in nodes:
        if node.host and snapshots_of[node.host] == 1:
            named[node.host] = node
        else:
            named[str(node.path)] = node
    return named


def _judge(nodes: dict[str, LoadedNode]) -> list[Finding]:
    """Return the nodes' own faults, and how they differ."""
    profiles = {name: node.profile for name, node in nodes.items()}
    faults = {name: node.faults for name, node in nodes.items()}
    sick = {name for name, node in nodes.items() if node.faults}
    return merge_findings(faults, compare(profiles, sick))


def _nodes_to_exclude(findings: list[Finding], nodes: dict[str, LoadedNode]) -> Iterator[Finding]:
    """Yield one list of the odd and sick nodes, unless some snapshots go by file names, which Slurm can't exclude."""
    if any(name != node.host for name, node in nodes.items()):
        return
    reasons = [finding for finding in findings if finding.status in (Status.WARN, Status.FAIL)]
    if len(nodes_of(reasons)) == len(nodes):  # none would be left, so what most share is no reason
        reasons = list(reasons_to_exclude(reasons, len(nodes)))
    if reasons:
        yield exclude_list(reasons, len(nodes), check="exclude")
