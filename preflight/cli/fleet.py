"""preflight fleet"""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from preflight.cli.console import emit
from preflight.cli.exits import Exit
from preflight.cli.options import Call, command
from preflight.cluster.codec import decode, encode
from preflight.cluster.fleet.agent import AgentOrder, carry_out
from preflight.core.plugins import Unavailable
from preflight.core.text import quote
from preflight.settings import Misuse
from preflight.settings.table import CHECKS, JOB, READING, REPORT, VERDICT


def _option(name: str, metavar: str, help: str, **details: Any) -> Any:
    variable = f"PREFLIGHT_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", metavar=metavar, help=help, envvar=variable, show_envvar=False, **details)


@command(REPORT, VERDICT, CHECKS, READING, JOB, only=("live",))
def app(
    call: Call,
    nodes: Annotated[str | None, _option("nodes", "SET", "The nodes, as in 'gpu[01-64]'.")] = None,
    hostfile: Annotated[Path | None, _option("hostfile", "FILE", "A file with a node on each line.")] = None,
    remote_command: Annotated[str | None, _option("remote-command", "WORDS", "How a node runs preflight.")] = None,
    fanout: Annotated[int, _option("fanout", "N", "How many nodes at a time.", min=1, max=256)] = 64,
    agent: Annotated[bool, typer.Option("--agent", hidden=True)] = False,
) -> int:
    """Check many nodes at once, for a job or as a spot check.

    It reaches --nodes or --hostfile by ssh, and otherwise the current Slurm allocation by srun. Each node needs
    preflight at the same path as here. --timeout is for each node. The exit status is that of `preflight check`.

    \b
    Examples:
      preflight fleet --nodes 'gpu[01-64]' --expect-gpus 8
      preflight fleet --hostfile hosts -- deepspeed --hostfile hosts train.py
      salloc --nodes 16 preflight fleet
    """
    if agent:
        answer = carry_out(decode(AgentOrder, json.load(sys.stdin)), call.options)
        emit(json.dumps(encode(answer), default=str) + "\n")
        return Exit.OK
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from preflight.cluster.fleet.coordinator import check_fleet

    names = _names(nodes, hostfile)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not os.isatty(2)) as progress:
        bar = progress.add_task("checking nodes", total=len(names))
        report = check_fleet(
            names,
            call.argv,
            call.options,
            program=remote_command or _own_path(),
            slurm=nodes is None and hostfile is None,
            width=fanout,
            on_done=lambda: progress.advance(bar),
        )
    return call.conclude(report)


def _names(nodes: str | None, hostfile: Path | None) -> list[str]:
    from preflight.cluster.nodes import BadNodes, expand, read_hostfile

    if nodes is not None and hostfile:
        raise Misuse("give --nodes or --hostfile, not both")
    try:
        if hostfile:
            names = read_hostfile(hostfile)
        elif nodes is not None:
            names = expand(nodes)
        else:
            names = expand(os.environ.get("SLURM_JOB_NODELIST", ""))
    except (BadNodes, Unavailable) as error:
        raise Misuse(str(error)) from None
    if not names:
        raise Misuse("no node is named: give --nodes 'gpu[01-64]' or --hostfile FILE, or run in a Slurm allocation")
    return names


def _own_path() -> str:
    """Return how a shell would run this very preflight."""
    program = os.path.abspath(sys.argv[0])
    if program.endswith("__main__.py"):
        return f"{quote(sys.executable)} -m preflight"
    return quote(program)
