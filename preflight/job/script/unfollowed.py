"""What code that the reader doesn't follow gets hold of, and so may change."""

from collections.abc import Iterable
from typing import Any

from preflight.job.script.evidence import ScriptEvidence
from preflight.job.script.flow import LibraryCall
from preflight.job.script.values import UNKNOWN, Class, LibraryObject

# Attributes of a model that hold none of its modules.
DESCRIPTIONS = {"config", "generation_config", "peft_config", "device", "dtype", "name_or_path", "shape"}
DESCRIPTIONS |= {"hf_device_map"}
# Methods of a model that change nothing of its size, or whose effect `loading` reads.
KNOWN_METHODS = {
    *("to", "cuda", "cpu", "half", "bfloat16", "float", "to_empty", "train", "eval", "compile", "requires_grad_"),
    *("forward", "generate", "backward", "step", "zero_grad", "no_sync", "clip_grad_norm_", "from_pretrained"),
    *("parameters", "modules", "children", "buffers", "state_dict", "load_state_dict", "num_parameters"),
    *("tie_weights", "resize_token_embeddings", "enable_input_require_grads", "push_to_hub", "add_model_tags"),
    *("add_adapter", "load_adapter", "set_adapter", "merge_and_unload", "load_checkpoint", "size", "numel"),
}
KNOWN_PREFIXES = ("get_", "named_", "save_", "print_", "register_", "is_")
# Functions of familiar libraries that move or shrink a model in ways that are not read.
RESHAPERS = ("dispatch_model", "cpu_offload", "disk_offload", "load_checkpoint_and_dispatch", "load_and_quantize_model")


def is_part(value: Any, model: LibraryObject) -> bool:
    """Whether it is the model or one of its modules."""
    if not isinstance(value, LibraryObject) or model is UNKNOWN:
        return False
    if value is model:
        return True
    if not value.name.startswith(model.name + "."):
        return False
    path = value.name.removeprefix(model.name)
    return "()" not in path and DESCRIPTIONS.isdisjoint(path.split("."))


def changer_of_model(evidence: ScriptEvidence, load: LibraryCall) -> str | None:
    """Where code that was not followed first gets the model, if that is before it trains."""
    if _has_own_class(evidence, load):
        return load.where
    holders = [trainer.result for trainer in evidence.trainers]
    for call in evidence.calls[: evidence.reader.calls_before_training]:
        if any(is_part(value, load.result) or value in holders for value in call.exposed):
            return call.where
        if _is_unknown_method(call, load.result):
            return call.where
        if call.name in RESHAPERS and _holds_part(call.possible_arguments(), load.result):
            return call.where
    return None


def _holds_part(values: Iterable[Any], model: LibraryObject) -> bool:
    return any(is_part(value, model) for value in values)


def _is_unknown_method(call: LibraryCall, model: LibraryObject) -> bool:
    if not is_part(call.target.owner, model) or call.target is model:
        return False
    known = call.name in KNOWN_METHODS or call.name.startswith(KNOWN_PREFIXES) or "checkpointing" in call.name
    return not known


def _has_own_class(evidence: ScriptEvidence, load: LibraryCall) -> bool:
    """Whether from_pretrained may run a constructor of the script's own."""
    owner = load.target.owner
    if isinstance(owner, Class):
        return any("__init__" in cls.members for cls in owner.mro)
    return any(
        call.library == "transformers" and "AutoModel" in call.target.name for call in evidence.named("register")
    )
