"""Stops Lightning's Trainer after two steps, with a validation and a checkpoint."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from . import events, stages
from .patching import after_import, wrap
from .plan import PLAN
from .steps import STEPS, done


def install() -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(f"{package}.trainer.trainer", _patch)


def _patch(module: Any) -> None:
    package = module.__name__.rpartition(".trainer.trainer")[0]
    loops = importlib.import_module(f"{package}.loops")
    wrap(module.Trainer, "fit", _fit)
    wrap(loops._TrainingEpochLoop, "on_advance_end", _after_batch)
    stages.mark(loops._EvaluationLoop, "run", "evaluation")
    stages.mark(module.Trainer, "save_checkpoint", "save")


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
