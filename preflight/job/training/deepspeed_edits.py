"""Writes a change to the config that `deepspeed.py` reads, wherever this job keeps it."""

from typing import Any

from preflight.core.edits import Line
from preflight.job.training.writer import Writer

NEW_CONFIG_FILE = "zero{stage}-lean.json"
# accelerate's names for the keys of a config that it builds itself.
ACCELERATE_NAMES = {
    "zero_optimization.stage": "zero_stage",
    "zero_optimization.offload_optimizer.device": "offload_optimizer_device",
    "zero_optimization.offload_param.device": "offload_param_device",
    "zero_optimization.stage3_gather_16bit_weights_on_model_save": "zero3_save_16bit_model",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "gradient_clipping",
}
OFFLOADED_SECTIONS = {"none": (), "optimizer": ("offload_optimizer",), "all": ("offload_optimizer", "offload_param")}


def write(writer: Writer, strategy: str | None, offload: str | None) -> list[Line]:
    """The lines that set ZeRO's stage, its offload, or both."""
    training = writer.training
    new_strategy, new_offload = strategy or training.strategy, offload or training.offload
    if new_strategy == "ddp":
        return [writer.in_own_way("train without sharding")]
    has_file = bool(training.deepspeed and training.deepspeed.path)
    preset = writer.preset("zero", (new_strategy, new_offload))
    if preset and not has_file:
        return preset
    stage = int(new_strategy.removeprefix("zero"))
    if training.deepspeed is None:
        return _start(writer, stage, offload or "none")
    lines = []
    if strategy:
        lines.append(write_key(writer, "zero_optimization.stage", stage))
    before, after = OFFLOADED_SECTIONS[training.offload], OFFLOADED_SECTIONS[new_offload]
    for section in OFFLOADED_SECTIONS["all"]:
        if (section in before) != (section in after):
            lines.append(_offload(writer, section, "cpu" if section in after else "none"))
    return lines


def write_key(writer: Writer, key: str, value: Any) -> Line:
    """The line that sets one dotted key of the config."""
    used = writer.training.deepspeed
    if used and used.path:
        return Line("json key", key, value, used.path.name, str(used.path))
    if _built_by_accelerate(writer):
        line = writer.accelerate(ACCELERATE_NAMES[key], value) if key in ACCELERATE_NAMES else None
        return line or writer.in_prose(f"DeepSpeed's {key}", value)
    if writer.framework:  # it builds the config, or ships it
        return writer.in_prose(f"DeepSpeed's {key}", value)
    return Line("json key", key, value, "the DeepSpeed config")


def _built_by_accelerate(writer: Writer) -> bool:
    used = writer.training.deepspeed
    return bool(used and not used.path and used.reader == "accelerate" and writer.job and writer.job.accelerate)


def _offload(writer: Writer, section: str, device: str) -> Line:
    if _built_by_accelerate(writer):
        return write_key(writer, f"zero_optimization.{section}.device", device)
    return write_key(writer, f"zero_optimization.{section}", {"device": device})


def _start(writer: Writer, stage: int, offload: str) -> list[Line]:
    """Give a config to a job that has none. Only a Trainer takes one with no change to its code."""
    file = NEW_CONFIG_FILE.format(stage=stage)
    argument = writer.argument("deepspeed", file)
    if argument is None:
        return [writer.in_own_way(f"train with DeepSpeed's ZeRO-{stage}")]
    zero: dict[str, Any] = {"stage": stage}
    if stage == 3:
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    for section in OFFLOADED_SECTIONS[offload]:
        zero[section] = {"device": "cpu"}
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "fp16": {"enabled": "auto"},
        "bf16": {"enabled": "auto"},
        "zero_optimization": zero,
    }
    lines = [Line("new file", file, config), argument]
    if writer.training.strategy == "fsdp":
        by_trainer = writer.argument("fsdp", None) if writer.training.arguments.get("fsdp") else None
        lines.append(by_trainer or writer.in_own_way("turn FSDP off"))
    return lines
