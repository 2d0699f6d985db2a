"""The Trainers of transformers and TRL: their arguments' defaults, their hooks, and TRL's helpers."""

from typing import Any

from preflight.job import vocabulary
from preflight.job.script.flow import LibraryCall, choose
from preflight.job.script.interpreter import Interpreter
from preflight.job.script.values import (
    ABSENT,
    MORE,
    UNKNOWN,
    Class,
    LibraryObject,
    Method,
    either,
    fold_constant,
    short_name,
    truth,
)
from preflight.knowledge import versions

OVERRIDDEN_METHODS = ("compute_loss", "training_step", "_save_checkpoint")
TRL_CHANGES_DEFAULT = ("bf16", "gradient_checkpointing", "learning_rate")
# The keywords that TRL's helpers pass, each with the field of ModelConfig that it comes from.
LORA_FIELDS = {"r": "lora_r", "target_modules": "lora_target_modules"}
QUANTIZATION_FIELDS = {
    "bnb_4bit_use_double_quant": "use_bnb_nested_quant",
    "load_in_4bit": "load_in_4bit",
    "load_in_8bit": "load_in_8bit",
}


def is_arguments(value: Any) -> bool:
    """Whether it is TrainingArguments, or one of TRL's configs built on it."""
    if not isinstance(value, LibraryObject):
        return False
    if value.library == "trl" and value.short_name.endswith("Config"):
        return value.short_name not in ("ModelConfig", "DatasetMixtureConfig")
    return value.short_name.endswith("TrainingArguments")


def handle_call(reader: Interpreter, call: LibraryCall) -> Any:
    if call.name.endswith("Trainer"):
        call.result.attrs |= {"model": call.get("model", 0), "args": call.get("args", 1)}
    elif call.name == "train" and short_name(call.target.owner).endswith("Trainer"):
        _train(reader, call.target.owner)
        return UNKNOWN
    elif call.name == "get_peft_config":
        wanted = reader.attribute(_model_config(call), "use_peft")
        return _make_config(reader, call, "peft.LoraConfig", wanted, LORA_FIELDS)
    elif call.name == "get_quantization_config":
        four_bits = reader.attribute(_model_config(call), "load_in_4bit")
        eight_bits = reader.attribute(_model_config(call), "load_in_8bit")
        wanted = fold_constant(lambda four, eight: bool(four or eight), four_bits, eight_bits)
        return _make_config(reader, call, "transformers.BitsAndBytesConfig", wanted, QUANTIZATION_FIELDS)
    elif call.name == "get_kbit_device_map":
        return {"": reader.local_rank}
    return ABSENT


def handle_attribute(reader: Interpreter, owner: LibraryObject, name: str) -> Any:
    """The library's default for a field that was surely not given."""
    if MORE in owner.attrs or not owner.is_instance:
        return ABSENT
    if owner.library == "trl" and owner.short_name == "ModelConfig":
        return _model_config_default(reader, name)
    if not is_arguments(owner) or name == "do_eval":
        return ABSENT
    if owner.library != "transformers" and name in TRL_CHANGES_DEFAULT:
        return ABSENT
    if name == "fsdp":
        return either([], None)
    return vocabulary.TRAINER_DEFAULTS.get(name, ABSENT)


def _model_config_default(reader: Interpreter, name: str) -> Any:
    if name == "dtype":
        trl = reader.modules.version("trl")
        if trl is None:
            return ABSENT
        if versions.TRL_LOADS_FP32.holds_for(trl):
            return "float32"
    return vocabulary.TRL_MODEL_DEFAULTS.get(name, ABSENT)


def _model_config(call: LibraryCall) -> Any:
    """The ModelConfig that one of TRL's helpers is given."""
    if call.library == "trl" and call.args:
        return call.args[0]
    return UNKNOWN


def _make_config(reader: Interpreter, call: LibraryCall, cls: str, wanted: Any, fields: dict[str, str]) -> Any:
    """Build PEFT's or bitsandbytes' config from TRL's ModelConfig; None where that doesn't ask for one."""
    keywords = {keyword: reader.attribute(_model_config(call), field) for keyword, field in fields.items()}
    config = None
    if truth(wanted) is not False:
        config = reader.call(LibraryObject(cls), [], keywords, call.where)
    return choose(wanted, config, None)


def _train(reader: Interpreter, trainer: LibraryObject) -> None:
    """Follow what a Trainer calls: its own overridden methods, and its callbacks."""
    if reader.reach.certain and reader.calls_before_training is None:
        reader.calls_before_training = len(reader.calls)
    known = {name: trainer.attrs[name] for name in ("model", "args") if name in trainer.attrs}
    for holder in (trainer, *_callbacks(reader, trainer)):
        if isinstance(holder, Class):
            holder = reader.instance(holder, [], {}, "")
        if isinstance(holder, LibraryObject) and holder.cls:
            _call_hooks(reader, holder, holder.cls, known)


def _callbacks(reader: Interpreter, trainer: LibraryObject) -> list[Any]:
    callbacks = []
    given = trainer.attrs.get("callbacks")
    if isinstance(given, list):
        callbacks += given
    for call in reader.calls:
        if call.name == "add_callback":
            callbacks += call.args
    return callbacks


def _call_hooks(reader: Interpreter, holder: LibraryObject, cls: Class, known: dict[str, Any]) -> None:
    for name in cls.members:
        if name.startswith("on_") or name in OVERRIDDEN_METHODS:
            method = reader.attribute(holder, name)
            if isinstance(method, Method):
                reader.call_back(method, known)
