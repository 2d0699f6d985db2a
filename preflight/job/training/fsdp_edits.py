"""Writes a change to the settings that `fsdp.py` reads, for whoever configures FSDP in this job."""

from typing import NamedTuple

from preflight.core.edits import Line
from preflight.facts.training import Training
from preflight.job import vocabulary
from preflight.job.training.writer import ACCELERATE_LAUNCH, Writer

LEAN_LOAD = {"cpu_ram_efficient_loading": True, "sync_module_states": True}
FRAMEWORK_SETTINGS = ("strategy", "fsdp_offload")  # a framework with such a preset has its own way to shard
LEAN_LOAD_FILE = "fsdp-lean.json"
SHARDED = "SHARDED_STATE_DICT"
SAVE_SHARDED = "save sharded state dicts"


class FsdpChange(NamedTuple):
    """What to change about FSDP, all at once."""

    shard: bool  # fully, with a unit per layer
    offload: str | None  # None leaves it as it is
    lean_load: bool  # one rank loads for all
    sharded_saves: bool


def write(writer: Writer, change: FsdpChange) -> list[Line]:
    """Return the lines that make a change, in the place where this job configures FSDP."""
    training = writer.training
    has_accelerate = bool(writer.job and writer.job.accelerate)
    by_trainer = bool(training.arguments.get("fsdp"))
    if has_accelerate and training.strategy == "fsdp" and not by_trainer:
        lines = _in_accelerate(writer, change)
    elif any(setting in FRAMEWORK_SETTINGS for setting, _ in training.dialect.presets):
        lines = _in_framework(writer, change)
    elif writer.argument_spelling("fsdp") and (by_trainer or training.strategy != "fsdp"):
        lines = _in_trainer(writer, change)
    elif has_accelerate and not writer.framework:
        lines = _start_in_accelerate(change)
    else:
        lines = [None]
    if all(lines):
        return [line for line in lines if line]
    return _in_prose(writer, change)


def _in_accelerate(writer: Writer, change: FsdpChange) -> list[Line | None]:
    lines = []
    if change.shard:
        if writer.training.fsdp.version == 2:
            lines.append(writer.accelerate("fsdp_reshard_after_forward", True))
        else:
            lines.append(writer.accelerate("fsdp_sharding_strategy", "FULL_SHARD"))
        lines.append(writer.accelerate("fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP"))
    if change.offload:
        lines.append(writer.accelerate("fsdp_offload_params", change.offload != "none"))
    if change.lean_load:
        lines.append(writer.accelerate("fsdp_cpu_ram_efficient_loading", True))
    if change.sharded_saves:
        lines.append(writer.accelerate("fsdp_state_dict_type", SHARDED))
    return lines


def _start_in_accelerate(change: FsdpChange) -> list[Line | None]:
    """The launcher loads on one rank by default."""
    flags: dict[str, object] = {"use_fsdp": True, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
    if change.offload == "all":
        flags["fsdp_offload_params"] = "true"
    if change.sharded_saves:
        flags["fsdp_state_dict_type"] = SHARDED
    return [ACCELERATE_LAUNCH.named(name).line(value) for name, value in flags.items()]


def _in_framework(writer: Writer, change: FsdpChange) -> list[Line | None]:
    wanted: list[tuple[str, object]] = []
    if change.shard:
        wanted.append(("strategy", "fsdp"))
    if change.offload:
        wanted.append(("fsdp_offload", change.offload != "none"))
    if change.lean_load:
        wanted.append(("cpu_ram_efficient_loading", True))
    lines: list[Line | None] = []
    for field, value in wanted:
        preset = writer.preset(field, value)
        lines += [None] if preset is None else preset
    if change.sharded_saves:
        by_accelerate = writer.accelerate("fsdp_state_dict_type", SHARDED)
        lines.append(by_accelerate or writer.in_own_way(SAVE_SHARDED))
    return lines


def _in_trainer(writer: Writer, change: FsdpChange) -> list[Line | None]:
    training = writer.training
    lines = []
    if change.shard or change.offload:
        lines.append(
            writer.argument("fsdp", _trainers_words(training, change.shard, change.offload or training.offload))
        )
    keys: dict[str, object] = {}
    if change.lean_load:
        keys |= LEAN_LOAD
    if change.sharded_saves:  # FSDP 1 takes this from a variable, and FSDP 2 from the config; a new job may get either
        version = training.fsdp.version if training.strategy == "fsdp" else None
        if version != 2:
            lines.append(Line("variable", "FSDP_STATE_DICT_TYPE", SHARDED))
        if version != 1:
            keys["state_dict_type"] = SHARDED
    if not keys:
        return lines
    config = training.arguments.get("fsdp_config")
    if not config:
        return [*lines, Line("new file", LEAN_LOAD_FILE, keys), writer.argument("fsdp_config", LEAN_LOAD_FILE)]
    is_file = isinstance(config, str) and not config.startswith("{")
    where = config if is_file else "fsdp_config"
    return [*lines, *(Line("json key", key, value, where) for key, value in keys.items())]


def _trainers_words(training: Training, shard: bool, offload: str) -> str:
    """Return the value of `fsdp`. A change of the offload alone keeps the job's way of sharding."""
    words = [word for word in vocabulary.names(training.arguments.get("fsdp")) or () if word != "offload"]
    if shard or not words:
        words = ["full_shard", "auto_wrap"]
    if offload == "all":
        words.append("offload")
    return " ".join(words)


def _in_prose(writer: Writer, change: FsdpChange) -> list[Line]:
    actions = []
    if change.shard:
        actions.append("shard the model with FSDP")
    if change.offload:
        actions.append("turn FSDP's offload " + ("off" if change.offload == "none" else "on"))
    if change.lean_load:
        actions.append("load the model on one rank")
    if change.sharded_saves:
        actions.append(SAVE_SHARDED)
    return [writer.in_own_way(action) for action in actions]
