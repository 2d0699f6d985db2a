"""Records what the script asks for, before any other part of the hook changes it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import events
from .patching import after_import, guarded, wrap

ARGUMENTS = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "bf16",
    "fp16",
    "optim",
    "max_length",
    "max_seq_length",
    "packing",
    "report_to",
)
_told: set[int] = set()


def install() -> None:
    after_import("transformers.modeling_utils", lambda module: wrap(module.PreTrainedModel, "from_pretrained", _load))
    after_import(
        "transformers.training_args", lambda module: wrap(module.TrainingArguments, "__post_init__", _arguments)
    )


def _load(original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    name = args[0] if args else kwargs.get("pretrained_model_name_or_path")
    quantization = kwargs.get("quantization_config")
    events.record(
        "load",
        name=name,
        dtype=kwargs.get("dtype") or kwargs.get("torch_dtype"),
        attention=kwargs.get("attn_implementation"),
        four_bits=bool(kwargs.get("load_in_4bit") or getattr(quantization, "load_in_4bit", False)),
        eight_bits=bool(kwargs.get("load_in_8bit") or getattr(quantization, "load_in_8bit", False)),
    )
    return original(cls, *args, **kwargs)


def _arguments(original: Callable[..., None], arguments: Any) -> None:
    events.record("arguments", **{name: getattr(arguments, name, None) for name in ARGUMENTS})
    original(arguments)


def record_trained(module: Any) -> None:
    """Record what is trained of the model that gets the first batch to learn from."""
    if _told:
        return
    _told.add(id(module))
    with guarded("describing the model"):
        parameters = list(module.parameters())
        counts = [getattr(parameter, "ds_numel", parameter.numel()) for parameter in parameters]
        adapters = {name: each for name, each in module.named_modules() if getattr(each, "lora_A", None)}
        events.record(
            "trained",
            parameters=sum(counts),
            trainable=sum(counts[at] for at, parameter in enumerate(parameters) if parameter.requires_grad),
            lora_targets=sorted({name.rpartition(".")[2] for name in adapters}),
            lora_rank=max((max(each.r.values()) for each in adapters.values()), default=None),
            checkpointing=any(getattr(each, "gradient_checkpointing", False) is True for each in module.modules()),
        )
