"""Lets the Trainer take its two steps after it has resumed. `miniature/checkpoints.py` deals with the tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import events, stages
from .patching import after_import, wrap
from .plan import PLAN
from .steps import done


def install() -> None:
    after_import("transformers.trainer", _patch_trainer)
    after_import("transformers.trainer_callback", lambda module: wrap(module.TrainerState, "load_from_json", _state))


def _patch_trainer(module: Any) -> None:
    stages.mark(module.Trainer, "_load_from_checkpoint", "resume")
    stages.mark(module.Trainer, "_load_optimizer_and_scheduler", "resume")


def _state(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Start from step 0 where our epochs are not the job's, since its step may lie beyond their end."""
    if not done.driven:
        return original(*args, **kwargs)
    with stages.during("resume"):
        state = original(*args, **kwargs)
    if events.has_changed("rows") or PLAN.job_ranks != PLAN.ranks:
        state.global_step, state.epoch = 0, 0.0
    return state
