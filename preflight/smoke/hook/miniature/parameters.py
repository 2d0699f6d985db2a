"""Knows the real shape of each of a miniature's parameters, and so counts those that the real job would train."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

from .. import events
from ..patching import after_import, guarded, wrap

# An attribute of a miniature's modules, which is copied with them: {parameter: (narrow shape, real shape)}.
SHAPES = "_preflight_shapes"

_models: weakref.WeakSet[Any] = weakref.WeakSet()
_unmeasured: weakref.WeakSet[Any] = weakref.WeakSet()
_counted: weakref.WeakSet[Any] = weakref.WeakSet()

# By any of these calls, the script has frozen what it will, and FSDP has not yet flattened it.
TRAINING_BEGINS = (
    ("torch.optim.optimizer", "Optimizer", "__init__"),
    ("accelerate.accelerator", "Accelerator", "prepare"),
    ("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel", "__init__"),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", "__init__"),
)


def install() -> None:
    for module, owner, name in TRAINING_BEGINS:
        _count_before(module, owner, name)


def _count_before(module: str, owner: str, name: str) -> None:
    after_import(module, lambda imported: wrap(getattr(imported, owner), name, _record_trainable))


def _record_trainable(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Record a "parameters" event, once for each model."""
    with guarded("counting the parameters"):
        for model in set(_models) - set(_counted):
            _counted.add(model)
            name = model.config._name_or_path
            events.record("parameters", name=name, total=count(model), trainable=count(model, trainable=True))
    return original(*args, **kwargs)


def note_real_shapes(model: Any, real: Any) -> None:
    """Write the real model's shapes on the miniature's modules. `real` is None where they aren't known."""
    _models.add(model)
    if real is None:
        _unmeasured.add(model)
    if real is None or real is model:
        return
    real_modules = dict(real.named_modules())
    for path, module in model.named_modules():
        twin = real_modules.get(path.replace(".base_layer", ""))
        if twin is None:
            continue
        vars(module)[SHAPES] = {
            name: (_whole_shape(parameter), _whole_shape(twin._parameters[name]))
            for name, parameter in module.named_parameters(recurse=False)
            if twin._parameters.get(name) is not None
        }


def count(model: Any, trainable: bool = False) -> int | None:
    """How many parameters the real model has, or trains. None if that isn't known."""
    if model in _unmeasured:
        return None
    shapes = real_shapes(model)
    counted = [parameter for parameter in model.parameters() if parameter.requires_grad or not trainable]
    return sum(math.prod(shapes.get(id(parameter), _whole_shape(parameter))) for parameter in counted)


def real_shapes(model: Any) -> dict[int, tuple[int, ...]]:
    """The shapes that a miniature's parameters and their LoRA adapters would have in the real job, by their id."""
    shapes = {}
    for module in model.modules():
        for name, (narrow, real) in vars(module).get(SHAPES, {}).items():
            parameter = module._parameters.get(name)
            if parameter is not None:
                shapes[id(parameter)] = _widened(_whole_shape(parameter), narrow, real)
        if "lora_A" in module._modules and hasattr(module, "get_base_layer"):
            shapes.update(_adapter_shapes(module))
    return shapes


def _whole_shape(parameter: Any) -> tuple[int, ...]:
    """A parameter's shape before ZeRO-3 sharded it or bitsandbytes packed it."""
    unpacked = getattr(getattr(parameter, "quant_state", None), "shape", None)
    return tuple(unpacked or getattr(parameter, "ds_shape", parameter.shape))


def _widened(shape: tuple[int, ...], narrow: tuple[int, ...], real: tuple[int, ...]) -> tuple[int, ...]:
    """The real shape, but for any size that the script has changed since, such as the vocabulary."""
    if not len(shape) == len(narrow) == len(real):
        return shape
    return tuple(real[axis] if size == narrow[axis] else size for axis, size in enumerate(shape))


def _adapter_shapes(layer: Any) -> dict[int, tuple[int, ...]]:
    """LoRA's matrices have their rank on one side, and the adapted layer's input or output on the other."""
    base = layer.get_base_layer()
    known = vars(base).get(SHAPES, {})
    weight = getattr(layer, "parameter_name", "weight")
    if weight not in known or len(known[weight][1]) < 2:
        return {}
    outputs, inputs = known[weight][1][-2:]
    if type(base).__name__ in ("Conv1D", "Embedding"):
        outputs, inputs = inputs, outputs
    shapes: dict[int, tuple[int, ...]] = {}
    for name, parameter in layer.named_parameters():
        shape = _whole_shape(parameter)
        if name.startswith(("lora_A", "lora_embedding_A")) and len(shape) == 2:
            shapes[id(parameter)] = (shape[0], inputs)
        elif name.startswith(("lora_B", "lora_embedding_B", "lora_magnitude")) and len(shape) <= 2:
            shapes[id(parameter)] = (outputs, *shape[1:])
    return shapes
