"""Stops Lightning's Trainer after two steps, with a validation and a checkpoint."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any

from . import events, stages
from .patching import after_import, wrap
from .plan import CPU_RANKS, PLAN
from .steps import STEPS, done


def install() -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(f"{package}.trainer.trainer", _patch)


def _patch(module: Any) -> None:
    package = module.__name__.rpartition(".trainer.trainer")[0]
    loops = importlib.import_module(f"{package}.loops")
    wrap(module.Trainer, "__init__", _on_this_machine)
    wrap(module.Trainer, "fit", _fit)
    wrap(loops._TrainingEpochLoop, "on_advance_end", _after_batch)
    stages.mark(loops._EvaluationLoop, "run", "evaluation")
    stages.mark(module.Trainer, "save_checkpoint", "save")


def _on_this_machine(original: Callable[..., None], trainer: Any, /, **kwargs: Any) -> None:
    """Lightning may start the ranks itself, so its own arguments say how many there are, and where."""
    if kwargs.get("num_nodes", 1) != 1:
        events.changed("ranks", f"1 node, not {kwargs['num_nodes']}")
        kwargs["num_nodes"] = 1
    if PLAN.device == "cpu" and kwargs.get("accelerator") != "cpu":
        asked = kwargs.get("devices", "auto")
        devices = len(asked) if isinstance(asked, list) else asked
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1 if devices == 1 else CPU_RANKS))
        if ranks != devices:
            events.changed("ranks", f"{ranks} devices, not {asked}")
        if kwargs.pop("precision", None):
            events.not_tried("Lightning's precision")
        kwargs.update(accelerator="cpu", devices=ranks)
    original(trainer, **kwargs)


def _fit(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    done.driven = True
    stages.reach("training")
    try:
        result = original(trainer, *args, **kwargs)
    finally:
        done.driven = False
    stages.reach("end")
    return result


def _after_batch(original: Callable[..., Any], loop: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Ask for a stop, on which Lightning validates and ends the epoch."""
    trainer = loop.trainer
    if PLAN.cut_steps and done.steps >= STEPS and not trainer.should_stop:
        events.changed("steps", "the training loop ended early")
        trainer.should_stop = True
        trainer.fit_loop.min_epochs = loop.min_steps = None
        trainer.check_val_every_n_epoch = 1
        for callback in trainer.checkpoint_callbacks:
            callback._every_n_epochs = 1
    return original(loop, *args, **kwargs)
