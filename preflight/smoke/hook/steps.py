"""Counts the job's passes and optimizer steps, whatever loop makes them, and sees whether a step changes a weight."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from . import events, stages
from .patching import after_import, guarded, wrap

STEPS = 2  # that a smoke run takes
JUDGED_STEPS = 8
SAMPLE = 4096  # numbers of each parameter that are compared


class Counts:
    """What this process has done so far."""

    forwards = 0
    backwards = 0
    steps = 0
    backwards_at_last_step = 0
    driven = False  # a trainer runs the loop, and is stopped in its own way
    watched_by_trainer = False  # and its batches are recorded before it takes their labels out


done = Counts()


def install() -> None:
    after_import("torch", _patch_torch)


def _patch_torch(torch: Any) -> None:
    wrap(torch.Tensor, "backward", _backward)
    optimizer = sys.modules["torch.optim.optimizer"]
    wrap(optimizer.Optimizer, "__init__", _new_optimizer)
    optimizer.register_optimizer_step_pre_hook(_before_step)
    optimizer.register_optimizer_step_post_hook(_after_step)
    wrap(torch.cuda.amp.GradScaler.__mro__[-2], "step", _scaled_step)


def _new_optimizer(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    events.record("optimizer")


def _backward(original: Callable[..., Any], loss: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not done.driven:
        stages.reach("training")
    if loss.numel() == 1 and done.steps < JUDGED_STEPS:
        events.record("loss", value=float(loss.detach()), step=done.steps + 1)
    result = original(loss, *args, **kwargs)
    done.backwards += 1
    return result


def _scaled_step(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Count a step that fp16's scaler leaves out, as it does with the first few."""
    result = original(*args, **kwargs)
    count_step()
    return result


def count_step() -> None:
    """Count a step, once, however many optimizers take part in it."""
    if done.backwards > done.backwards_at_last_step:
        done.backwards_at_last_step = done.backwards
        done.steps += 1
        events.record("step", number=done.steps)


_before: dict[int, list[tuple[Any, Any]]] = {}  # by optimizer: each parameter, and a sample of it


def _sample(parameter: Any) -> Any:
    local = getattr(parameter, "_local_tensor", parameter)  # of a DTensor
    flat = local.detach().flatten()
    return flat[:: max(flat.numel() // SAMPLE, 1)].clone()


def _before_step(optimizer: Any, *_: Any) -> None:
    if done.steps >= JUDGED_STEPS:
        return
    with guarded("sampling the weights"):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        _before[id(optimizer)] = [(parameter, _sample(parameter)) for parameter in parameters]


def _after_step(optimizer: Any, *_: Any) -> None:
    samples = _before.pop(id(optimizer), None)
    if samples is not None:
        with guarded("comparing the weights"):
            _record_update(optimizer, samples)
    count_step()


def _record_update(optimizer: Any, samples: list[tuple[Any, Any]]) -> None:
    groups = optimizer.param_groups
    rates = [group.get("lr") for group in groups]
    if None in rates:  # the optimizer finds its own
        return
    gradients = [parameter.grad for parameter, _ in samples if parameter.grad is not None]
    events.record(
        "update",
        rate=max(map(float, rates)),
        peak_rate=max(float(group.get("initial_lr", group["lr"])) for group in groups),
        changed=any(not sample.equal(_sample(parameter)) for parameter, sample in samples),
        has_gradients=bool(gradients),
        has_signal=any(bool(getattr(gradient, "_local_tensor", gradient).any()) for gradient in gradients),
    )
