"""Builds a `Recipe` from a framework's settings, keeping each value's source and the framework's word for it."""

import contextlib
from collections.abc import Mapping
from typing import Any

from preflight.core.edits import Form, Line, Spelling
from preflight.core.plugins import Unavailable
from preflight.facts.command import Problem
from preflight.facts.declarations import Handover
from preflight.facts.inputs import Inputs
from preflight.facts.job import Job
from preflight.facts.recipe import Recipe
from preflight.facts.training import DeepSpeed, Dialect, Setting, Source
from preflight.job import vocabulary
from preflight.job.arguments import file_key
from preflight.job.frameworks.settings import Settings
from preflight.system.files import BadFile, read_json

FieldTable = Mapping[str, tuple[str | tuple[str, ...], Any]]
"""By field of `Training`: the framework's key for it, or its keys from new to old, and then its default."""

# The Trainer's own arguments. Only these are handed on, since a framework's `model_name` or `dataset` is its own.
TRAINER_ARGUMENTS = (
    *vocabulary.TRAINER_DEFAULTS,
    *vocabulary.TRAINER_NAMES.values(),
    *("fsdp_config", "eval_strategy", "evaluation_strategy", "warmup_ratio"),
    *("overwrite_output_dir", "load_best_model_at_end", "ddp_backend", "ddp_timeout"),
)


