"""Makes accelerate and transformers' Trainer treat CPU ranks as they would GPUs."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from ..patching import after_import, wrap
from .common import answer, stand_in_for

GPU_OPTIMIZERS = ("8bit", "4bit", "bnb", "paged", "apex", "lion_32bit", "ademamix")


def install() -> None:
    after_import("accelerate.state", _patch_state)
    after_import("accelerate.utils.dataclasses", _patch_plugins)
    after_import("transformers.utils.import_utils", _patch_abilities)
    after_import("transformers.training_args", _patch_arguments)
    after_import("transformers.trainer", _patch_trainer)


def _patch_state(module: Any) -> None:
    def choose_backend(original: Callable[..., Any], state: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        """Only as MULTI_GPU does accelerate engage FSDP and DeepSpeed."""
        if cpu or int(os.environ.get("LOCAL_RANK", "-1")) < 0:
            return original(state, cpu, *args, **kwargs)
        stand_in_for("NCCL")
        return "gloo", module.DistributedType.MULTI_GPU

    def begin(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if "nccl" in str(kwargs.get("backend")):
            kwargs["backend"] = None
        original(*args, **kwargs)

    wrap(module.PartialState, "_prepare_backend", choose_backend)
    wrap(module.PartialState, "__init__", begin)


def _patch_plugins(module: Any) -> None:
    """The FSDP plugin insists on a GPU to make parameters on. The one that it then names becomes the CPU."""
    answer(module, "is_cuda_available", True)
    answer(module, "get_torch_accelerator_backend", ("cuda", sys.modules["torch"].cuda))


def _patch_abilities(module: Any) -> None:
    answer(module, "is_torch_bf16_gpu_available", True)
    answer(module, "is_torch_tf32_available", True)


def _patch_arguments(module: Any) -> None:
    wrap(module.TrainingArguments, "__post_init__", _finish_arguments)


def _finish_arguments(original: Callable[..., Any], arguments: Any) -> None:
    original(arguments)
    for precision in ("bf16", "fp16", "tf32"):
        if getattr(arguments, precision, False):
            stand_in_for(f"{precision} arithmetic")
    if getattr(arguments, "use_liger_kernel", False):
        stand_in_for("Liger's kernels")
        arguments.use_liger_kernel = False


def _patch_trainer(module: Any) -> None:
    wrap(module.Trainer, "get_optimizer_cls_and_kwargs", _choose_optimizer)


def _choose_optimizer(original: Callable[..., Any], args: Any, *others: Any, **kwargs: Any) -> Any:
    name = getattr(args.optim, "value", args.optim)
    if not any(word in name for word in GPU_OPTIMIZERS):
        return original(args, *others, **kwargs)
    stand_in_for(f"the optimizer {name}")
    return sys.modules["torch"].optim.AdamW, {"lr": args.learning_rate}
