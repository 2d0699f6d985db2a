"""Records what the script asks for, before any other part of the hook changes it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from . import events, frames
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
    "auto_find_batch_size",
    "use_liger_kernel",
    "fsdp",
    "deepspeed",
)
CASTS = {"half": "float16", "bfloat16": "bfloat16", "float": "float32", "to": None}  # the last is told by an argument
ASKING_FOR_MORE = ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED")
_told: set[str] = set()


def install() -> None:
    after_import("transformers.modeling_utils", lambda module: wrap(module.PreTrainedModel, "from_pretrained", _load))
    after_import(
        "transformers.training_args", lambda module: wrap(module.TrainingArguments, "__post_init__", _arguments)
    )
    after_import("torch.nn.modules.module", _patch_casts)
    _watch("torch.nn.parallel.distributed", "DistributedDataParallel.__init__", _ddp)
    _watch("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel.__init__", _fsdp)
    _watch("torch.distributed.fsdp", "fully_shard", _fully_shard)
    _watch("deepspeed", "initialize", _deepspeed)
    _watch("torch.optim.optimizer", "Optimizer.__init__", _optimizer)
    _watch("torch.utils.checkpoint", "checkpoint", _checkpoint)


def _watch(module: str, function: str, note: Callable[..., None]) -> None:
    """Have `note` called with a function's arguments, before that is."""
    owner, _, name = function.rpartition(".")

    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with guarded(f"watching {function}"):
            note(*args, **kwargs)
        return original(*args, **kwargs)

    after_import(module, lambda loaded: wrap(getattr(loaded, owner) if owner else loaded, name, wrapper))


def _ddp(*args: Any, **kwargs: Any) -> None:
    events.record("ddp", asked_for_more=any(os.environ.get(name, "").lower() == "true" for name in ASKING_FOR_MORE))


def _fsdp(*args: Any, **kwargs: Any) -> None:
    if not _is_inside("_auto_wrap"):  # which makes the inner units
        events.record(
            "fsdp",
            version=1,
            sharding=getattr(kwargs.get("sharding_strategy"), "name", None),
            has_policy=kwargs.get("auto_wrap_policy") is not None,
            offloads=bool(getattr(kwargs.get("cpu_offload"), "offload_params", False)),
        )


def _fully_shard(*args: Any, **kwargs: Any) -> None:
    sharding = "HYBRID_SHARD" if getattr(kwargs.get("mesh"), "ndim", 1) > 1 else None
    offloads = type(kwargs.get("offload_policy")).__name__ == "CPUOffloadPolicy"
    events.record("fsdp", version=2, sharding=sharding, has_policy=False, offloads=offloads)


def _deepspeed(*args: Any, **kwargs: Any) -> None:
    config = kwargs.get("config") or kwargs.get("config_params")
    zero = config.get("zero_optimization") if isinstance(config, dict) else None
    if not isinstance(zero, dict):
        zero = {}
    offload = "none"
    for section, extent in (("offload_optimizer", "optimizer"), ("offload_param", "all")):
        if (zero.get(section) or {}).get("device") in ("cpu", "nvme"):
            offload = extent
    events.record("deepspeed", stage=zero.get("stage"), offload=offload)


def _optimizer(optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    events.record("optimizer-class", name=f"{type(optimizer).__module__}.{type(optimizer).__name__}")


def _checkpoint(*args: Any, **kwargs: Any) -> None:
    if "checkpointed" not in _told:
        _told.add("checkpointed")
        events.record("checkpointed")


def _patch_casts(module: Any) -> None:
    for name in CASTS:
        wrap(module.Module, name, _cast)


def _cast(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a change of a model's dtype, and whether the user's own code asks for it."""
    with guarded("watching a cast"):
        torch = sys.modules["torch"]
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype)]
        dtype = given[0] if given else CASTS.get(original.__name__)
        if dtype and _model_name(module) is not None and not _is_inside("from_pretrained"):
            callers = frames.outward(sys._getframe())
            owners = [frames.owner(frame.f_code.co_filename) for frame in callers if frame.f_code.co_name not in CASTS]
            events.record("cast", dtype=dtype, by_user=next(each for each in owners if each != "hook") == "user")
    return original(module, *args, **kwargs)


def _is_inside(function: str) -> bool:
    return any(frame.f_code.co_name == function for frame in frames.outward(sys._getframe()))


def _model_name(module: Any) -> str | None:
    """Name the transformers model that a module is or wraps, if there is one."""
    for each in module.modules():
        name = getattr(vars(each).get("config"), "_name_or_path", None)
        if name is not None:
            return str(name)
    return None


def _load(original: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
    name = args[0] if args else kwargs.get("pretrained_model_name_or_path")
    quantization = kwargs.get("quantization_config")
    bits = None
    for width in (8, 4):
        if kwargs.get(f"load_in_{width}bit") or getattr(quantization, f"load_in_{width}bit", False):
            bits = width
    events.record(
        "load",
        name=name,
        folder=os.path.realpath(name) if name and os.path.isdir(name) else None,
        dtype=kwargs.get("dtype") or kwargs.get("torch_dtype"),
        attention=kwargs.get("attn_implementation"),
        bits=bits,
    )
    return original(cls, *args, **kwargs)


def _arguments(original: Callable[..., None], arguments: Any) -> None:
    events.record("arguments", **{name: getattr(arguments, name, None) for name in ARGUMENTS})
    original(arguments)


def record_trained(module: Any) -> None:
    """Record what is trained of the model that gets the first batch to learn from."""
    if "trained" in _told:
        return
    _told.add("trained")
    with guarded("describing the model"):
        parameters = list(module.parameters())
        counts = [getattr(parameter, "ds_numel", parameter.numel()) for parameter in parameters]
        adapters = {name: each for name, each in module.named_modules() if getattr(each, "lora_A", None)}
        events.record(
            "trained",
            name=_model_name(module),
            parameters=sum(counts),
            trainable=sum(counts[at] for at, parameter in enumerate(parameters) if parameter.requires_grad),
            lora_targets=sorted({name.rpartition(".")[2] for name in adapters}),
            lora_rank=max((max(each.r.values()) for each in adapters.values()), default=None),
            checkpointing=any(getattr(each, "gradient_checkpointing", False) is True for each in module.modules()),
        )
