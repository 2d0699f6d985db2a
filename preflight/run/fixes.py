"""run --fix: changes that affect this launch alone, and can't alter its result."""

import random
import re
from collections.abc import Sequence
from dataclasses import replace

from preflight.core.findings import Finding, Status
from preflight.facts.command import Command
from preflight.facts.job import Job
from preflight.facts.request import Options
from preflight.inspection import Inspection, prepare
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
    if not port or not (moved := _with_port(inspection.command, job, port)):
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
    changed = _with_variables(inspection.command, assignments)
    if any(other.summary == finding.summary for other in _troubles(prepare(changed, inspection.options))):
        return None
    return changed, f"setting {' '.join(assignments)}, since {finding.summary}"


def _with_variables(command: Command, assignments: list[str]) -> Words:
    prefixes = tuple(assignment.partition("=")[0] + "=" for assignment in assignments)
    return (
        *assignments,
        *(word for word in command.words[: command.start] if not word.startswith(prefixes)),
        *command.inner,
    )


def _with_port(command: Command, job: Job, port: int) -> Words | None:
    """In the launcher's own words: a variable, or a flag before the script in place of any earlier one."""
    if found := re.fullmatch(r"([A-Z_]+=\d+)(?: \.\.\.)?", job.launcher.with_port(port)):
        return _with_variables(command, [found[1]])
    if job.framework or not (found := re.fullmatch(r"(--[\w-]+)[ =]([\w.:\[\]-]+)", job.launcher.with_port(port))):
        return None
    end = len(command.words) - len(job.program.arguments) - 1
    while end > command.start and command.words[end] != job.program.script:
        end -= 1
    end -= command.words[end - 1] in ("--", "-m")
    kept, rest = list(command.words[: command.start + 1]), list(command.words[command.start + 1 : end])
    while rest:
        word = rest.pop(0)
        if word.partition("=")[0].replace("_", "-") != found[1].replace("_", "-"):
            kept.append(word)
        elif "=" not in word:
            rest.pop(0)
    return (*kept, f"{found[1]}={found[2]}", *command.words[end:])
