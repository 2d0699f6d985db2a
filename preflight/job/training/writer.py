"""The places where one job takes a setting: its own spelling, the Trainer's arguments, and accelerate's."""

from typing import Any, NamedTuple

from preflight.core.edits import Line, Spelling, prose
from preflight.core.text import printable
from preflight.facts.job import Job
from preflight.facts.training import Training
from preflight.job import vocabulary

ACCELERATE_LAUNCH = Spelling("launcher flag", where="accelerate launch")
ACCELERATE_SECTIONS = {"FSDP": "fsdp_config", "DEEPSPEED": "deepspeed_config"}


class Writer(NamedTuple):
    """Each method gives None where the job lacks that place."""

    job: Job | None
    training: Training

    @property
    def framework(self) -> str:
        """The framework whose code runs the job, so that no line of Python is the user's to change."""
        return self.training.dialect.framework

    def spelling(self, field: str) -> Spelling | None:
        """How the job sets a field of `Training`: where it is set now, else where it could be."""
        setting = self.training.settings.get(field)
        if setting and setting.spelling:
            return setting.spelling
        if field in self.training.dialect.fields:
            return self.training.dialect.fields[field]
        if field in vocabulary.TRAINER_NAMES:
            return self.argument_spelling(vocabulary.TRAINER_NAMES[field])
        return None

    def argument_spelling(self, name: str) -> Spelling | None:
        given = self.training.given.get(name)
        if given and given.spelling:
            return given.spelling
        if pattern := self.training.dialect.trainer:
            return pattern.named(name)
        return None

    def argument(self, name: str, value: Any) -> Line | None:
        """Set one of the Trainer's arguments."""
        spelling = self.argument_spelling(name)
        return spelling.line(value) if spelling else None

    def preset(self, field: str, value: Any) -> list[Line] | None:
        """The framework's own lines for this very value."""
        lines = self.training.dialect.presets.get((field, value))
        return None if lines is None else list(lines)

    def accelerate(self, name: str, value: Any) -> Line | None:
        """Set one of accelerate's settings: in its file if that configures the sharding, else by a flag."""
        settings = self.job.accelerate if self.job else None
        if self.job is None or settings is None:
            return None
        word = str(value).lower() if isinstance(value, bool) else value  # its flags take no bare truth value
        if self.training.dialect.accelerate:
            return self.training.dialect.accelerate.named(name).line(word)
        section = ACCELERATE_SECTIONS.get(settings.distributed_type)
        if settings.file and section:
            key = name if name == "mixed_precision" else f"{section}.{name}"
            return Line("yaml key", key, value, settings.file.name, str(settings.file))
        if self.job.framework:
            return None
        return ACCELERATE_LAUNCH.named(name).line(word)

    def in_prose(self, what: str, value: Any) -> Line:
        """Say what to set, where the job has no known way to set it."""
        if value is None:
            return self.in_own_way(f"remove {what}")
        return self.in_own_way(f"set {what} to {value}")

    def in_own_way(self, action: str) -> Line:
        return prose(printable(f"{action}, in {self.framework or 'the script'}'s own way"))
