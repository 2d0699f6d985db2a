"""Lets a miniature resume from a checkpoint of the real model.

The files are opened as ever, so one that is missing or cut short fails the job. But they are mapped, not read, and a
tensor of the real model's shape is passed over.
"""

from __future__ import annotations

import collections
import glob
import inspect
import os
import time
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

from .. import events
from ..patching import after_import, wrap
from ..plan import PLAN
from . import parameters, widths

LARGE_FILE = 64 * 2**20
STARTED = time.time()


def install() -> None:
    after_import("torch", _patch_torch)
    after_import("torch.distributed.checkpoint.state_dict_loader", _patch_sharded_loader)
    after_import("accelerate.utils.fsdp_utils", _patch_fsdp)
    after_import("deepspeed.runtime.engine", lambda module: wrap(module.DeepSpeedEngine, "load_checkpoint", _load_zero))
    after_import("transformers.integrations.peft", lambda module: wrap(module.PeftAdapterMixin, "load_adapter", _adapt))


def _patch_torch(torch: Any) -> None:
    if "mmap" in inspect.signature(torch.load).parameters:
        wrap(torch, "load", _map_large_file)
    wrap(torch.nn.Module, "load_state_dict", _load_weights)
    wrap(torch.optim.Optimizer, "load_state_dict", _load_optimizer)


def _patch_sharded_loader(module: Any) -> None:
    wrap(module, "load", _load_shards)
    wrap(module, "load_state_dict", _load_shards)


def _patch_fsdp(module: Any) -> None:
    wrap(module, "load_fsdp_model", _load_fsdp)
    wrap(module, "load_fsdp_optimizer", _load_fsdp)


def _passed_over(what: str) -> None:
    events.changed("resume", f"the checkpoint's {what} were not loaded")
    events.not_tried(f"the checkpoint's {what}")


def _is_from_the_real_job(path: Any) -> bool:
    """Whether a checkpoint is older than this run, which has another model or number of ranks."""
    run_differs = events.has_changed("miniature") or PLAN.ranks != PLAN.job_ranks
    return run_differs and os.path.exists(path) and os.path.getmtime(path) < STARTED


def _map_large_file(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    path = args[0] if args else kwargs.get("f")
    if isinstance(path, (str, os.PathLike)) and zipfile.is_zipfile(path) and os.path.getsize(path) > LARGE_FILE:
        kwargs["mmap"] = True
        kwargs.pop("f", None)
        args = (os.fspath(path), *args[1:])
    return original(*args, **kwargs)


def _load_weights(original: Callable[..., Any], model: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Keep the miniature's own tensor wherever the checkpoint's would have fitted the real model."""
    if not events.has_changed("miniature") or not isinstance(state_dict, Mapping):
        return original(model, state_dict, *args, **kwargs)
    real_shapes = parameters.real_shapes(model)
    kept = collections.OrderedDict(state_dict)
    vars(kept).update(getattr(state_dict, "__dict__", {}))
    for name, ours in _own_tensors(model).items():
        shape = getattr(kept.get(name), "shape", ours.shape)
        if shape != ours.shape and real_shapes.get(id(ours), shape) == shape:
            kept[name] = ours
            _passed_over("weights")
    return original(model, kept, *args, **kwargs)


def _own_tensors(model: Any) -> dict[str, Any]:
    """A model's parameters and buffers by name. `state_dict()` would be a collective under FSDP."""
    tensors = dict(model.named_parameters(remove_duplicate=False))
    tensors.update(model.named_buffers(remove_duplicate=False))
    return tensors


def _load_optimizer(original: Callable[..., Any], optimizer: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Start the moments afresh if they are the real model's. The groups and their learning rates are loaded."""
    if events.has_changed("miniature") and not _moments_fit(optimizer, state_dict):
        state_dict = {**state_dict, "state": {}}
        _passed_over("optimizer states")
    return original(optimizer, state_dict, *args, **kwargs)


def _moments_fit(optimizer: Any, state_dict: Any) -> bool:
    ours = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    keys = [key for group in state_dict.get("param_groups", []) for key in group["params"]]
    for key, parameter in dict(zip(keys, ours)).items():
        for moment in state_dict.get("state", {}).get(key, {}).values():
            if getattr(moment, "shape", ()) not in ((), parameter.shape):
                return False
    return True


def _load_shards(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stand in for `torch.distributed.checkpoint.load`, which fills the job's tensors in place."""
    reader = args[1] if len(args) > 1 else kwargs.get("storage_reader")
    folder = kwargs.get("checkpoint_id") or getattr(reader, "path", "")
    if events.has_changed("miniature") and _is_from_the_real_job(os.path.join(folder, ".metadata")):
        return _passed_over("shards")
    return original(*args, **kwargs)


def _load_fsdp(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    folder = inspect.signature(original).bind(*args, **kwargs).arguments["input_dir"]
    if _is_from_the_real_job(folder):
        return _passed_over("shards")
    return original(*args, **kwargs)


def _load_zero(
    original: Callable[..., Any], engine: Any, load_dir: Any, tag: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Read only the script's own state from a DeepSpeed checkpoint, which has a shard for each real rank."""
    import torch

    folder = tag
    latest = os.path.join(load_dir, "latest")
    if tag is None and os.path.isfile(latest):
        with open(latest, encoding="utf-8") as file:
            folder = file.read().strip()
    states = sorted(glob.glob(os.path.join(glob.escape(os.path.join(load_dir, str(folder))), "*model_states.pt")))
    if not states or not _is_from_the_real_job(states[0]):
        return original(engine, load_dir, tag, *args, **kwargs)
    _passed_over("shards")
    return states[0], torch.load(states[0], map_location="cpu", weights_only=False)


def _adapt(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Give a miniature a new adapter like the stored one, which transformers' own loader would find too wide."""
    given = inspect.signature(original).bind(model, *args, **kwargs).arguments
    name = given.get("peft_model_id")
    if not name or not widths.is_narrow(model.config):
        return original(model, *args, **kwargs)
    config = __import__("peft").PeftConfig.from_pretrained(name)
    config.inference_mode = not given.get("is_trainable", False)
    model.add_adapter(config, given.get("adapter_name"))
    events.not_tried("the adapter's weights")
    return None
