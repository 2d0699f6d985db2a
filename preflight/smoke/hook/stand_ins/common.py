"""What all the stand-ins use."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from types import FrameType
from typing import Any

from .. import events
from ..patching import wrap

# These are libraries even where they are installed from a checkout.
LIBRARIES = (
    *("torch", "torchao", "transformers", "accelerate", "deepspeed", "peft", "trl"),
    *("apex", "bitsandbytes", "flash_attn", "liger_kernel", "triton", "xformers"),
)


def is_job_code(frame: FrameType) -> bool:
    """Whether a frame runs the job's own code, and not an installed library's."""
    folders = frame.f_code.co_filename.split(os.sep)
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return "site-packages" not in folders and "dist-packages" not in folders and package not in LIBRARIES


def stand_in_for(what: str) -> None:
    """Record that the job asked for something, such as "NCCL", and got a stand-in."""
    events.not_tried(what)
    events.changed("stand-in", f"a stand-in for {what}")


def edit_arguments(owner: Any, name: str, edit: Callable[[dict[str, Any]], None]) -> None:
    """Let `edit` change the arguments of each call of `owner.name`, by their names, however they were passed."""

    def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            bound = inspect.signature(original).bind(*args, **kwargs)
        except TypeError:  # the job's mistake, which the real call words better
            return original(*args, **kwargs)
        edit(bound.arguments)
        return original(*bound.args, **bound.kwargs)

    wrap(owner, name, call)


def drop_arguments(owner: Any, name: str, *dropped: str, what: str = "CUDA") -> None:
    """Make calls of `owner.name` go without these arguments, which stand for `what`."""

    def drop(arguments: dict[str, Any]) -> None:
        for argument in dropped:
            if arguments.pop(argument, None):
                stand_in_for(what)

    edit_arguments(owner, name, drop)


def answer(owner: Any, name: str, value: Any) -> None:
    """Make `owner.name(...)` return a value."""
    wrap(owner, name, lambda *args, **kwargs: value)
