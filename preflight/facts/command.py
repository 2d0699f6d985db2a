"""The command line, as typed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from preflight.core.edits import Fix


class Runner(NamedTuple):
    """A wrapper that names the job's Python, such as `uv run` or `conda run`."""

    tool: str
    options: Mapping[str, str] = {}  # its flags as typed, with their values


@dataclass(frozen=True, kw_only=True)
class Command:
    """The user's line, split at the wrappers that stand before the launcher."""

    words: tuple[str, ...]  # all of it
    start: int = 0  # where the launcher's own words begin
    wrappers: tuple[str, ...] = ()  # such as "nohup" and "uv"
    elsewhere: str | None = None  # the wrapper that runs the job on another machine, such as "srun"
    runner: Runner | None = None

    @property
    def inner(self) -> tuple[str, ...]:
        """The launcher and its arguments."""
        return self.words[self.start :]


class Problem(NamedTuple):
    """Something that a reader met in the command or its files. The `launch` check reports it."""

    summary: str
    fix: Fix
    cause: str = ""
    certain: bool = True  # the real tool would refuse it
    flag: str = ""  # the problem is none if the script declares this flag


class Executable(NamedTuple):
    """The launcher's program."""

    name: str  # as typed
    path: str | None  # None where it can't be run
    exists: bool
    lacks: tuple[str, ...] = ()  # of `Job.programs`, those that aren't on PATH
