"""Sends the usual outputs to the scratch folder, where the sandbox can only refuse a write and not make it vanish.

This protects nothing: the kernel does. It lets an ordinary job get past its saves.
"""

from __future__ import annotations

import builtins
import io
import os
from collections.abc import Callable
from typing import Any

from .patching import after_import, wrap
from .plan import PLAN

FOLDER = "outputs"
# What writes to a path: its module, class and function, and the argument's position and name.
WRITERS = (
    ("torch.serialization", "", "save", 1, "f"),
    ("safetensors.torch", "", "save_file", 1, "filename"),
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained", 1, "save_directory"),
    ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase", "save_pretrained", 1, "save_directory"),
    ("transformers.processing_utils", "ProcessorMixin", "save_pretrained", 1, "save_directory"),
    ("transformers.trainer", "Trainer", "save_model", 1, "output_dir"),
    ("peft.peft_model", "PeftModel", "save_pretrained", 1, "save_directory"),
    ("accelerate.accelerator", "Accelerator", "save_state", 1, "output_dir"),
    ("accelerate.accelerator", "Accelerator", "save_model", 2, "save_directory"),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", "save_checkpoint", 1, "save_dir"),
    ("datasets.arrow_dataset", "Dataset", "save_to_disk", 1, "dataset_path"),
    ("datasets.load", "", "load_dataset", 5, "cache_dir"),
)


def install() -> None:
    if PLAN.writes_vanish:
        return
    wrap(builtins, "open", _open)
    wrap(io, "open", _open)
    wrap(os, "makedirs", _make_folder)
    after_import("pathlib", lambda module: wrap(module.Path, "mkdir", _make_folder))
    for row in WRITERS:
        _redirect(*row)
    after_import("datasets.fingerprint", lambda module: module.disable_caching())
    after_import("transformers.trainer_utils", lambda module: wrap(module, "get_last_checkpoint", _last_checkpoint))
    after_import("transformers.training_args", lambda module: wrap(module.TrainingArguments, "__post_init__", _moved))


def _shadow(path: Any) -> str | None:
    """Return the place in the scratch folder that stands for a path, unless the path itself can be written."""
    if not isinstance(path, (str, os.PathLike)):
        return None
    whole = os.path.abspath(os.fsdecode(path))
    if whole.startswith((PLAN.scratch, "/dev/", "/proc/")):
        return None
    return os.path.join(PLAN.scratch, FOLDER) + whole


def _for_writing(path: Any) -> Any:
    """Return the path to write in its place. Its folder is there only if the real job's would be."""
    shadow = _shadow(path)
    if shadow is None:
        return path
    if os.path.isdir(os.path.dirname(os.path.abspath(path))):
        os.makedirs(os.path.dirname(shadow), exist_ok=True)
    return shadow


def _open(original: Callable[..., Any], /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    shadow = _shadow(file)
    if shadow and (set(mode) & set("wax") or os.path.isfile(shadow)):
        file = _for_writing(file)
    return original(file, mode, *args, **kwargs)


def _make_folder(original: Callable[..., Any], /, name: Any, *args: Any, **kwargs: Any) -> Any:
    shadow = _shadow(name)
    if shadow is None or os.path.isdir(name):
        return original(name, *args, **kwargs)
    return os.makedirs(shadow, exist_ok=True)


def _redirect(module_name: str, class_name: str, function: str, position: int, keyword: str) -> None:
    def write(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            args = (*args[:position], _for_writing(args[position]), *args[position + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = _for_writing(kwargs[keyword])
        return original(*args, **kwargs)

    after_import(module_name, lambda module: wrap(getattr(module, class_name, module), function, write))


def _moved(original: Callable[..., None], arguments: Any) -> None:
    original(arguments)
    for name in ("output_dir", "logging_dir"):
        shadow = _shadow(getattr(arguments, name, None))
        if shadow:
            if os.path.isdir(getattr(arguments, name)):
                os.makedirs(shadow, exist_ok=True)
            setattr(arguments, name, shadow)


def _last_checkpoint(original: Callable[..., Any], /, folder: Any, *args: Any, **kwargs: Any) -> Any:
    """Look where the real job would, for a checkpoint to resume from."""
    real = os.fspath(folder).replace(os.path.join(PLAN.scratch, FOLDER), "", 1)
    return original(real if os.path.isdir(real) else folder, *args, **kwargs)
