"""Writes a change to the settings that `fsdp.py` reads, for whoever configures FSDP in this job."""

from preflight.core.edits import Line
from preflight.facts.training import Training
from preflight.job import vocabulary
from preflight.job.training.writer import ACCELERATE_LAUNCH, Writer

LEAN_LOAD = {"cpu_ram_efficient_loading": True, "sync_module_states": True}
FRAMEWORK_SETTINGS = ("strategy", "fsdp_offload")  # a framework with such a preset has its own way to shard
LEAN_LOAD_FILE = "fsdp-lean.json"
SHARDED = "SHARDED_STATE_DICT"
SAVE_SHARDED = "save sharded state dicts"


def write(writer: Writer, *, shard: bool, offload: str | None, lean_load: bool, sharded_saves: bool) -> list[Line]:
    """The lines that shard fully with a unit per layer, set the offload, load on one rank, or save in shards."""
    training = writer.training
    has_accelerate = bool(writer.job and writer.job.accelerate)
    by_trainer = bool(training.arguments.get("fsdp"))
    if has_accelerate and training.strategy == "fsdp" and not by_trainer:
        lines = _in_accelerate(writer, shard, offload, lean_load)
        if sharded_saves:
            lines.append(writer.accelerate("fsdp_state_dict_type", SHARDED))
    elif any(setting in FRAMEWORK_SETTINGS for setting, _ in training.dialect.presets):
        lines = _in_framework(writer, shard, offload, lean_load)
        if sharded_saves:
            lines += writer.preset("state_dict_type", "sharded") or [writer.in_own_way(SAVE_SHARDED)]
    elif writer.argument_spelling("fsdp") and (by_trainer or training.strategy != "fsdp"):
        lines = _in_trainer(writer, shard, offload, lean_load, sharded_saves)
    elif has_accelerate and not writer.framework:
        lines = _start_in_accelerate(offload)
        if sharded_saves:
            lines.append(writer.accelerate("fsdp_state_dict_type", SHARDED))
    else:
        lines = [None]
    if all(lines):
        return [line for line in lines if line]
    described = _in_prose(writer, shard, offload, lean_load)
    if sharded_saves:
        described.append(writer.in_own_way(SAVE_SHARDED))
    return described


def _in_accelerate(writer: Writer, shard: bool, offload: str | None, lean_load: bool) -> list[Line | None]:
    lines = []
    if shard:
        if writer.training.fsdp.version == 2:
            lines.append(writer.accelerate("fsdp_reshard_after_forward", True))
        else:
            lines.append(writer.accelerate("fsdp_sharding_strategy", "FULL_SHARD"))
        lines.append(writer.accelerate("fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP"))
    if offload:
        lines.append(writer.accelerate("fsdp_offload_params", offload != "none"))
    if lean_load:
        lines.append(writer.accelerate("fsdp_cpu_ram_efficient_loading", True))
    return lines


def _start_in_accelerate(offload: str | None) -> list[Line | None]:
    """The launcher loads on one rank by default."""
    flags: dict[str, object] = {"use_fsdp": True, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
    if offload == "all":
        flags["fsdp_offload_params"] = "true"
    return [ACCELERATE_LAUNCH.named(name).line(value) for name, value in flags.items()]


def _in_framework(writer: Writer, shard: bool, offload: str | None, lean_load: bool) -> list[Line | None]:
    wanted: list[tuple[str, object]] = []
    if shard:
        wanted.append(("strategy", "fsdp"))
    if offload:
        wanted.append(("fsdp_offload", offload != "none"))
    if lean_load:
        wanted.append(("cpu_ram_efficient_loading", True))
    lines: list[Line | None] = []
    for field, value in wanted:
        preset = writer.preset(field, value)
        lines += [None] if preset is None else preset
    return lines


def _in_trainer(
    writer: Writer, shard: bool, offload: str | None, lean_load: bool, sharded_saves: bool
) -> list[Line | None]:
    training = writer.training
    lines = []
    if shard or offload:
        lines.append(writer.argument("fsdp", _trainers_words(training, shard, offload or training.offload)))
    keys: dict[str, object] = {}
    if lean_load:
        keys |= LEAN_LOAD
    if sharded_saves:  # FSDP 1 takes this from a variable, and FSDP 2 from the config; a new job may get either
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


def _in_prose(writer: Writer, shard: bool, offload: str | None, lean_load: bool) -> list[Line]:
    actions = []
    if shard:
        actions.append("shard the model with FSDP")
    if offload:
        actions.append("turn FSDP's offload " + ("off" if offload == "none" else "on"))
    if lean_load:
        actions.append("load the model on one rank")
    return [writer.in_own_way(action) for action in actions]
