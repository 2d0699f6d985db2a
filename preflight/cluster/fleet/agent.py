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
from preflight.facts.peers import LaunchTraits
from preflight.facts.request import Options
from preflight.facts.services import HubTraffic
from preflight.inspection import prepare

PROTOCOL = 1  # rises when an older node would misread an order
ANY_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


@dataclass(frozen=True, kw_only=True)
class AgentOrder:
    """What a node is to check. Other releases read it, so its fields keep their names."""

    words: tuple[str, ...] = ()  # the job's argv
    options: Options = field(default_factory=Options)
    cwd: Path = Path("/")
    variables: Mapping[str, str] = field(default_factory=dict)
    position: int = 0  # of this node in the list
    hub: HubAnswer | None = None
    traffic: HubTraffic | None = None


@dataclass(frozen=True, kw_only=True)
class AgentAnswer:
    protocol: int  # it comes first, so that the answer can be found among what a login prints
    findings: tuple[Finding, ...]
    snapshot: Any = None
    traits: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # for a job of several nodes


def carry_out(order: AgentOrder, own: Options) -> AgentAnswer:
    """Check this node. `own` are its settings, which count where the order says nothing."""
    unasked = Unavailable("the Hub was not asked")
    given: dict[type, object] = {
        HubAnswer: order.hub or unasked,
        HubTraffic: order.traffic or unasked,
        Login: NotApplicable("this login is fleet's, not the job's"),
    }
    has_folder = os.path.isdir(order.cwd)
    cwd = order.cwd if has_folder else Path.cwd()
    env = os.environ | dict(order.variables)
    inspection = prepare(order.words, _merge_options(own, order.options), env=env, cwd=cwd, given=given)
    engine = inspection.engine
    with contextlib.suppress(Unavailable):
        _take_rank(engine, order.position)
    # A fix travels as the text that was written for this node.
    findings = tuple(replace(finding, steps=(), lines=()) for finding in inspection.report().findings)
    if order.words and not has_folder:
        findings += (_no_folder(order.cwd),)
    snapshot = take(engine, inspection.environ.variables)
    return AgentAnswer(protocol=PROTOCOL, findings=findings, snapshot=snapshot, traits=_launch_traits(engine))


def _merge_options(own: Options, ordered: Options) -> Options:
    defaults = Options()
    changes = {}
    for option in fields(Options):
        value = getattr(ordered, option.name)
        if value != getattr(defaults, option.name):
            changes[option.name] = value
    return replace(own, **changes)


def _take_rank(engine: Engine, position: int) -> None:
    """Set the command's --node-rank aside, since it stands for every node's: the master is 0, and no other node is."""
    job = engine.get(Job)
    if job.nnodes == 1 or job.node_rank is None or job.hosts:
        return
    node_rank = 0
    if not _is_master(engine, job, position):
        node_rank = min(max(position, 1), job.nnodes - 1)
    engine.give(Job, replace(job, node_rank=node_rank))
    engine.forget(Master)


def _is_master(engine: Engine, job: Job, position: int) -> bool:
    if job.master_addr in ANY_MACHINE:
        return position == 0
    return engine.get(Master).local


def _launch_traits(engine: Engine) -> Mapping[str, Mapping[str, str]]:
    try:
        return engine.get(LaunchTraits).traits
    except Unavailable:
        return {}


def _no_folder(cwd: Path) -> Finding:
    return warned(
        f"the working folder {cwd} is not there",
        check="launch",
        cause="The job would start in another folder, where its relative paths lead nowhere.",
        fix="Start from a folder that the nodes share, or have an admin mount this one.",
        fault="environment",
    )
