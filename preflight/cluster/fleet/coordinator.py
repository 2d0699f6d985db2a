"""fleet: gives each node its order, and turns whatever comes back into findings."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from preflight.cluster.codec import Undecodable, decode, encode
from preflight.cluster.fleet.agent import PROTOCOL, Answer, Order
from preflight.cluster.fleet.fanout import Reply, fan_out
from preflight.cluster.fleet.folding import CHECK, fold_findings
from preflight.cluster.snapshots.comparison import compare
from preflight.cluster.snapshots.profile import SUBJECTS, NodeProfile, profile_of
from preflight.cluster.snapshots.storage import STEERING, restore
from preflight.core.findings import Finding, failed, unknown, warned
from preflight.core.text import count, shorten
from preflight.facts.command import Command
from preflight.facts.job import Job
from preflight.facts.model import HubAnswer, Model
from preflight.facts.request import Options
from preflight.facts.services import HubTraffic
from preflight.facts.training import Training
from preflight.inspection import LIVE_TIMEOUT, TIMEOUT, Inspection, prepare
from preflight.job.command import ASSIGNMENT
from preflight.report import Report
from preflight.system.files import BadFile
from preflight.version import VERSION

CONNECT = 10.0  # seconds at most, besides the check's own
START = 3.0  # for the login and for Python

MUST_AGREE = ("NCCL", "NCCL settings", "torch")

# ssh passes on no variable, and these choose the job's Python, caches, network and launch. srun passes on all.
CARRIED = re.compile(
    "|".join(STEERING) + "|TORCH_|UCX_|FI_|HF_|TRANSFORMERS_|ACCELERATE_|DS_|WANDB_|PYTHON|MASTER_"
    "|(PATH|LD_LIBRARY_PATH|LD_PRELOAD|VIRTUAL_ENV|CONDA_PREFIX|NNODES|NPROC_PER_NODE|FORCE_TORCHRUN)$"
)
DOWN = re.compile(
    r"No route to host|Network is unreachable|Connection refused|Connection timed out|Communication connection failure"
    r"|Socket timed out|Node failure|Required node not available"
)


def check_fleet(
    nodes: Sequence[str],
    words: Sequence[str],
    options: Options,
    *,
    program: str,
    slurm: bool,
    width: int,
    on_done: Callable[[], None],
) -> Report:
    """`program` is the shell's words for preflight on the nodes. This machine is only asked what the job is."""
    here = prepare(words, options, machine={})
    here.engine.gather(Job, Training, Model, HubAnswer, HubTraffic)
    order = _order(here, slurm)
    timeout = options.timeout or (LIVE_TIMEOUT if options.live else TIMEOUT)
    connect = min(CONNECT, timeout)
    replies = fan_out(
        f"{program} fleet --agent",
        {node: json.dumps(encode(replace(order, position=index))).encode() for index, node in enumerate(nodes)},
        slurm=slurm,
        width=width,
        connect=connect,
        timeout=connect + START + timeout,
        on_done=on_done,
    )
    results, makeups = {}, {}
    for node, reply in replies.items():
        answer = _answer(reply)
        results[node] = answer.findings if answer else (_trouble(reply, node, program, slurm),)
        with contextlib.suppress(BadFile):
            makeups[node] = profile_of(restore(answer and answer.snapshot))
    report = here.summary(fold_findings(results, _odd_ones(makeups, here)))
    return replace(report, title="; ".join(filter(None, (count(len(nodes), "node"), report.title))))


def _order(here: Inspection, slurm: bool) -> Order:
    return Order(
        words=_on_the_node(here.command),
        options=here.options,
        cwd=Path.cwd(),
        variables={} if slurm else {name: text for name, text in os.environ.items() if CARRIED.match(name)},
        hub=here.engine.known(HubAnswer),
        traffic=here.engine.known(HubTraffic),
    )


def _on_the_node(command: Command) -> tuple[str, ...]:
    """Without a leading srun, whose part fleet takes."""
    if "srun" not in command.wrappers:
        return command.words
    return (*filter(ASSIGNMENT.match, command.words[: command.start]), *command.inner)


def _odd_ones(makeups: Mapping[str, NodeProfile], here: Inspection) -> Iterator[Finding]:
    """What no node can see alone. A spot check tells every difference, and a job those that its ranks can't bear."""
    job = here.engine.known(Job)
    subjects = SUBJECTS if not job else MUST_AGREE if job.nnodes > 1 else ()
    for finding in compare(makeups):
        asked = here.options.wants(finding.check)
        if asked and finding.data.get("subject") in subjects:
            yield replace(finding, fix="Have it made like the others, or leave it out.")


def _answer(reply: Reply) -> Answer | None:
    """A login may print before and after it."""
    for line in reply.output:
        try:
            answer = decode(Answer, json.loads(line[line.index('{"protocol"') :]))
        except (ValueError, RecursionError, Undecodable):
            continue
        if answer.protocol >= PROTOCOL:
            return answer
    return None


def _trouble(reply: Reply, node: str, program: str, slurm: bool) -> Finding:
    """Why a node gave no answer. The summary leaves out its name, so that equal troubles fold."""
    errors = re.sub(rf"(?<![\w.-]){re.escape(node)}(?![\w-])", "NODE", "\n".join(reply.errors))
    said = [line.strip() for line in errors.splitlines() if line.strip() and not line.startswith("srun: error: NODE")]
    last = shorten(said[-1], 200) if said else f"exit code {reply.code}"
    look = "  sinfo --list-reasons" if slurm else f"  ssh -v {node} true"
    elsewhere = f"Install preflight {VERSION} or later there, or name it:\n  --remote-command /path/to/preflight"
    slow_login = "during banner exchange" in errors
    if (slurm or reply.code == 255) and not slow_login and (down := DOWN.search(errors)):
        cause = "A job on it would wait for it until the rendezvous times out."
        fix = f"Have an admin look at it:\n{look}"
        return failed(f"unreachable: {down[0].lower()}", check=CHECK, cause=cause, fix=fix, fault="node")
    if reply.code == 255 and "Could not resolve hostname" in errors:
        return failed("unreachable: its name does not resolve", check=CHECK, fix="Check how the node's name is spelt.")
    if reply.code is None or slow_login:
        cause = "It may be overloaded, or a file system may hang there, and so would a job."
        fix = f"Raise --timeout, or look at it:\n{look}"
        return warned("no answer in time", check=CHECK, cause=cause, fix=fix, fault="environment", transient=True)
    if reply.code == 255 and not slurm:
        return unknown(
            f"ssh did not get in: {last}", check=CHECK, fix=f"fleet needs a login that asks nothing:\n{look}"
        )
    if reply.code in (126, 127):
        return unknown(f"preflight is missing: {program} can't be run", check=CHECK, fix=elsewhere)
    if reply.code == 0 or re.search("No such (command|option)|unrecognized arg|invalid choice", errors):
        return unknown("its preflight is too old for fleet", check=CHECK, fix=elsewhere)
    return unknown(f"no report: {last}", check=CHECK, fix="run `preflight check` there")
