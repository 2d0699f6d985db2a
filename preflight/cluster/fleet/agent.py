"""fleet's end on each node. The order comes as JSON on standard input, so no word of the job meets a shell or `ps`."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from preflight.cluster.snapshots.storage import take
from preflight.core.findings import Finding, warned
from preflight.core.plugins import NotApplicable, Unavailable
from preflight.engine import Engine
from preflight.facts.host import Login
from preflight.facts.job import Job
from preflight.facts.model import HubAnswer
from preflight.facts.network import Master
from preflight.facts.request import Options
from preflight.facts.services import HubTraffic
from preflight.inspection import prepare

PROTOCOL = 1  # rises when an older node would misread an order
ANY_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


@dataclass(frozen=True, kw_only=True)
class Order:
    words: tuple[str, ...] = ()
    options: Options = field(default_factory=Options)
    cwd: Path = Path("/")
    variables: Mapping[str, str] = field(default_factory=dict)
    position: int = 0  # of this node in the list
    hub: HubAnswer | None = None
    traffic: HubTraffic | None = None


@dataclass(frozen=True, kw_only=True)
class Answer:
    protocol: int
    findings: tuple[Finding, ...]
    snapshot: Any = None


def carry_out(order: Order, own: Options) -> Answer:
    """`own` are this node's settings, which count where the order says nothing."""
    changed = {each.name: getattr(order.options, each.name) for each in fields(Options)}
    options = replace(own, **{name: value for name, value in changed.items() if value != getattr(Options(), name)})
    unasked = Unavailable("the Hub was not asked")
    given: dict[type, object] = {
        HubAnswer: order.hub or unasked,
        HubTraffic: order.traffic or unasked,
        Login: NotApplicable("this login is fleet's, not the job's"),
    }
    cwd = order.cwd if os.path.isdir(order.cwd) else Path.cwd()
    inspection = prepare(order.words, options, env=os.environ | dict(order.variables), cwd=cwd, given=given)
    with contextlib.suppress(Unavailable):
        _take_rank(inspection.engine, order.position)
    findings = inspection.report().findings
    if order.words and cwd != order.cwd:
        findings += (_no_folder(order.cwd),)
    return Answer(protocol=PROTOCOL, findings=findings, snapshot=take(inspection.engine, inspection.environ.variables))


def _take_rank(engine: Engine, position: int) -> None:
    """One command stands for every node's, so its --node-rank is set aside: the master is 0, and no other node is."""
    job = engine.get(Job)
    if job.nnodes == 1 or job.node_rank is None or job.hosts:
        return
    first = position == 0 if job.master_addr in ANY_MACHINE else engine.get(Master).local
    engine.give(Job, replace(job, node_rank=0 if first else min(max(position, 1), job.nnodes - 1)))
    engine.forget(Master)


def _no_folder(cwd: Path) -> Finding:
    return warned(
        f"the working folder {cwd} is not there",
        check="launch",
        cause="The job would start in another folder, where its relative paths lead nowhere.",
        fix="Start from a folder that the nodes share, or have an admin mount this one.",
        fault="environment",
    )
