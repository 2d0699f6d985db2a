"""run --fix: changes that affect this launch alone, and can't alter its result."""

import random
import re
from collections.abc import Sequence
from dataclasses import replace

from preflight.facts.command import Command
from preflight.facts.job import Job
from preflight.facts.request import Options
from preflight.findings import Finding, Status
from preflight.inspection import Inspection, prepare
from preflight.probes.port import SPARE_PORTS, first_free

FIXABLE = ("port", "network")
Words = tuple[str, ...]


def fixed(words: Sequence[str], options: Options) -> tuple[Words, list[str]]:
    """The command with each change that cures its finding, and a sentence on each."""
    current, changes = tuple(words), []
    for id in filter(options.wants, FIXABLE):
        alone = replace(options, only=(id,), live=False, peers=False)
        inspection = prepare(current, alone)
        for finding in _troubles(inspection):
            if change := _change(finding, inspection):
                if all(other.summary != finding.summary for other in _troubles(prepare(change[0], alone))):
                    current = change[0]
                    changes.append(f"{change[1]}, since {finding.summary}")
                break
    return current, changes


def _troubles(inspection: Inspection) -> list[Finding]:
    return [finding for finding in inspection.report().findings if finding.status in (Status.WARN, Status.FAIL)]


def _change(finding: Finding, inspection: Inspection) -> tuple[Words, str] | None:
    job, command = inspection.engine.known(Job), inspection.command
    if job is None or job.doubt or job.per_task:
        return None
    if variables := finding.data.get("set"):
        assignments = [f"{name}={value}" for name, value in variables.items()]
        return _with_variables(command, assignments), f"setting {' '.join(assignments)}"
    # At random, so that jobs which start together don't all move to the same port.
    if "spare" in finding.data and job.nnodes == 1 and (port := first_free(random.sample(SPARE_PORTS, 100))):
        moved = _with_port(command, job, port)
        return (moved, f"using port {port}") if moved else None
    return None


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
