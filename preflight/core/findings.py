"""What a check says."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Literal, NamedTuple, get_args

from preflight.core.edits import AnyEdit, Fix, Line, plain_text

Fault = Literal["node", "environment", "job"]
"""Whose problem it is: an admin's; the container's, packages' or another job's; or the command's."""


class Status(str, Enum):
    """How a check ended, from the least serious to the most."""

    SKIP = "skip"
    PASS = "pass"
    UNKNOWN = "unknown"
    WARN = "warn"
    FAIL = "fail"

    def __str__(self) -> str:
        return self.value

    @property
    def severity(self) -> int:
        return list(Status).index(self)


def worst(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=lambda status: status.severity, default=Status.SKIP)


class Trial(NamedTuple):
    """The rehearsal that would put a finding to the test. `preflight.verdict` applies its outcome."""

    backend: str = "nccl"
    between_nodes: bool = False
    obstacle_seen: bool = False  # the trouble is no mere prediction, so a rehearsal that passes leaves a warning


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One result of one check."""

    status: Status
    summary: str  # one line, with the numbers
    check: str = ""  # the engine fills this in
    cause: str = ""  # what would happen, and why
    fix: str = ""  # prose is wrapped; a line indented by two spaces is for pasting, and is never wrapped
    fault: Fault | None = None
    data: Mapping[str, Any] = field(default_factory=dict)  # the numbers for programs; sizes are bytes
    notable: bool = False  # a pass whose figures get a line in the default view
    transient: bool = False  # may clear by itself, so --wait retries
    of_request: bool = False  # it is about what a scheduler is asked for, so holds wherever the job runs
    notes: tuple[str, ...] = ()  # assumptions, shown by --verbose
    trial: Trial | None = None
    steps: tuple[str | AnyEdit, ...] = ()  # the prose and edits that `fix` is written from, if it was given so
    lines: tuple[tuple[Line, ...], ...] = ()  # the edits as this job says them, a tuple for each choice offered

    @property
    def edits(self) -> tuple[AnyEdit, ...]:
        return tuple(step for step in self.steps if not isinstance(step, str))


def _fix_fields(fix: Fix) -> dict[str, Any]:
    """The fields of a finding that hold this fix."""
    if isinstance(fix, list | tuple):
        return {"fix": plain_text(fix), "steps": tuple(fix)}
    return {"fix": fix}


def flaw_of(finding: object) -> str | None:
    """Say what makes a plugin's finding unfit for a report, if anything."""
    if not isinstance(finding, Finding):
        return "something that is not a Finding"
    if name := _malformed_field(finding):
        return f"a finding with a malformed {name} field"
    return None


def _malformed_field(finding: Finding) -> str | None:
    kinds: dict[str, Any] = {"status": Status, "summary": str, "cause": str, "fix": str, "notes": tuple | list}
    for name, kind in kinds.items():
        if not isinstance(getattr(finding, name), kind):
            return name
    if finding.fault not in (None, *get_args(Fault)):
        return "fault"
    if not all(isinstance(note, str) for note in finding.notes):
        return "notes"
    if not isinstance(finding.trial, Trial | None):
        return "trial"
    try:
        json.dumps({**finding.data}, default=str)
        list(finding.data.get("hosts", ()))
    except (TypeError, ValueError, RecursionError):
        return "data"
    return None


def passed(summary: str, **details: Any) -> Finding:
    return Finding(status=Status.PASS, summary=summary, **details)


def warned(summary: str, *, fix: Fix, fault: Fault = "job", **details: Any) -> Finding:
    """Report a named, plausible risk."""
    return Finding(status=Status.WARN, summary=summary, fault=fault, **_fix_fields(fix), **details)


def failed(summary: str, *, fix: Fix, fault: Fault = "job", **details: Any) -> Finding:
    """Report that the job cannot work, on the most favourable reading."""
    return Finding(status=Status.FAIL, summary=summary, fault=fault, **_fix_fields(fix), **details)


def flagged(summary: str, *, certain: bool, fix: Fix, **details: Any) -> Finding:
    """Report a failure if `certain`, else a warning."""
    if certain:
        return failed(summary, fix=fix, **details)
    return warned(summary, fix=fix, **details)


def unknown(summary: str, *, fix: Fix = "", **details: Any) -> Finding:
    """Report that something was not seen. `fix` names the flag that would settle it, as in "pass --model"."""
    return Finding(status=Status.UNKNOWN, summary=summary, **_fix_fields(fix), **details)


def unless_rehearsed(finding: Finding, *, between_nodes: bool = False) -> Finding:
    """Mark a prediction of trouble that gives way if NCCL ranks really talk under --live."""
    return replace(finding, trial=Trial(between_nodes=between_nodes))


def skipped(summary: str) -> Finding:
    return Finding(status=Status.SKIP, summary=summary)
