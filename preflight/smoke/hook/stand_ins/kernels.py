"""Puts plain torch in the place of GPU kernels: flash attention, bitsandbytes, Liger and fused optimizers."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from ..patching import after_import, wrap
from ..plan import PLAN
from .common import answer, drop_arguments, stand_in_for

LINEAR_CLASSES = {4: "Linear4bit", 8: "Linear8bitLt"}


def install() -> None:
    after_import("torch", _patch_torch)
    after_import("transformers.utils.quantization_config", _patch_quantisation_config)
    after_import("transformers.modeling_utils", lambda module: wrap(module.PreTrainedModel, "num_parameters", _count))
    after_import("peft.import_utils", _hide_bitsandbytes)
    after_import("bitsandbytes.nn", _patch_quantised_layers)
    for name in ("bitsandbytes.optim", "apex.optimizers"):
        after_import(name, replace_optimizers)
    after_import("liger_kernel.transformers.monkey_patch", _patch_liger)


def replace_loading_keywords(kwargs: dict[str, Any]) -> int | None:
    """Take what needs a GPU out of `from_pretrained`'s keywords. Return the bits that bitsandbytes was to keep."""
    if PLAN.device != "cpu":
        return None
    for name in ("dtype", "torch_dtype"):
        kwargs.pop(name, None)
    kwargs[_dtype_keyword()] = sys.modules["torch"].float32
    if kwargs.pop("device_map", None) not in (None, "cpu"):
        stand_in_for("CUDA")
    kwargs.pop("max_memory", None)
    if kwargs.pop("use_kernels", None):
        stand_in_for("kernels from the Hub")
    if kwargs.pop("use_flash_attention_2", None):
        stand_in_for("flash attention")
    if _needs_gpu(kwargs.get("attn_implementation")):
        kwargs["attn_implementation"] = None
    quantisation = kwargs.pop("quantization_config", None)
    flags = {flag: kwargs.pop(flag, None) for flag in ("load_in_4bit", "load_in_8bit")}
    if quantisation is None:
        return stored_bits(flags)
    stand_in_for("quantisation")
    return stored_bits(quantisation if isinstance(quantisation, dict) else quantisation.to_dict())


def _dtype_keyword() -> str:
    is_renamed = int(sys.modules["transformers"].__version__.split(".")[0]) >= 5
    return "dtype" if is_renamed else "torch_dtype"


def replace_attention_in(config: Any) -> None:
    """Let transformers choose the attention, if a config names one that needs a GPU."""
    if PLAN.device == "cpu" and _needs_gpu(getattr(config, "_attn_implementation", None)):
        config._attn_implementation = None


def _needs_gpu(attention: Any) -> bool:
    """Whether an attention is a known GPU kernel, which is recorded. A misspelt one is left to fail."""
    names = attention.values() if isinstance(attention, dict) else [attention]
    for name in map(str, names):
        if name == "flex_attention":
            stand_in_for("flex attention")
            return True
        if name[:-1] == "flash_attention_" or "/" in name:
            stand_in_for("flash attention")
            return True
    return False


def stored_bits(quantisation: dict[str, Any] | None) -> int | None:
    """The bits for each weight, if these settings are bitsandbytes'."""
    for bits in LINEAR_CLASSES:
        if (quantisation or {}).get(f"load_in_{bits}bit"):
            return bits
    return None


def mark_quantised(model: Any, bits: int | None) -> None:
    """Give a model the marks by which scripts and PEFT tell that bitsandbytes has quantised it."""
    if PLAN.device != "cpu" or not bits:
        return
    stand_in_for("quantisation")
    setattr(model, f"is_loaded_in_{bits}bit", True)
    head = model.get_output_embeddings()
    for module in model.modules():
        if type(module) is sys.modules["torch"].nn.Linear and module is not head:
            module._preflight_bits = bits
            module.weight.requires_grad_(False)


def _count(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Count a marked model's parameters as the plain ones that they are."""
    is_marked = vars(model).pop("is_loaded_in_4bit", False)
    try:
        return original(model, *args, **kwargs)
    finally:
        if is_marked:
            model.is_loaded_in_4bit = True


def _patch_quantised_layers(module: Any) -> None:
    """Scripts find LoRA's targets with `isinstance(layer, bnb.nn.Linear4bit)`."""
    for bits, name in LINEAR_CLASSES.items():
        setattr(module, name, _class_that_claims_marked_layers(getattr(module, name), bits))


def _class_that_claims_marked_layers(real: Any, bits: int) -> Any:
    class Claiming(type):
        def __instancecheck__(cls, layer: Any) -> bool:
            return getattr(layer, "_preflight_bits", None) == bits or isinstance(layer, real)

    return Claiming(real.__name__, (real,), {"__module__": real.__module__})


def _hide_bitsandbytes(module: Any) -> None:
    answer(module, "is_bnb_available", False)
    answer(module, "is_bnb_4bit_available", False)


def _patch_quantisation_config(module: Any) -> None:
    def validate(original: Callable[..., Any], config: Any) -> None:
        with contextlib.suppress(ModuleNotFoundError):  # it asks for the version of bitsandbytes
            original(config)

    wrap(module.BitsAndBytesConfig, "post_init", validate)


def replace_optimizers(module: Any) -> None:
    """Replace each optimizer that a module offers with one of the same name, which is torch's AdamW."""
    optim = sys.modules["torch"].optim
    for name, value in list(vars(module).items()):
        if inspect.isclass(value) and issubclass(value, optim.Optimizer) and not value.__module__.startswith("torch."):
            setattr(module, name, _plain_optimizer(optim, value))


def _plain_optimizer(optim: Any, real: Any) -> Any:
    class Plain(optim.AdamW):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            stand_in_for(f"the optimizer {real.__name__}")
            given = inspect.signature(real).bind(*args, **kwargs).arguments
            groups = next(iter(given.values()))
            super().__init__(groups, **{name: given[name] for name in ("lr", "weight_decay") if name in given})

        def __getattr__(self, name: str) -> Any:  # an error raised here is blamed on the hook, not on the job
            raise AttributeError(f"the stand-in for {real.__name__} has no attribute {name!r}")

    for name in dir(real):
        if name.endswith("_supported"):  # ZeRO asks its own optimizers for faster ways
            setattr(Plain, name, lambda optimizer: False)
    Plain.__name__ = Plain.__qualname__ = real.__name__
    return Plain


def _patch_torch(torch: Any) -> None:
    for name in ("Adam", "AdamW", "SGD", "Adagrad"):
        drop_arguments(getattr(torch.optim, name), "__init__", "capturable")
    wrap(torch, "compile", _compile)


def _compile(original: Callable[..., Any], model: Any = None, **options: Any) -> Any:
    """Wrap a model as `torch.compile` does, with its `_orig_mod`. TORCHDYNAMO_DISABLE prevents the compiling."""
    torch = sys.modules["torch"]
    result = original(model, **options)
    if not isinstance(model, torch.nn.Module):
        return result
    stand_in_for("torch.compile")
    return torch._dynamo.disable(model)


def _patch_liger(module: Any) -> None:
    for name in list(vars(module)):
        if name.lstrip("_").startswith("apply_liger_kernel"):
            wrap(module, name, lambda *args, **kwargs: stand_in_for("Liger's kernels"))
