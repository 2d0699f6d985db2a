"""run --fix: changes that affect this launch alone, and can't alter its result."""

import random
from collections.abc import Sequence
from dataclasses import replace

from preflight.core.findings import Finding, Status
from preflight.facts.job import Job
from preflight.facts.request import Options
from preflight.inspection import Inspection, prepare
from preflight.job.launchers.edits import apply, spell, with_variables
from preflight.probes.port import SPARE_PORTS, bind_error
from preflight.system import port_claim

Words = tuple[str, ...]
Change = tuple[Words, str]  # the new command, and a sentence on it


def fixed(words: Sequence[str], options: Options) -> tuple[Words, list[str]]:
    """The command with each change that cures its finding, and a sentence on each."""
    current, changes = tuple(words), []
    for id, fix in (("port", _own_port), ("network", _right_variables)):
        if not options.wants(id):
            continue
        alone = replace(options, only=(id,), live=False, peers=False)
        inspection = prepare(current, alone)
        troubles = _troubles(inspection)
        job = inspection.engine.known(Job)
        if job is None or job.doubt or job.per_task:
            continue
        if change := fix(inspection, job, troubles):
            current, sentence = change
            changes.append(sentence)
    return current, changes


def _troubles(inspection: Inspection) -> list[Finding]:
    return [finding for finding in inspection.report().findings if finding.status in (Status.WARN, Status.FAIL)]


def _own_port(inspection: Inspection, job: Job, troubles: list[Finding]) -> Change | None:
    """Claim the job's port, or move the job if that is taken or claimed."""
    if job.nnodes != 1 or not job.master_port:
        return None
    taken = [finding.summary for finding in troubles if "spare" in finding.data]
    one_of_several_ranks = "RANK" in job.env  # started one by one, they must share the port
    if not taken and (one_of_several_ranks or port_claim.claim(job.master_port)):
        return None
    reason = taken[0] if taken else f"another launch has claimed {job.master_port}"
    free = (port for port in random.sample(SPARE_PORTS, 100) if not bind_error(port))
    port = next(filter(port_claim.claim, free), None)
    if not port or not (moved := apply(inspection.command, job, spell(job, {"master_port": port}))):
        return None
    again = prepare(moved, inspection.options)
    if _troubles(again):
        return None
    moved_job = again.engine.known(Job)
    if moved_job is None or moved_job.master_port != port:
        return None
    return moved, f"using port {port}, since {reason}"


def _right_variables(inspection: Inspection, job: Job, troubles: list[Finding]) -> Change | None:
    """Set the variables that the first such finding names, if that cures it."""
    finding = next((finding for finding in troubles if finding.data.get("set")), None)
    if finding is None:
        return None
    assignments = [f"{name}={value}" for name, value in finding.data["set"].items()]
    command = inspection.command
    changed = (*with_variables(command.words[: command.start], finding.data["set"]), *command.inner)
    if any(other.summary == finding.summary for other in _troubles(prepare(changed, inspection.options))):
        return None
    return changed, f"setting {' '.join(assignments)}, since {finding.summary}"
