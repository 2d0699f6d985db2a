"""fleet: gives each node its order, and turns whatever comes back into findings."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from preflight.cluster.codec import Undecodable, decode, encode
from preflight.cluster.fleet.agent import PROTOCOL, AgentAnswer, AgentOrder
from preflight.cluster.fleet.fanout import NodeOutput, fan_out
from preflight.cluster.fleet.folding import fold_findings
from preflight.cluster.fleet.no_answer import why_no_answer
from preflight.cluster.fleet.odd_nodes import odd_nodes
from preflight.cluster.snapshots.storage import STEERING
from preflight.core.text import count
from preflight.facts.command import Command
from preflight.facts.job import Job
from preflight.facts.model import HubAnswer, Model
from preflight.facts.request import LIVE_TIMEOUT, TIMEOUT, Options
from preflight.facts.services import HubTraffic
from preflight.facts.training import Training
from preflight.inspection import Inspection, prepare
from preflight.job.assignments import ASSIGNMENT
from preflight.report import Report
from preflight.verdict import settle

CONNECT = 10.0  # seconds at most, besides the check's own
START = 3.0  # for the login and for Python

# ssh passes on no variable, and these choose the job's Python, caches, network and launch. srun passes on all.
CARRIED_PREFIXES = (
    *STEERING, "TORCH_", "UCX_", "FI_", "HF_", "TRANSFORMERS_", "ACCELERATE_", "DS_", "WANDB_", "PYTHON", "MASTER_",
)  # fmt: skip
CARRIED_NAMES = (
    "PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "VIRTUAL_ENV", "CONDA_PREFIX", "NNODES", "NPROC_PER_NODE",
    "FORCE_TORCHRUN",
)  # fmt: skip


def check_fleet(
    nodes: Sequence[str],
    argv: Sequence[str],
    options: Options,
    *,
    program: str,
    slurm: bool,
    width: int,
    on_done: Callable[[], None],
) -> Report:
    """Check the nodes. `program` is how their shell runs preflight. This machine is only asked what the job is."""
    here = prepare(argv, options, machine={})
    here.engine.gather(Job, Training, Model, HubAnswer, HubTraffic)
    order = _order(here, slurm)
    orders = {}
    for position, node in enumerate(nodes):
        orders[node] = json.dumps(encode(replace(order, position=position))).encode()
    usual_timeout = LIVE_TIMEOUT if options.live else TIMEOUT
    timeout = options.timeout or usual_timeout
    connect = min(CONNECT, timeout)
    outputs = fan_out(
        f"{program} fleet --agent",
        orders,
        slurm=slurm,
        width=width,
        connect=connect,
        timeout=connect + START + timeout,
        on_done=on_done,
    )
    answers = {}
    results = {}
    for node, output in outputs.items():
        answer = _find_answer(output)
        if answer:
            answers[node] = answer
            results[node] = answer.findings
        else:
            results[node] = (why_no_answer(output, node, program, slurm),)
    differences = odd_nodes(answers, here.engine.known(Job), asked=len(nodes))
    wanted = [finding for finding in differences if options.wants(finding.check)]
    report = here.summary(fold_findings(results, settle(wanted, here.circumstances())))
    title = count(len(nodes), "node")
    if report.title:
        title += f"; {report.title}"
    return replace(report, title=title)


def _order(here: Inspection, slurm: bool) -> AgentOrder:
    variables = {}
    if not slurm:
        variables = {name: value for name, value in os.environ.items() if _is_carried(name)}
    return AgentOrder(
        words=_without_srun(here.command),
        options=here.options,
        cwd=Path.cwd(),
        variables=variables,
        hub=here.engine.known(HubAnswer),
        traffic=here.engine.known(HubTraffic),
    )


def _is_carried(variable: str) -> bool:
    return variable in CARRIED_NAMES or variable.startswith(CARRIED_PREFIXES)


def _without_srun(command: Command) -> tuple[str, ...]:
    """Return the job's argv without a leading srun, whose part fleet takes."""
    if "srun" not in command.wrappers:
        return command.words
    assignments = [argument for argument in command.words[: command.start] if ASSIGNMENT.match(argument)]
    return (*assignments, *command.inner)


def _find_answer(output: NodeOutput) -> AgentAnswer | None:
    """Find the agent's answer. A login may print before and after it."""
    for line in output.lines:
        try:
            start = line.index('{"protocol"')
            answer = decode(AgentAnswer, json.loads(line[start:]))
        except (ValueError, RecursionError, Undecodable):
            continue
        if answer.protocol >= PROTOCOL:
            return answer
    return None
