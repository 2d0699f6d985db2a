"""A `Training` in the making."""

import os
from dataclasses import dataclass, field
from typing import Any

from preflight.facts.command import Problem
from preflight.facts.job import Job
from preflight.facts.python import PythonEnv
from preflight.facts.request import Environ
from preflight.facts.script import Script
from preflight.facts.training import Setting, Source


@dataclass(eq=False, repr=False)
class Draft:
    """A `Training` while its readers still fill it in."""

    job: Job
    environ: Environ
    script: Script | None
    python: PythonEnv | None
    has_recipe: bool  # a framework's recipe describes the job
    given: dict[str, Setting] = field(default_factory=dict)  # under the Trainer's or the script's names
    settings: dict[str, Setting] = field(default_factory=dict)  # by field of `Training`
    problems: list[Problem] = field(default_factory=list)

    @property
    def trainer(self) -> str:
        """The class that is seen to run the job, as in "trl.SFTTrainer"; else empty."""
        if self.script and self.script.trainer:
            return self.script.trainer
        return ""

    @property
    def arguments_complete(self) -> bool:
        return bool(self.script and self.script.arguments_complete)

    @property
    def changes_folder(self) -> bool:
        return bool(self.script and self.script.changes_folder)

    def has_seen(self, package: str) -> bool:
        """Say whether the version of one of the job's packages is known."""
        return bool(self.python and self.python.installed(package))

    def argument(self, name: str) -> Any:
        return self.given[name].value if name in self.given else None

    def value(self, name: str) -> Any:
        return self.settings[name].value if name in self.settings else None

    def take(self, name: str, setting: Setting | None) -> None:
        """Take a setting whole for a field, if there is one."""
        if setting:
            self.settings[name] = setting

    def derive(self, name: str, value: Any, basis: Setting | None) -> None:
        """Give a field a value that follows from another setting, if there is one. That one's spelling is not its."""
        if basis:
            self.settings[name] = Setting(value, basis.source)

    def is_written(self, file: object) -> bool:
        """Say whether the script itself writes a file of this name, so that it need not be right yet."""
        if self.script is None or not isinstance(file, str):
            return False
        return os.path.basename(file) in self.script.written_files

    def from_accelerate(self, value: Any, variable: str) -> Setting:
        """Return a setting of accelerate's, which counts only where the script uses accelerate."""
        launch = self.job.accelerate
        if launch is None:
            source = Source("flag", variable)
        elif launch.file:
            source = Source("file", launch.file.name)
        else:
            source = Source("flag", "accelerate launch")
        honoured = self.has_recipe or bool(self.script and self.script.uses_accelerate)
        return Setting(value, source).guessed(not honoured)
