"""preflight compare"""

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from preflight.cli.options import Call, command
from preflight.cluster.snapshots.comparison import CHECK, compare
from preflight.cluster.snapshots.profile import NodeProfile, profile_of
from preflight.cluster.snapshots.storage import load
from preflight.core.findings import Finding, unknown
from preflight.core.plugins import Unavailable
from preflight.core.text import count
from preflight.facts.host import Host
from preflight.report import Report
from preflight.settings import Misuse
from preflight.settings.table import REPORT, VERDICT
from preflight.system.files import BadFile


class LoadedNode(NamedTuple):
    path: Path
    host: str  # empty where the snapshot doesn't tell
    profile: NodeProfile


@command(REPORT, VERDICT)
def app(
    call: Call,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Snapshots, or folders that hold them.")],
) -> int:
    """Show the odd nodes out, among snapshots of nodes with the same kind of GPU.

    A difference is a warning, so it gives a non-zero exit only under --fail-on warn.

    \b
    Examples:
      preflight compare snapshots/
      preflight compare yesterday.json today.json
    """
    started = time.monotonic()
    nodes, unread = _load_all(dict.fromkeys(_each_file(files)))
    if not nodes and unread:
        raise Misuse(unread[0].summary)
    if not nodes:
        raise Misuse(f"{files[0]} holds no .json file")
    findings = compare(_by_name(nodes))
    report = Report(
        findings=(*findings, *unread),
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


def _load_all(paths: Iterable[Path]) -> tuple[list[LoadedNode], list[Finding]]:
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
            nodes.append(LoadedNode(path, host.name if host else "", profile_of(snapshot)))
    return nodes, unread


def _by_name(nodes: list[LoadedNode]) -> dict[str, NodeProfile]:
    """Name each snapshot by its host, or by its file where several are of one host."""
    snapshots_of = Counter(node.host for node in nodes)
    profiles = {}
    for node in nodes:
        if node.host and snapshots_of[node.host] == 1:
            profiles[node.host] = node.profile
        else:
            profiles[str(node.path)] = node.profile
    return profiles
