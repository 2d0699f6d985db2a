"""What a known issue is made of."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from preflight.core.edits import AnyEdit
from preflight.core.findings import Fault
from preflight.core.text import quote
from preflight.knowledge.versions import release, satisfies

NEWEST = "9999"  # what a version that was not seen counts as


class Found(NamedTuple):
    """In a fix, a value that one of the row's features found in the job."""

    name: str
    default: Any  # for advice that is given with no job at hand


class Install(NamedTuple):
    """In a fix, the command that installs a package, as in `Install("deepspeed", ">=0.14.4")`."""

    package: str
    wanted: str | Found = ""
    more: tuple[str | Found, ...] = ()  # further arguments of the same command


def plain_pip(package: str, wanted: str, *more: str) -> str:
    """Return the command that installs a package where the job's Python is not known."""
    if package == "nccl":
        package = "nvidia-nccl-cu12"
    return "pip install " + " ".join(map(quote, (package + wanted, *more)))


class KnownIssue(NamedTuple):
    """A combination that is known to go wrong. It applies to a job that meets all of its conditions."""

    id: str
    check: str  # the id of the check that reports it
    source: str
    confirmed: bool  # its boundaries were read in the released source. If not, it only warns
    error: str  # a pattern of the error that it gives; empty for a hang or a silent loss

    # `summary` and `detail` may name {a-package} of `versions`, {gpu} and {sm} with `gpus`, and what the features
    # found. `cause` and `fix` hold with no job at hand too.
    summary: str
    cause: str
    fix: tuple[str | AnyEdit | Install, ...]
    detail: str = ""  # goes before the cause

    # By distribution, or "driver", "nccl", "nccl-cuda" or "torch-cuda" (the CUDA that each was built with).
    versions: Mapping[str, str] = {}
    gpus: range | None = None  # one of the job's GPUs is of these, as in range(80, 90) for sm_80 to sm_89
    features: tuple[str, ...] = ()  # what the job does: names of functions in checks/_features.py and its sibling
    unless: tuple[str, ...] = ()  # features, each of which averts it
    workarounds: tuple[str, ...] = ()  # words, each of which in the script's code shows that it deals with the issue

    error_is_common: bool = False  # other faults give the same error
    fatal: bool = False  # no job that meets the conditions gets by. If not, it only warns
    rehearsal_disproves: bool = False  # ranks that really talk under --live show that it doesn't bite
    fault: Fault = "environment"

    def fits(self, package: str, version: str | None) -> bool:
        """Say whether a version of one of the row's packages has the issue. One that was not seen is the newest."""
        return satisfies(release(version) or NEWEST, self.versions[package])

    def steps(
        self, found: Mapping[str, Any] | None = None, install: Callable[..., str] = plain_pip
    ) -> list[str | AnyEdit]:
        """Return the fix as a finding takes it, with the values that were found and the commands that install."""
        steps: list[str | AnyEdit] = []
        for step in self.fix:
            if isinstance(step, str):
                steps.append(step)
            elif isinstance(step, Install):
                more = [_resolve(argument, found) for argument in step.more]
                steps.append("  " + install(step.package, _resolve(step.wanted, found), *more))
            else:
                steps.append(replace(step, value=_resolve(step.value, found)))
        return steps


def _resolve(value: Any, found: Mapping[str, Any] | None) -> Any:
    if not isinstance(value, Found):
        return value
    return (found or {}).get(value.name, value.default)
