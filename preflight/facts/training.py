"""What is trained, and how: from the flags, the config files and the script."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from preflight.core.edits import Line, Spelling
from preflight.facts.command import Problem

Dtype = Literal["fp32", "fp16", "bf16"]
Strategy = Literal["ddp", "fsdp", "zero1", "zero2", "zero3"]
# Who gets the config first: the Trainer's `deepspeed` argument, accelerate's plugin, or deepspeed.initialize.
DeepSpeedReader = Literal["trainer", "accelerate", "deepspeed"]


@dataclass(frozen=True)
class Source:
    """Where a value came from. A default is that of a library which the job is seen to use; else it is a guess.

    What is "observed", a smoke run saw.
    """

    kind: Literal["option", "flag", "file", "script", "observed", "default", "guess"]
    where: str = ""  # such as "--bf16", "ds.json" or "train.py:12"
    asked: bool = field(default=False, compare=False)  # of a guess: the user's flag, file or code asks for this value


class Setting(NamedTuple):
    """A value with its source and its spelling, kept together from the reader to the verdict.

    One that was seen to be set, but not to what, is None and a guess.
    """

    value: Any
    source: Source
    spelling: Spelling | None = None  # how to give it another value

    @property
    def certain(self) -> bool:
        return self.source.kind != "guess"

    def guessed(self, doubt: bool = True) -> "Setting":
        """Return this setting as a guess, or as it is where there is no `doubt`."""
        if not doubt:
            return self
        asked = self.source.asked or self.source.kind in ("flag", "file")
        return self._replace(source=Source("guess", self.source.where, asked))


class Arguments(NamedTuple):
    """The script's own arguments, whether or not it honours them."""

    words: Mapping[str, tuple[str, ...]] = {}  # what follows each flag, by name_like_this
    flags: Mapping[str, Setting] = {}  # the same, as numbers and truth values
    file: str | None = None  # the YAML or JSON of `--config`, or the one that is the first argument
    document: Mapping[str, Any] | None = None  # its content; None where it was not read
    refusal: str | None = None  # why its reader would refuse it
    file_missing: bool = False


class Fsdp(NamedTuple):
    version: int = 1
    sharding: Literal["full", "grad_op", "hybrid", "hybrid_grad_op", "none"] = "full"
    wrapped: bool = True  # a unit per layer; else the whole model is one unit
    layers: tuple[str, ...] = ()  # the classes that are named for wrapping
    state_dict_type: Literal["full", "sharded"] = "full"
    cpu_ram_efficient_loading: bool = False


class DeepSpeed(NamedTuple):
    path: Path | None = None  # None for settings that come from flags or accelerate's file
    config: Mapping[str, Any] = {}  # in DeepSpeed's own keys, "auto" left as it is
    zero_init: bool = False  # the model is built already partitioned
    reader: DeepSpeedReader | None = None

    def get(self, key: str) -> Any:
        """The value under a dotted key, as in "zero_optimization.stage"."""
        found: Any = self.config
        for part in key.split("."):
            if not isinstance(found, Mapping):
                return None
            found = found.get(part)
        return found

    @property
    def strategy(self) -> Strategy:
        if self.get("zero_optimization") is True:  # the oldest way to ask for stage 1
            return "zero1"
        stage = self.get("zero_optimization.stage")
        stages: dict[str, Strategy] = {"1": "zero1", "2": "zero2", "3": "zero3"}
        return stages.get(str(stage).removesuffix(".0"), "ddp")


class Dialect(NamedTuple):
    """How a job would say what it doesn't say yet. What it does say has its spelling in its `Setting`."""

    framework: str = ""  # whose code runs the job, if not the user's
    script_read: bool = False
    fields: Mapping[str, Spelling] = {}  # by field of `Training`
    trainer: Spelling | None = None  # the pattern for any of the Trainer's arguments
    accelerate: Spelling | None = None  # the pattern for accelerate's flags, where a framework hands them on
    # A framework's own lines, by setting and value. Beside our fields, the settings are "fsdp_offload",
    # "cpu_ram_efficient_loading", "state_dict_type", and "zero", whose value is a strategy with an offload.
    presets: Mapping[tuple[str, Any], tuple[Line, ...]] = {}
    dtype_keyword: str = "dtype"  # from_pretrained's, in the installed transformers
    lacks_torch: bool = False  # the script was read, and doesn't import torch itself


class Trained(NamedTuple):
    """How many parameters a smoke run saw trained. That holds only with the tuning that it saw."""

    parameters: int
    method: tuple[str, int, tuple[str, ...]]  # as `Training.method`