class Translation:
    """A `Recipe` in the making. Where a method takes `keys`, they are the framework's, and give the value's source."""

    def __init__(self, framework: str, settings: Settings, form: Form = "flag") -> None:
        """`form` is how the command line sets a key."""
        self.framework = framework
        self.settings = settings
        self.form = form
        self.arguments: dict[str, Setting] = {}
        self.fields: dict[str, Setting] = {}
        self.problems: list[Problem] = []
        self.handover: Handover | None = None
        self.inputs = Inputs()
        # These four become the `Dialect`.
        self.spellings: dict[str, Spelling] = {}
        self.presets: dict[tuple[str, Any], tuple[Line, ...]] = {}
        self.trainer: Spelling | None = None
        self.accelerate: Spelling | None = None

    def take(self, table: FieldTable) -> None:
        """Read the fields that the framework has a plain key for. A fix will use the same key."""
        for field, (key_or_keys, default) in table.items():
            keys = (key_or_keys,) if isinstance(key_or_keys, str) else key_or_keys
            read = vocabulary.NAMES[field].read
            if read is vocabulary.text:
                value = self.settings.raw(*keys, default=default)
            else:
                value = self.settings.get(*keys, default=default)
            if _is_known(value):
                self.put(field, read(value), *keys)
            self.spell(field, *keys)

    def put(self, field: str, value: Any, *keys: str, sure: bool = True) -> None:
        """Give a field a value that follows from these keys, or from their defaults. None is no value."""
        if value is None:
            return
        source = self._source(keys) if sure else Source("guess", self.framework)
        self.fields[field] = Setting(value, source)

    def value(self, field: str, default: Any = None) -> Any:
        return self.fields[field].value if field in self.fields else default

    def hand_on(self, name: str, value: Any, *keys: str) -> None:
        """Set one of the Trainer's arguments. With no `keys`, the framework's key is the Trainer's name."""
        if not _is_known(value):
            return
        if keys:
            self.arguments[name] = Setting(value, self._source(keys))
        else:
            self.arguments[name] = Setting(value, self._source((name,)), self.spelling(name))

    def argument(self, name: str) -> Any:
        return self.arguments[name].value if name in self.arguments else None

    def use_trainer(self, defaults: Mapping[str, Any] | None = None) -> None:
        """Read a framework whose settings extend the Trainer's. A default of None is one that we don't know."""
        self.put("uses_trainer", True)
        defaults = vocabulary.TRAINER_DEFAULTS | dict(defaults or {})
        for name in TRAINER_ARGUMENTS:
            self.hand_on(name, self.settings.get(name, default=defaults.get(name)))
        self.trainer = self._pattern()

    def declare(self, receiver: str, classes: tuple[str, ...], **details: Any) -> None:
        """Note the installed classes that the framework parses all its settings into. `details` are of `Handover`."""
        found = self.settings.found
        outermost = {key: each for key, each in found.items() if "." not in key and key[:1] not in ("", "-")}
        complete = not self.settings.partial
        self.handover = Handover(receiver, classes, outermost, complete=complete, pattern=self._pattern(), **details)

    def doubt_defaults(self, *names: str) -> None:
        """Make guesses of these fields and arguments, where they hold only a default."""
        for table in (self.fields, self.arguments):
            for name in table.keys() & names:
                table[name] = table[name].guessed(table[name].source.kind == "default")

    def tune(self, method: str, *keys: str, bits: int | None = None) -> None:
        """Set the tuning. A method that is neither full nor LoRA gets the nearer of the two, and is not modelled."""
        if method in ("full", "freeze"):
            self.put("tuning", "full", *keys)
        else:
            self.put("tuning", "qlora" if bits else "lora", *keys)
        self.put("quantization_bits", bits, *keys)
        self.leave_out({"another tuning method than LoRA": method not in ("full", "lora", "qlora")})

    def use_wandb(self, is_on: bool, *keys: str) -> None:
        """Set `report_to`, for a framework of whose trackers we read only Weights & Biases."""
        self.put("report_to", ("wandb",) if is_on else (), *keys)

    def leave_out(self, features: Mapping[str, object]) -> None:
        """Note those that are in use among features whose memory isn't modelled."""
        used = [feature for feature, in_use in features.items() if in_use]
        if used:
            self.put("unmodelled", (*self.value("unmodelled", ()), *used))

    def load_on_device(self, job: Job) -> None:
        """Note that the framework loads straight to each rank's GPU, unless FSDP or ZeRO-3 places the weights."""
        config = self.argument("deepspeed") or {}
        if isinstance(config, str):
            with contextlib.suppress(BadFile, Unavailable):
                config = read_json(self.settings.context.environ.path(config))
        may_be_zero3 = not isinstance(config, dict) or DeepSpeed(config=config).strategy == "zero3"
        placed_by_accelerate = job.accelerate and job.accelerate.distributed_type in ("FSDP", "DEEPSPEED")
        if not (may_be_zero3 or placed_by_accelerate or self.argument("fsdp")):
            self.put("device_map", "device")
        self.put("low_cpu_mem_usage", True)

    def spell(self, field: str, *keys: str, **changes: Any) -> None:
        """Note the key that a fix sets a field with. `changes` are fields of `Spelling`."""
        self.spellings[field] = self.spelling(*keys)._replace(**changes)

    def offer(self, setting: str, value: Any, keys: Mapping[str, Any]) -> None:
        """Note the keys, with their values, that a fix uses to give a setting this very value.

        Beside the fields of `Training`, the settings are those that `Dialect.presets` lists.
        """
        changed = {key: word for key, word in keys.items() if self.settings.get(key) != word}
        self.presets[setting, value] = tuple(self.spelling(key).line(word) for key, word in changed.items())

    def spelling(self, *keys: str) -> Spelling:
        """Return how to set one of these keys: where it is set now, else in the file, else on the command line."""
        key = next((key for key in keys if self.settings.find(key)), keys[0])
        setting = self.settings.find(key)
        if setting and setting.spelling:
            return setting.spelling
        if "." in key:
            return Spelling(self.form).named(key)
        return self._pattern().named(key)

    def recipe(self) -> Recipe:
        return Recipe(
            framework=self.framework,
            arguments=self.arguments,
            settings={name: each._replace(spelling=self.spellings.get(name)) for name, each in self.fields.items()},
            dialect=Dialect(
                framework=self.framework,
                fields=self.spellings,
                trainer=self.trainer,
                accelerate=self.accelerate,
                presets=self.presets,
            ),
            handover=self.handover,
            inputs=self.inputs,
            problems=tuple(self.problems),
        )

    def _pattern(self) -> Spelling:
        if self.settings.file:
            return file_key("", self.settings.file)
        return Spelling(self.form)

    def _source(self, keys: tuple[str, ...]) -> Source:
        if setting := self.settings.find(*keys):
            return setting.source
        return Source("guess" if self.settings.partial else "default", self.framework)


def _is_known(value: Any) -> bool:
    """Say whether this is a value, and holds no reference that was left unexpanded."""
    return value is not None and "${" not in str(value)
