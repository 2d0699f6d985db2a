"""Runs DeepSpeed on its CPU accelerator, in 32 bits, with fewer ranks, and without compiling anything."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from ..patching import after_import, wrap
from ..plan import PLAN
from .common import answer, stand_in_for
from .kernels import replace_optimizers

COMPILED_OPTIMIZERS = (
    *("adam.cpu_adam", "adam.fused_adam", "adagrad.cpu_adagrad"),
    *("lamb.fused_lamb", "lion.cpu_lion", "lion.fused_lion"),
)
PRECISIONS = {"fp16": "fp16", "bf16": "bf16", "bfloat16": "bf16"}


def install() -> None:
    for name in COMPILED_OPTIMIZERS:
        after_import(f"deepspeed.ops.{name}", replace_optimizers)
    after_import("deepspeed.comm.torch", lambda module: answer(module, "build_shm_op", None))
    after_import("deepspeed.ops.op_builder.builder", lambda module: wrap(module.OpBuilder, "jit_load", _refuse))
    after_import("deepspeed.accelerator.cpu_accelerator", _patch_accelerator)
    after_import("deepspeed.launcher.runner", lambda module: wrap(module, "parse_inclusion_exclusion", _choose_slots))
    after_import("deepspeed.runtime.config", _patch_config)
    after_import("transformers.integrations.deepspeed", _patch_trainer_config)


def _refuse(original: Callable[..., Any], builder: Any, *args: Any, **kwargs: Any) -> None:
    stand_in_for(f"DeepSpeed's {builder.name}")
    raise RuntimeError(f"DeepSpeed's {builder.name} must be compiled, and the smoke run has no stand-in for it")


def _choose_slots(original: Callable[..., Any], pool: dict[str, int], *args: Any, **kwargs: Any) -> Any:
    """Give the launcher a slot for each rank of this run. `--include` and `--exclude` name GPUs that aren't here."""
    return {next(iter(pool)): list(range(PLAN.ranks))}


def _patch_accelerator(module: Any) -> None:
    answer(module.CPU_Accelerator, "communication_backend_name", "gloo")
    answer(module.CPU_Accelerator, "is_fp16_supported", True)
    wrap(module.CPU_Accelerator, "pin_memory", lambda original, accelerator, tensor, *args, **kwargs: tensor)


def _patch_config(module: Any) -> None:
    wrap(module.DeepSpeedConfig, "_initialize_params", _read_settings)
    wrap(module.DeepSpeedConfig, "_configure_train_batch_size", _settle_batch)


def _read_settings(original: Callable[..., Any], config: Any, settings: dict[str, Any]) -> None:
    """Have the job's own settings validated, then use ones that suit a CPU."""
    original(config, settings)
    settings = copy.deepcopy(settings)
    for section, precision in PRECISIONS.items():
        if (settings.pop(section, None) or {}).get("enabled"):
            stand_in_for(f"{precision} arithmetic")
    for name in ("communication_data_type", "data_types", "torch_autocast"):
        settings.pop(name, None)
    zero = settings.get("zero_optimization")
    if isinstance(zero, dict):
        _shrink_buffers(zero)
    original(config, settings)


def _shrink_buffers(zero: dict[str, Any]) -> None:
    """ZeRO's buckets take gigabytes whatever the model's size."""
    zero.update(reduce_bucket_size=2**22, allgather_bucket_size=2**22, overlap_comm=False)
    for name in ("offload_optimizer", "offload_param"):
        offload = zero.get(name) or {}
        if offload.get("device") == "nvme":
            stand_in_for("offloading to NVMe")
        if offload.get("device") in ("cpu", "nvme"):
            zero[name] = {"device": "cpu", "pin_memory": False}


def _settle_batch(original: Callable[..., Any], config: Any) -> None:
    """Accept batch sizes that add up on the real job's ranks, or on this run's, from which a script may derive them."""
    ranks = config.world_size
    given = (config.train_batch_size, config.train_micro_batch_size_per_gpu, config.gradient_accumulation_steps)
    if PLAN.job_ranks is None and given[1]:
        config.train_batch_size = None
    try:
        config.world_size = ranks * (PLAN.job_ranks or PLAN.ranks) // PLAN.ranks
        original(config)
    except AssertionError as error:
        config.world_size = ranks
        config.train_batch_size, config.train_micro_batch_size_per_gpu, config.gradient_accumulation_steps = given
        try:
            original(config)
        except AssertionError:
            raise error from None
    config.world_size = ranks
    config.train_batch_size = config.train_micro_batch_size_per_gpu * config.gradient_accumulation_steps * ranks


def _patch_trainer_config(module: Any) -> None:
    wrap(module.HfTrainerDeepSpeedConfig, "fill_match", _match_batch)


def _match_batch(original: Callable[..., Any], config: Any, key: str, value: Any, *args: Any, **kwargs: Any) -> Any:
    """The Trainer compares a written `train_batch_size` with its own, which counts this run's ranks."""
    written = config.get_value(key)
    if key == "train_batch_size" and isinstance(written, int) and written != value:
        value = value * PLAN.job_ranks // PLAN.ranks if PLAN.job_ranks else written
    return original(config, key, value, *args, **kwargs)
