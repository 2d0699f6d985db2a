"""Tells preflight which stage of the job this process is in."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from . import events
from .patching import after_import, wrap

# The functions that make up each stage, by their module and class.
FUNCTIONS = (
    ("arguments", "transformers.hf_argparser", "HfArgumentParser", "parse_args_into_dataclasses"),
    ("arguments", "transformers.hf_argparser", "HfArgumentParser", "parse_dict"),
    ("tokenizer", "transformers.models.auto.tokenization_auto", "AutoTokenizer", "from_pretrained"),
    ("model", "transformers.models.auto.auto_factory", "_BaseAutoModelClass", "from_pretrained"),
    ("model", "transformers.modeling_utils", "PreTrainedModel", "from_pretrained"),
    ("data", "datasets.load", "", "load_dataset"),
    ("data", "datasets.arrow_dataset", "Dataset", "map"),
    ("data", "datasets.arrow_dataset", "Dataset", "filter"),
    ("save", "transformers.modeling_utils", "PreTrainedModel", "save_pretrained"),
    ("save", "accelerate.accelerator", "Accelerator", "save_state"),
    ("save", "deepspeed.runtime.engine", "DeepSpeedEngine", "save_checkpoint"),
    ("resume", "accelerate.accelerator", "Accelerator", "load_state"),
    ("resume", "deepspeed.runtime.engine", "DeepSpeedEngine", "load_checkpoint"),
)
ATTRIBUTE = "_preflight_stage"

_nested = ["start"]


def install() -> None:
    for row in FUNCTIONS:
        _mark_after_import(*row)


def _mark_after_import(stage: str, module_name: str, class_name: str, function: str) -> None:
    after_import(module_name, lambda module: mark(getattr(module, class_name, module), function, stage))


def mark(owner: Any, function: str, stage: str) -> None:
    """Make every call of a function count as this stage."""

    def in_stage(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with during(stage):
            return original(*args, **kwargs)

    wrap(owner, function, in_stage)


def current() -> str:
    return _nested[-1]


def reach(stage: str) -> None:
    """Note that the script itself has moved on: to "training", or to the "end"."""
    if _nested[0] != stage:
        _nested[0] = stage
        events.record("stage", name=current())


@contextlib.contextmanager
def during(stage: str) -> Iterator[None]:
    """Be in a stage for a while. An error that leaves it remembers it."""
    _nested.append(stage)
    events.record("stage", name=stage)
    try:
        yield
    except BaseException as error:
        vars(error).setdefault(ATTRIBUTE, stage)
        raise
    else:
        events.record("stage-done", name=stage)
    finally:
        _nested.pop()
        events.record("stage", name=current())


def of(error: BaseException | None) -> str:
    """Return the stage in which an error was raised."""
    while error is not None:
        if ATTRIBUTE in vars(error):
            return str(vars(error)[ATTRIBUTE])
        error = error.__cause__ or error.__context__
    return current()