@dataclass(frozen=True, kw_only=True)
class Training:
    """A field with no entry in `settings` is a guess, and only what is certain can cause a failure."""

    model: str | None = None  # as typed: a folder, a config.json, a Hub id or a size
    model_revision: str | None = None
    model_cache_dir: str | None = None
    model_hub: str | None = None  # where an id is fetched from, if not from Hugging Face's Hub: "ModelScope"
    strategy: Strategy = "ddp"
    offload: Literal["none", "optimizer", "all"] = "none"
    fsdp: Fsdp = field(default_factory=Fsdp)
    deepspeed: DeepSpeed | None = None  # set whenever DeepSpeed is used, at stage 0 too
    tuning: Literal["full", "lora", "qlora"] = "full"
    lora_rank: int = 8
    lora_targets: tuple[str, ...] = ()  # empty for PEFT's default; may be ("all-linear",)
    trained: Trained | None = None
    quantization_bits: int = 4  # of qlora's frozen weights
    double_quantization: bool = False
    precision: Dtype = "fp32"  # what is computed in
    pure: bool = False  # no autocast and no fp32 master copy
    weights_dtype: Dtype | Literal["auto"] | None = None  # asked for at load; None leaves it to transformers
    low_cpu_mem_usage: bool = False
    remote_code: bool = False  # the load may run code that comes with the model
    device_map: str | None = None  # "auto" or the like spreads the model; "device" loads straight to the rank's GPU
    optimizer: str | None = None  # transformers' names; None for the installed version's default
    micro_batch: int = 1
    gradient_accumulation: int = 1
    eval_batch: int | None = None  # None where nothing is evaluated
    seq_len: int | None = None  # the limit
    sure_length: int | None = None  # of a batch that the job surely meets, as a smoke run saw
    packed: bool = False  # batches are packed or padded to the limit
    gradient_checkpointing: bool = False
    attention: Literal["eager", "sdpa", "flash"] | None = None  # None for the installed version's default
    fused_loss: bool = False
    # Or "dpo", "kto", "orpo", "grpo", "ppo", "reward", "distill", "classification", "embedding", "other".
    objective: str = "sft"
    unmodelled: tuple[str, ...] = ()  # such as "tensor parallelism" or "vLLM"
    loader_workers: int = 0
    loader_prefetch: int = 2
    output_dir: str | None = None
    saves_checkpoints: bool = True  # during training, besides the final model
    save_only_model: bool = False
    save_total_limit: int | None = None
    report_to: tuple[str, ...] | None = None  # None for the installed version's default
    data_files: tuple[str, ...] = ()  # what the arguments name as local data
    uses_trainer: bool = False  # transformers' Trainer, or one built on it, is seen to run the job
    arguments: Mapping[str, Any] = field(default_factory=dict, repr=False)  # all that was set, by name_like_this
    arguments_complete: bool = False  # what is not in `arguments` keeps the Trainer's default
    problems: tuple[Problem, ...] = ()

    settings: Mapping[str, Setting] = field(default_factory=dict, repr=False)  # the record of each field that was read
    given: Mapping[str, Setting] = field(default_factory=dict, repr=False)  # and of each of `arguments`
    argument_defaults: Mapping[str, Setting] = field(default_factory=dict, repr=False)
    dialect: Dialect = field(default_factory=Dialect, repr=False)

    @cached_property
    def sources(self) -> Mapping[str, Source]:
        """Where each field that was read came from."""
        return {name: setting.source for name, setting in self.settings.items()}

    @property
    def method(self) -> tuple[str, int, tuple[str, ...]]:
        """What decides which parameters are trained."""
        if self.tuning == "full":
            return self.tuning, 0, ()
        return self.tuning, self.lora_rank, self.lora_targets

    def is_observed(self, name: str) -> bool:
        return name in self.settings and self.settings[name].source.kind == "observed"

    def certain(self, name: str) -> bool:
        return name in self.settings and self.settings[name].certain

    def is_option(self, name: str) -> bool:
        """Say whether one of our own options set it, which describes the job and doesn't change it."""
        return name in self.settings and self.settings[name].source.kind == "option"

    def seen(self, name: str) -> bool:
        """Say whether the job itself surely has this value."""
        return self.certain(name) and not self.is_option(name)

    def argument(self, name: str) -> Setting | None:
        """Return what was set under this name, else the Trainer's default where that is seen to hold."""
        if name not in self.arguments:
            return self.argument_defaults.get(name)
        return self.given.get(name, Setting(self.arguments[name], Source("guess")))

    def with_values(self, **values: Any) -> "Training":
        """Return this job with other values, which keep the sources and spellings of the old ones."""
        records = {name: self.settings[name]._replace(value=values[name]) for name in values.keys() & self.settings}
        return replace(self, **values, settings={**self.settings, **records})

    def with_source(self, source: Source, *names: str) -> "Training":
        """Return this job with another source for these fields."""
        settings = dict(self.settings)
        for name in names:
            old = settings.get(name, Setting(getattr(self, name), source))
            settings[name] = old._replace(source=source)
        return replace(self, settings=settings)

    def for_model(self, config: Mapping[str, Any]) -> "Training":
        """Return this job, given the model's config.json. A model with its own code may cast itself to 16 bits."""
        own_code = self.remote_code and "auto_map" in config
        settled = self.weights_dtype in ("fp16", "bf16") or self.is_option("weights_dtype")
        if settled or not own_code:
            return self
        return self.with_source(Source("guess", "the model's own code"), "weights_dtype")
