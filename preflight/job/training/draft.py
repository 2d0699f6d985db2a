"""A `Training` in the making."""

import os
from typing import Any

from preflight.facts.command import Problem
from preflight.facts.job import Job
from preflight.facts.python import PythonEnv
from preflight.facts.request import Environ
from preflight.facts.script import Script
from preflight.facts.training import Setting, Source


class Draft:
    def __init__(
        self, job: Job, environ: Environ, script: Script | None, python: PythonEnv | None, recipe: bool
    ) -> None:
        self.job, self.environ, self.script, self.python = job, environ, script, python
        self.recipe = recipe  # a framework's recipe describes the job
        self.complete = bool(script and script.arguments_complete)
        self.given: dict[str, Setting] = {}  # under the Trainer's or the script's names
        self.values: dict[str, Setting] = {}  # by field of `Training`
        self.problems: list[Problem] = []

    def version(self, package: str) -> tuple[int, ...] | None:
        return self.python.version(package) if self.python else None

    def argument(self, name: str) -> Any:
        return self.given[name].value if name in self.given else None

    def value(self, field: str) -> Any:
        return self.values[field].value if field in self.values else None

    def set(self, field: str, basis: Setting | None, value: Any = ...) -> None:
        """Take a setting, or another value from the same source."""
        if basis:
            self.values[field] = basis if value is ... else Setting(value, basis.source)

    def is_written(self, file: object) -> bool:
        """Whether the script itself writes a file of this name, so that it need not be right yet."""
        return bool(self.script and isinstance(file, str) and os.path.basename(file) in self.script.written_files)

    def launched(self, value: Any, variable: str) -> Setting:
        """A setting of accelerate's, which counts only where the script uses accelerate."""
        settings = self.job.accelerate
        where = variable if settings is None else settings.file.name if settings.file else "accelerate launch"
        source = Source("file" if settings and settings.file else "flag", where)
        return Setting(value, source).guessed(not (self.recipe or (self.script and self.script.uses_accelerate)))
