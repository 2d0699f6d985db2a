"""Builds a `Recipe` from a framework's settings, keeping each value's source and the framework's word for it."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from preflight.core.edits import Form, Line, Spelling
from preflight.core.plugins import Unavailable
from preflight.facts.command import Problem
from preflight.facts.job import Job
from preflight.facts.recipe import Recipe
from preflight.facts.training import DeepSpeed, Dialect, Source
from preflight.job import vocabulary
from preflight.job.arguments import file_key
from preflight.job.frameworks.settings import Settings
from preflight.job.vocabulary import TRAINER_NAMES
from preflight.system.files import BadFile, read_json

# The Trainer's own arguments. Only these are handed on, since a framework's `model_name` or `dataset` is its own.
TRAINER_ARGUMENTS = (
    *vocabulary.TRAINER_DEFAULTS,
    *TRAINER_NAMES.values(),
    *("fsdp_config", "eval_strategy", "evaluation_strategy", "dataloader_prefetch_factor", "warmup_ratio"),
    *("overwrite_output_dir", "load_best_model_at_end", "ddp_backend", "ddp_timeout"),
)


class Translation:
    def __init__(self, framework: str, settings: Settings, form: Form = "flag") -> None:
        """`form` is how the command line sets a key, for a job that has no file."""
        self.framework, self.settings, self.form = framework, settings, form
        self.arguments: dict[str, Any] = {}
        self.values: dict[str, Any] = {}
        self.sources: dict[str, Source] = {}
        self.spellings: dict[str, Spelling] = {}
        self.presets: dict[tuple[str, Any], tuple[Line, ...]] = {}
        self.trainer: Spelling | None = None
        self.problems: list[Problem] = []

    def take(self, table: Mapping[str, tuple[str, Any]]) -> None:
        """Fields of `Training`, each with the framework's keys for it, newest first, and its default."""
        for field, (keys, default) in table.items():
            read: Callable[[Any], Any] = vocabulary.NAMES[field][0]
            key = self.settings.find(keys)
            value = self.settings.values[key] if key and read is vocabulary.text else self.settings.get(keys, default)
            self.put(field, None if value is None or "${" in str(value) else read(value), keys)
            self.spell(field, keys)

    def put(self, field: str, value: Any, keys: str = "", *, sure: bool = True) -> None:
        """A value that follows from these keys, or from their defaults."""
        if value is not None:
            self.values[field] = value
            self.sources[field] = self.source(keys) if sure else self.guess()

    def hand_on(self, name: str, value: Any, keys: str = "") -> None:
        """One of the Trainer's arguments."""
        if value is not None and "${" not in str(value):
            self.arguments[name], self.sources[name] = value, self.source(keys)

    def use_trainer(self, defaults: Mapping[str, Any] | None = None) -> None:
        """For a framework whose settings extend the Trainer's. A default of None is one that we don't know."""
        self.put("uses_trainer", True)
        defaults = vocabulary.TRAINER_DEFAULTS | dict(defaults or {})
        for name in TRAINER_ARGUMENTS:
            self.hand_on(name, self.settings.get(name, defaults.get(name)), name)
        for field, name in TRAINER_NAMES.items():
            self.spell(field, name)
        self.trainer = file_key("", self.settings.file) if self.settings.file else Spelling(self.form)

    def source(self, keys: str) -> Source:
        key = self.settings.find(keys)
        if key:
            return self.settings.sources[key]
        return self.guess() if self.settings.partial else Source("default", self.framework)

    def guess(self) -> Source:
        return Source("guess", self.framework)

    def spell(self, field: str, keys: str, **changes: Any) -> None:
        """Note how to set a field. `changes` are fields of `Spelling`."""
        self.spellings[field] = replace(self.spelling(keys), **changes)

    def spelling(self, keys: str) -> Spelling:
        """How to set one of these keys: where it is set now, else in the file, else on the command line."""
        key, source = self.settings.find(keys) or keys.split()[0], self.source(keys)
        if source.kind == "flag":
            return Spelling("override" if source.where.endswith("=") else "flag", source.where.removesuffix("="))
        if self.settings.file and "." not in key:
            return file_key(key, self.settings.file)
        return Spelling(self.form).named(key)

    def offer(self, setting: str, value: Any, keys: Mapping[str, Any]) -> None:
        """Note the keys that give a setting this very value."""
        self.presets[setting, value] = tuple(self.spelling(key).line(word) for key, word in keys.items())

    def tune(self, method: str, keys: str, bits: int | None = None) -> None:
        """A method that is neither full nor LoRA gets the nearer of the two, and is noted as not modelled."""
        self.put("tuning", "full" if method in ("full", "freeze") else "qlora" if bits else "lora", keys)
        self.put("quantization_bits", bits, keys)
        self.leave_out({"another tuning method than LoRA": method not in ("full", "lora", "qlora")})

    def leave_out(self, features: Mapping[str, object]) -> None:
        """Note those that are in use among features whose memory isn't modelled."""
        if used := tuple(feature for feature in features if features[feature]):
            self.put("unmodelled", (*self.values.get("unmodelled", ()), *used))

    def load_on_device(self, job: Job) -> None:
        """For a framework that loads straight to each rank's GPU, unless FSDP or ZeRO-3 places the weights."""
        config = self.arguments.get("deepspeed") or {}
        with contextlib.suppress(BadFile, Unavailable):
            config = read_json(self.settings.context.environ.path(config)) if isinstance(config, str) else config
        whole = isinstance(config, dict) and DeepSpeed(config=config).strategy != "zero3"
        placed = job.accelerate and job.accelerate.distributed_type in ("FSDP", "DEEPSPEED")
        if whole and not placed and not self.arguments.get("fsdp"):
            self.put("device_map", "device")
        self.put("low_cpu_mem_usage", True)

    def recipe(self) -> Recipe:
        return Recipe(
            framework=self.framework,
            arguments=self.arguments,
            values=self.values,
            sources=self.sources,
            dialect=Dialect(
                framework=self.framework, fields=self.spellings, trainer=self.trainer, presets=self.presets
            ),
            problems=tuple(self.problems),
        )
