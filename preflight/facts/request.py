"""What the caller asked for. These facts are given, not probed."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from preflight.core.findings import Finding, Status

TIMEOUT = 10.0  # the default --timeout
LIVE_TIMEOUT = 60.0  # the same under --live
SMOKE_TIMEOUT = 180.0  # and under --smoke
USUAL_SECONDS = 9.0  # what the probes have under the default --timeout
# These checks run apart from the others, and only on request. With each: the option that asks for it.
LATE_CHECKS = {"peers": "peers", "collective": "live", "smoke": "smoke"}


@dataclass(frozen=True, kw_only=True)
class Options:
    """preflight's own options."""

    timeout: float | None = None  # the whole deadline in seconds; None for the default
    python: str | None = None  # the job's interpreter
    offline: bool = False  # contact no other host
    expect_gpus: int | None = None
    expect_driver: str | None = None  # a version, or its leading part
    expect_ib_ports: int | None = None  # active ones
    never_stale: tuple[str, ...] = ()  # shell patterns of command lines
    live: bool = False
    peers: bool = False
    smoke: bool = False
    launching: bool = False  # the job is about to start on this machine, as under `run`
    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    warn_only: tuple[str, ...] = ()
    strict: tuple[str, ...] = ()  # the checks whose warnings count as failures
    fail_on: Status = Status.FAIL  # the least status that stops a job
    fault: Literal["node"] | None = None  # only a certain failure of the node counts
    job: Mapping[str, Any] = field(default_factory=dict)  # overrides, by field name of `Job` or `Training`
    job_defaults: Mapping[str, Any] = field(default_factory=dict)  # the same, used only where nothing was read

    @property
    def late_checks(self) -> list[str]:
        """The ids of the late checks that are to run."""
        return [id for id, option in LATE_CHECKS.items() if getattr(self, option) and self.wants(id)]

    def wants(self, id: str) -> bool:
        """Tell whether --only and --skip leave this check in."""
        if id in self.skip:
            return False
        return not self.only or id in self.only

    def stops(self, finding: Finding) -> bool:
        """Tell whether this finding, once it is settled, gives a non-zero exit."""
        if finding.check in self.warn_only:
            return False
        if self.fault:
            return finding.status is Status.FAIL and finding.fault == self.fault
        return finding.status.severity >= self.fail_on.severity


class LocalBlockers(NamedTuple):
    """What would stop the job on this node. It is given once the ordinary checks have run."""

    blockers: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Deadline:
    """When a probe is abandoned. One that can block gives up earlier, with a better reason than the engine's."""

    at: float  # on the clock of time.monotonic()

    def remaining(self) -> float:
        return max(self.at - time.monotonic(), 0.0)

    def allowance(self, usual: float, share: float = 0.5) -> float:
        """Return how long a probe may wait for one thing: `usual` seconds, and more as --timeout is raised.

        It is never more than `share` of the time that is left, so that the rest is still judged.
        """
        left = self.remaining()
        return min(usual * max(left / USUAL_SECONDS, 1.0), share * left)


@dataclass(frozen=True, kw_only=True)
class Environ:
    """Where the launcher starts: the caller's variables with the command's NAME=value words, and the folder."""

    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: Path = Path("/")
    home: Path = Path("/")

    def path(self, name: str) -> Path:
        """Resolve a path as the job would open it."""
        return self.cwd / name

    def shown(self, path: Path) -> str:
        """Write a path as the user would type it."""
        if path.is_relative_to(self.cwd):
            return str(path.relative_to(self.cwd))
        return str(path)

    def expand_user(self, text: str) -> str:
        if text == "~" or text.startswith("~/"):
            return f"{self.home}{text[1:]}"
        return text

    @property
    def cache_home(self) -> Path:
        return self.path(self.variables.get("XDG_CACHE_HOME") or str(self.home / ".cache"))

    @property
    def hugging_face_home(self) -> str:
        """Hugging Face's folder before it is expanded, which each library does in its own way."""
        cache = self.variables.get("XDG_CACHE_HOME", "~/.cache")
        return self.variables.get("HF_HOME", f"{cache}/huggingface")
