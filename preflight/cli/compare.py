"""preflight compare"""

import os
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from preflight.cli.options import Call, command
from preflight.cluster.snapshots.comparison import CHECK, compare
from preflight.cluster.snapshots.profile import profile_of
from preflight.cluster.snapshots.storage import load
from preflight.core.findings import unknown
from preflight.core.plugins import Unavailable
from preflight.core.text import count
from preflight.facts.host import Host
from preflight.report import Report
from preflight.settings import Misuse
from preflight.settings.table import REPORT, VERDICT
from preflight.system.files import BadFile


@command(REPORT, VERDICT, words=False)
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
    started, nodes, unread = time.monotonic(), [], []
    snapshot = None
    for path in dict.fromkeys(_each_file(files)):
        try:
            snapshot = load(path, snapshot)
        except (BadFile, Unavailable) as error:  # a node that was down leaves an empty file
            unread.append(unknown(f"{path} {error}" if isinstance(error, BadFile) else str(error), check=CHECK))
        else:
            host = snapshot.known(Host)
            nodes.append((host and host.name, path, profile_of(snapshot)))
    if not nodes:
        raise Misuse(unread[0].summary if unread else f"{files[0]} holds no .json file")
    names = Counter(name for name, _, _ in nodes)
    findings = compare({name if name and names[name] == 1 else str(path): makeup for name, path, makeup in nodes})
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
        yield from sorted(path.glob("*.json")) if path.is_dir() else [path]
