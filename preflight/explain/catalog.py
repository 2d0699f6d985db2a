"""The signatures and the advice, read from the TOML files beside this one."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Weight = Literal["certain", "likely", "error", "symptom", "hint"]
"""certain: names the cause. likely: nearly always means it. error: a real failure, and the earliest one wins.
symptom: also follows from other causes. hint: counts only as the last word of a log that shows no failure."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Signature:
    """A kind of line: evidence for a `cause`, or else a landmark."""

    id: str
    says: Sequence[str] = ()  # exact phrases, one of which is in the line
    raised_in: str = ""  # or, for an exception that no phrase knows, a pattern of its innermost frame and its code
    through: str = ""  # or, and also, a pattern of any of its frames
    when: str = ""  # a pattern that the line must also hold. The words below may use its named groups, as {name}
    unless: str = ""  # one that it must not
    near: str = ""  # one that the line or the few before it must hold
    exit_codes: Sequence[int] = ()  # those of a watched job that say the same; negative for a signal

    cause: str = ""
    weight: Weight = "certain"
    inferred: bool = False  # the line does not say so itself, so the confidence is never high
    guess: bool = False  # nothing says so but the lack of a better reading, so the confidence is low
    warning: Literal["doubted", "counts"] = "doubted"  # what to make of it in a line logged as a warning
    yields: Sequence[str] = ()  # the signatures or causes that explain it better
    others: Sequence[str] = ()  # causes that look the same
    summary: str = ""  # in place of the cause's own
    fix: str = ""
    check: str | None = None  # empty where the cause's check does not look for this fault

    mark: Literal["", "start", "step", "finish", "traceback", "trouble", "exit", "summary", "verdict", "complaint"] = ""
    phase: str = ""  # the job is in this phase from here on

    def fits(self, line: str) -> bool:
        """Whether a line with one of the phrases also meets `when` and `unless`."""
        if not re.search(self.when, line):
            return False
        return not (self.unless and re.search(self.unless, line))

    def step_in(self, line: str) -> str | None:
        """Read the step that a line of progress shows, as in "610/1000"."""
        found = re.search(self.when, line)
        if not found:
            return None
        return found.groupdict().get("step")


@dataclass(frozen=True, kw_only=True)
class Advice:
    summary: str
    fix: str
    check: str = ""  # the check that looks for this very fault before a launch, or else "smoke" if that would show it
    others: Sequence[str] = ()


@cache
def _table(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))


@cache
def signatures() -> tuple[Signature, ...]:
    rows = _table("signatures.toml") | _table("job_errors.toml") | _table("landmarks.toml")
    return tuple(Signature(id=id, **fields) for id, fields in rows.items())


def signature_named(id: str) -> Signature:
    return next(signature for signature in signatures() if signature.id == id)


def causes() -> list[str]:
    return list(_table("causes.toml"))


def advice_for(cause: str, phase: str | None) -> Advice:
    """Look up a cause's advice, with what differs in this phase of the job."""
    fields = dict(_table("causes.toml")[cause])
    by_phase = fields.pop("in", {})
    fields.update(by_phase.get(phase, {}))
    return Advice(**fields)
