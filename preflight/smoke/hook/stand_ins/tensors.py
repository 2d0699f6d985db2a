"""Keeps every tensor on the CPU, and in 32 bits, since a CPU does 16-bit arithmetic slowly."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

from ..patching import wrap
from .common import drop_arguments, edit_arguments, is_job_code, stand_in_for

TAKE_A_DEVICE_OR_DTYPE = frozenset({"to", "_parse_to", "type"})
CASTS = {"half": "fp16 arithmetic", "bfloat16": "bf16 arithmetic"}
WATCHED = frozenset({*TAKE_A_DEVICE_OR_DTYPE, *CASTS, "device", "cuda", "pin_memory", "record_stream"})


def patch(torch: Any) -> None:
    mode = _make_mode(torch)
    mode().__enter__()

    def with_mode(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with mode():
            return original(*args, **kwargs)

    # A mode holds for one thread, and is off within the calls that it sees. A backward pass runs the job's code again.
    wrap(threading.Thread, "_bootstrap_inner", with_mode)
    wrap(torch.autograd, "_engine_run_backward", with_mode)

    edit_arguments(torch.autocast, "__init__", _disable_autocast)
    for scaler in (getattr(torch.amp, "GradScaler", None), torch.cuda.amp.GradScaler):
        if scaler:
            edit_arguments(scaler, "__init__", _disable_scaler)
    drop_arguments(torch.utils.data.DataLoader, "__init__", "pin_memory_device")
    wrap(torch.serialization, "default_restore_location", _restore)
    wrap(torch, "set_default_dtype", lambda original, dtype: original(_in_32_bits(torch, dtype)))
    wrap(torch, "set_default_tensor_type", lambda original, kind: original(_on_cpu(torch, kind)))
    _patch_generator(torch)


def _make_mode(torch: Any) -> Any:
    class OnCpu(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        """Sees each call of torch. It runs thousands of times a step, so most calls pass straight through."""

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = getattr(function, "__name__", "")
            if kwargs:
                kwargs = _replace_keywords(torch, name, args, kwargs)
            if name in WATCHED:
                function, args, kwargs = _replace_call(torch, name, function, args, kwargs)
            return function(*args, **(kwargs or {}))

    return OnCpu


def _replace_keywords(torch: Any, name: str, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    kwargs = dict(kwargs)
    if "device" in kwargs:
        kwargs["device"] = _on_cpu(torch, kwargs["device"])
    if "dtype" in kwargs and not _describes_stored_bytes(name, args):
        kwargs["dtype"] = _in_32_bits(torch, kwargs["dtype"])
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    return kwargs


def _describes_stored_bytes(name: str, args: Any) -> bool:
    """Whether a call's dtype says how to read existing memory. `torch.load` gives that to an empty tensor."""
    if name in ("empty", "tensor") and args and isinstance(args[0], (list, tuple)):
        return len(args[0]) == 0 or (name == "empty" and tuple(args[0]) == (0,))
    return name in ("view", "frombuffer", "from_file", "asarray")


def _replace_call(torch: Any, name: str, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """The function, arguments and keywords to use instead."""
    if name in CASTS:
        stand_in_for(CASTS[name])
        return torch.Tensor.float, args, kwargs
    if name == "device":
        asked = args[0] if args else kwargs.get("type", kwargs.get("device"))
        if not is_gpu(torch, asked):
            return function, args, kwargs
        if is_job_code(sys._getframe(2)):  # libraries name a GPU in their defaults, which proves no use of one
            stand_in_for("CUDA")
        return function, ("cpu",), None
    if name not in TAKE_A_DEVICE_OR_DTYPE:
        stand_in_for("CUDA")
        return lambda tensor: tensor, args[:1], None
    return function, [_in_32_bits(torch, _on_cpu(torch, value)) for value in args], kwargs


def is_gpu(torch: Any, device: Any) -> bool:
    """Whether a value names a GPU, as 0, "cuda:0" and `torch.device("cuda")` do."""
    if isinstance(device, torch.device):
        return bool(device.type == "cuda")
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


def _on_cpu(torch: Any, device: Any) -> Any:
    if is_gpu(torch, device):
        stand_in_for("CUDA")
        return "cpu"
    if isinstance(device, str) and device.startswith("torch.cuda."):  # a tensor type
        return device.replace(".cuda", "")
    return device


def _in_32_bits(torch: Any, dtype: Any) -> Any:
    if dtype is torch.bfloat16:
        stand_in_for(CASTS["bfloat16"])
    elif dtype is torch.float16:
        stand_in_for(CASTS["half"])
    else:
        return dtype
    return torch.float32


def _disable_autocast(arguments: dict[str, Any]) -> None:
    if arguments.get("enabled", True):
        default = "bfloat16" if arguments["device_type"] == "cpu" else "float16"
        is_bf16 = "bfloat16" in str(arguments.get("dtype") or default)
        stand_in_for(CASTS["bfloat16" if is_bf16 else "half"])
    arguments.update(device_type="cpu", enabled=False, dtype=None)


def _disable_scaler(arguments: dict[str, Any]) -> None:
    if arguments.get("enabled", True):
        stand_in_for("loss scaling")
    arguments["enabled"] = False


def _restore(original: Callable[..., Any], storage: Any, location: str) -> Any:
    """Load a tensor that was saved on a GPU, or is asked for on one."""
    return original(storage, "cpu" if location.startswith(("cuda", "cpu")) else location)


def _patch_generator(torch: Any) -> None:
    """`torch.Generator("cuda")` is not among the calls that a mode sees."""
    real = torch.Generator

    class Factory(type(real)):  # type: ignore[misc]
        def __call__(cls, device: Any = "cpu") -> Any:
            return real(_on_cpu(torch, device))

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

    torch.Generator = Factory("Generator", (real,), {"__module__": real.__module__})
