"""Writes a change to the settings that `fsdp.py` reads, for whoever configures FSDP in this job."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from preflight.core.edits import Line
from preflight.facts.training import Training
from preflight.job import vocabulary
from preflight.job.training.writer import ACCELERATE_LAUNCH, Writer

LEAN_LOAD = {"cpu_ram_efficient_loading": True, "sync_module_states": True}
NEW_CONFIG_FILE = "fsdp-lean.json"
SHARDED = "SHARDED_STATE_DICT"
FRAMEWORK_SETTINGS = ("strategy", "fsdp_offload")  # a framework with such a preset has its own way to shard


class FsdpChange(NamedTuple):
    shard: bool  # fully, with a unit per layer
    offload: bool | None  # None leaves it as it is
    lean_load: bool  # one rank loads for all
    sharded_saves: bool


def write(writer: Writer, settings: Mapping[str, Any]) -> list[Line]:
    """Return the lines for those of a change's settings that concern FSDP."""
    change = FsdpChange(
        shard="strategy" in settings,
        offload=settings["offload"] != "none" if "offload" in settings else None,
        lean_load=bool(settings.get("cpu_ram_efficient_loading")),
        sharded_saves=settings.get("state_dict_type") == "sharded",
    )
    training = writer.training
    has_accelerate = bool(writer.job and writer.job.accelerate)
    by_trainer = bool(training.arguments.get("fsdp"))
    by_others = training.strategy == "fsdp" and not by_trainer
    if has_accelerate and by_others:
        return _in_accelerate(writer, change)
    if any(setting in FRAMEWORK_SETTINGS for setting, _ in training.dialect.presets):
        return _in_framework(writer, change)
    if writer.argument_spelling("fsdp") and not by_others:
        return _in_trainer(writer, change)
    if has_accelerate and not writer.framework:
        return _start_in_accelerate(change)
    return [writer.in_own_way(action) for action in _actions(change).values()]


def _actions(change: FsdpChange) -> dict[tuple[str, Any], str]:
    """Return each part of the change in words, under the setting and value of a framework's preset for it."""
    actions: dict[tuple[str, Any], str] = {}
    if change.shard:
        actions["strategy", "fsdp"] = "shard the model with FSDP"
    if change.offload is not None:
        actions["fsdp_offload", change.offload] = f"turn FSDP's offload {'on' if change.offload else 'off'}"
    if change.lean_load:
        actions["cpu_ram_efficient_loading", True] = "load the model on one rank"
    if change.sharded_saves:
        actions["state_dict_type", "sharded"] = "save sharded state dicts"
    return actions


def _in_framework(writer: Writer, change: FsdpChange) -> list[Line]:
    lines = []
    for (setting, value), action in _actions(change).items():
        preset = writer.preset(setting, value)
        lines += [writer.in_own_way(action)] if preset is None else preset
    return lines


def _in_accelerate(writer: Writer, change: FsdpChange) -> list[Line]:
    keys: dict[str, Any] = {}
    if change.shard:
        if writer.training.fsdp.version == 2:
            keys["fsdp_reshard_after_forward"] = True
        else:
            keys["fsdp_sharding_strategy"] = "FULL_SHARD"
        keys["fsdp_auto_wrap_policy"] = "TRANSFORMER_BASED_WRAP"
    if change.offload is not None:
        keys["fsdp_offload_params"] = change.offload
    if change.lean_load:
        keys["fsdp_cpu_ram_efficient_loading"] = True
    if change.sharded_saves:
        keys["fsdp_state_dict_type"] = SHARDED
    return [writer.accelerate(name, value) or writer.in_prose(name, value) for name, value in keys.items()]


def _start_in_accelerate(change: FsdpChange) -> list[Line]:
    """Turn FSDP on by the launcher's flags. It loads on one rank by default."""
    flags: dict[str, Any] = {"use_fsdp": True, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
    if change.offload:
        flags["fsdp_offload_params"] = "true"
    if change.sharded_saves:
        flags["fsdp_state_dict_type"] = SHARDED
    return [ACCELERATE_LAUNCH.named(name).line(value) for name, value in flags.items()]


def _in_trainer(writer: Writer, change: FsdpChange) -> list[Line]:
    training = writer.training
    lines = []
    if change.shard or change.offload is not None:
        lines.append(_argument(writer, "fsdp", _trainers_words(training, change)))
    keys: dict[str, Any] = {}
    if change.lean_load:
        keys |= LEAN_LOAD
    if change.sharded_saves:  # FSDP 1 takes this from a variable, and FSDP 2 from the config; a new job may get either
        version = training.fsdp.version if training.strategy == "fsdp" else None
        if version != 2:
            lines.append(Line("variable", "FSDP_STATE_DICT_TYPE", SHARDED))
        if version != 1:
            keys["state_dict_type"] = SHARDED
    if keys:
        lines += _in_trainers_config(writer, keys)
    return lines


def _trainers_words(training: Training, change: FsdpChange) -> str:
    """Return the value of `fsdp`. A change of the offload alone keeps the job's way of sharding."""
    words = [word for word in vocabulary.names(training.arguments.get("fsdp")) or () if word != "offload"]
    if change.shard or not words:
        words = ["full_shard", "auto_wrap"]
    stays_offloaded = change.offload is None and training.offload == "all"
    if change.offload or stays_offloaded:
        words.append("offload")
    return " ".join(words)


def _in_trainers_config(writer: Writer, keys: dict[str, Any]) -> list[Line]:
    config = writer.training.arguments.get("fsdp_config")
    if not config:
        return [Line("new file", NEW_CONFIG_FILE, keys), _argument(writer, "fsdp_config", NEW_CONFIG_FILE)]
    is_file = isinstance(config, str) and not config.startswith("{")
    where = config if is_file else "fsdp_config"
    return [Line("json key", key, value, where) for key, value in keys.items()]


def _argument(writer: Writer, name: str, value: str) -> Line:
    return writer.argument(name, value) or writer.in_prose(name, value)
