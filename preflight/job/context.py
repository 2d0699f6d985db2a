"""What a launcher's reader may know, and how it says that the launcher would not start."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from preflight.facts.command import Problem
from preflight.facts.gpus import Gpus
from preflight.facts.python import PythonEnv
from preflight.facts.request import Environ
from preflight.system.files import BadFile, read_text


class Context(NamedTuple):
    environ: Environ
    python: PythonEnv | None = None  # None where it was not seen, as are the two below
    gpus: Gpus | None = None
    hostname: str | None = None
    addresses: tuple[str, ...] = ()  # this machine's

    @property
    def interpreter(self) -> tuple[int, int] | None:
        return self.python.python if self.python else None

    def installed_source(self, name: str) -> str:
        """The text of a file in the job's packages, such as "torch/distributed/run.py"; empty if it isn't there."""
        if self.python is None:
            return ""
        for folder in self.python.paths:
            with suppress(BadFile):
                return read_text(folder / name)
        return ""

    def with_variables(self, variables: Mapping[str, str]) -> "Context":
        return self._replace(environ=replace(self.environ, variables=variables))

    def visible_gpus(self, env: Mapping[str, str] | None = None) -> int | None:
        """How many GPUs the launcher will see, or a process with these variables. None where we didn't see them."""
        if self.gpus is None:
            return None
        return len(self.gpus.visible(self.environ.variables if env is None else env))


class Refused(Exception):
    """The launcher would exit before it starts a rank."""

    def __init__(self, summary: str, *, fix: str, cause: str = "", certain: bool = True) -> None:
        super().__init__(summary)
        self.problem = Problem(summary=summary, fix=fix, cause=cause, certain=certain)
