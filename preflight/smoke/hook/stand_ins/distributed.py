"""Puts gloo in NCCL's place. DDP and FSDP stay real on it, so a collective that one rank enters alone still hangs."""

from __future__ import annotations

import contextlib
import math
import sys
from typing import Any

from ..patching import after_import
from ..plan import PLAN
from .common import answer, drop_arguments, edit_arguments, stand_in_for


def install() -> None:
    # Each is patched where it is defined, before its package copies the name.
    after_import("torch.distributed.distributed_c10d", _patch_groups)
    after_import("torch.distributed.device_mesh", _patch_meshes)
    after_import("torch.nn.parallel.distributed", _patch_ddp)
    after_import("torch.distributed.fsdp.fully_sharded_data_parallel", _patch_fsdp1)
    after_import("torch.distributed.fsdp._init_utils", _allow_syncing_on_cpu)
    after_import("torch.distributed.fsdp._flat_param", _patch_offloading)
    after_import("torch.distributed.fsdp._fully_shard._fsdp_api", _patch_fsdp2)
    after_import("torch.distributed._composable.fsdp._fsdp_api", _patch_fsdp2)  # before torch 2.6


def use_gloo(arguments: dict[str, Any]) -> None:
    if "nccl" in str(arguments.get("backend") or "nccl").lower():
        stand_in_for("NCCL")
        arguments["backend"] = "gloo"
        arguments.pop("pg_options", None)
    arguments.pop("device_id", None)


def _use_gloo_if_named(arguments: dict[str, Any]) -> None:
    if arguments.get("backend"):
        use_gloo(arguments)
    arguments.pop("device_id", None)


def _patch_groups(module: Any) -> None:
    edit_arguments(module, "init_process_group", use_gloo)
    edit_arguments(module, "new_group", _use_gloo_if_named)
    drop_arguments(module, "barrier", "device_ids")


def _patch_meshes(module: Any) -> None:
    edit_arguments(module, "init_device_mesh", _fit_mesh)
    edit_arguments(module.DeviceMesh, "__init__", _mesh_on_cpu)


def _mesh_on_cpu(arguments: dict[str, Any]) -> None:
    if arguments["device_type"] == "cuda":
        stand_in_for("NCCL")
        arguments["device_type"] = "cpu"


def _fit_mesh(arguments: dict[str, Any]) -> None:
    """Give this run's ranks to the longest side of a mesh that was laid out for the real job's."""
    _mesh_on_cpu(arguments)
    shape = list(arguments["mesh_shape"])
    if math.prod(shape) == PLAN.job_ranks != PLAN.ranks:
        stand_in_for(f"a device mesh of {PLAN.job_ranks} ranks")
        fitted = [1 for _ in shape]
        fitted[shape.index(max(shape))] = PLAN.ranks
        arguments["mesh_shape"] = tuple(fitted)


def _patch_ddp(module: Any) -> None:
    drop_arguments(module.DistributedDataParallel, "__init__", "device_ids", "output_device")


def _patch_fsdp1(module: Any) -> None:
    edit_arguments(module.FullyShardedDataParallel, "__init__", _shard_on_cpu)


def _allow_syncing_on_cpu(module: Any) -> None:
    answer(module, "_check_module_states_for_sync_module_states", None)


def _patch_offloading(module: Any) -> None:
    """FSDP moves gathered weights to the CPU and frees the original, which here is the same memory."""
    answer(module.FlatParamHandle, "to_cpu", contextlib.nullcontext())


def _shard_on_cpu(arguments: dict[str, Any]) -> None:
    stand_in_for("CUDA")
    if arguments.pop("mixed_precision", None):
        stand_in_for("FSDP's mixed precision")
    arguments.pop("cpu_offload", None)
    arguments["device_id"] = sys.modules["torch"].device("cpu")


def _patch_fsdp2(module: Any) -> None:
    precisions = ("param_dtype", "reduce_dtype", "output_dtype")
    drop_arguments(module.MixedPrecisionPolicy, "__init__", *precisions, what="FSDP's mixed precision")
    edit_arguments(module.CPUOffloadPolicy, "__init__", lambda arguments: arguments.update(pin_memory=False))
