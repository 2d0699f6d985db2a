"""Calls that wrap a model. It stays one object through them all, so that we can tell which model is sharded."""

from typing import Any

from preflight.job.script.flow import LibraryCall
from preflight.job.script.interpreter import Interpreter
from preflight.job.script.values import (
    ABSENT,
    MORE,
    UNKNOWN,
    LibraryObject,
)

WRAPPERS = (
    "get_peft_model",
    "prepare_model_for_kbit_training",
    "prepare_model_for_int8_training",
    "inject_adapter_in_model",
    "FullyShardedDataParallel",
    "fully_shard",
    "DistributedDataParallel",
    "unwrap_model",
    "prepare_model",
)
RETURN_SELF = ("to", "cuda", "cpu", "half", "bfloat16", "float", "train", "eval", "requires_grad_", "to_empty")


def handle_call(reader: Interpreter, call: LibraryCall) -> Any:
    loads_adapter = call.library == "peft" and call.name == "from_pretrained" and "Auto" not in call.target.name
    if call.name in WRAPPERS or loads_adapter:
        return call.get(("model", "module"), 0, UNKNOWN)
    if call.library == "trl" and call.name in ("setup_chat_format", "clone_chat_template"):
        return call.get("model", 0, UNKNOWN), MORE
    if call.name == "prepare" and call.args:
        return call.args[0] if len(call.args) == 1 else tuple(call.args)
    if call.target.name == "deepspeed.initialize":
        return call.get("model", 1, UNKNOWN), UNKNOWN, UNKNOWN, UNKNOWN
    owner = call.target.owner
    if call.name in RETURN_SELF and isinstance(owner, LibraryObject) and owner.is_instance:
        return owner
    return ABSENT


def handle_attribute(reader: Interpreter, owner: LibraryObject, name: str) -> Any:
    if name in ("module", "model_wrapped") and owner.is_instance:
        return owner.attrs.get("model", owner)
    return ABSENT
