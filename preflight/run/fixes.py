"""run --fix: changes that affect this launch alone, and can't alter its result."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from preflight.core.edits import Variable
from preflight.core.findings import Finding, Status
from preflight.facts.job import Job
from preflight.facts.request import Options
from preflight.inspection import Inspection, prepare
from preflight.job.launchers.edits import apply, spell, with_variables
from preflight.probes.port import SPARE_PORTS, bind_error
from preflight.system import port_claim

PORTS_TRIED = 100


class Cure(NamedTuple):
    argv: tuple[str, ...]  # the new command
    sentence: str  # what was changed, and why


def fixed(argv: Sequence[str], options: Options) -> tuple[tuple[str, ...], list[str]]:
    """The command with each change that cures its finding, and a sentence on each."""
    current, sentences = tuple(argv), []
    for check, find_cure in (("port", _own_port), ("network", _right_variables)):
        if not options.wants(check):
            continue
        inspection = prepare(current, replace(options, only=(check,), live=False, peers=False, smoke=False))
        faults = _faults(inspection)
        job = inspection.engine.known(Job)
        if job is None or job.doubt or job.per_task:
            continue
        cure = find_cure(inspection, job, faults)
        if cure:
            current = cure.argv
            sentences.append(cure.sentence)
    return current, sentences


def _faults(inspection: Inspection) -> list[Finding]:
    return [finding for finding in inspection.report().findings if finding.status in (Status.WARN, Status.FAIL)]


def _own_port(inspection: Inspection, job: Job, faults: list[Finding]) -> Cure | None:
    """Claim the job's port, or move the job if that is taken or claimed."""
    if job.nnodes != 1 or not job.master_port:
        return None
    taken = [finding for finding in faults if "spare" in finding.data]
    one_of_several_ranks = "RANK" in job.env  # started one by one, they must share the port
    if taken:
        reason = taken[0].summary
    elif one_of_several_ranks or port_claim.claim(job.master_port):
        return None
    else:
        reason = f"another launch has claimed {job.master_port}"

    port = _claim_a_free_port()
    if port is None:
        return None
    moved = apply(inspection.command, job, spell(job, {"master_port": port}))
    if moved is None:
        return None
    again = prepare(moved, inspection.options)
    if _faults(again):
        return None
    moved_job = again.engine.known(Job)
    if moved_job is None or moved_job.master_port != port:
        return None
    return Cure(moved, f"using port {port}, since {reason}")


def _claim_a_free_port() -> int | None:
    for port in random.sample(SPARE_PORTS, PORTS_TRIED):
        if not bind_error(port) and port_claim.claim(port):
            return port
    return None


def _right_variables(inspection: Inspection, job: Job, faults: list[Finding]) -> Cure | None:
    """Set the variables that a finding offers and vouches for, if that cures it."""
    curable = [finding for finding in faults if finding.data.get("set")]
    if not curable:
        return None
    finding, command = curable[0], inspection.command
    variables = {step.name: step.value for step in finding.steps if isinstance(step, Variable)}
    changed = (*with_variables(command.words[: command.start], variables), *command.inner)
    remaining = _faults(prepare(changed, inspection.options))
    if any(other.summary == finding.summary for other in remaining):
        return None
    assignments = " ".join(f"{name}={value}" for name, value in variables.items())
    return Cure(changed, f"setting {assignments}, since {finding.summary}")
