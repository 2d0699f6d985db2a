"""Shortens a hand-written `for step in range(100_000)` to its first rounds, a round number and its last."""

from __future__ import annotations

import builtins
import dis
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from . import events, frames
from .loaders import ENOUGH_STEPS, SHORT
from .patching import after_import, wrap
from .plan import PLAN
from .steps import STEPS, done

# A loop evaluates and saves at multiples of such numbers.
INTERVALS = (10, 20, 25, 50, 100, 200, 250, 500, 1000, 2000, 5000, 10_000)


def install() -> None:
    if PLAN.cut_steps:
        after_import("torch.optim.optimizer", lambda module: wrap(module.Optimizer, "__init__", _new_optimizer))
        after_import("tqdm.std", lambda module: wrap(module.tqdm, "__iter__", _iterate_bar))


def _new_optimizer(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Give the files that make the optimizer our `range`. By now they have prepared their data."""
    original(*args, **kwargs)
    if not done.driven:
        for frame in frames.user_frames():
            frame.f_globals.setdefault("range", ShortRange)


def _iterate_bar(original: Callable[..., Any], bar: Any) -> Any:
    if isinstance(bar.iterable, range) and frames.owner(sys._getframe(2).f_code.co_filename) == "user":
        bar.iterable = shortened(bar.iterable)
    return original(bar)


class _LikeRange(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, builtins.range)

    def __call__(cls, *args: int) -> Any:
        """Return a true range, unless a `for` is about to run over it."""
        numbers = builtins.range(*args)
        caller = sys._getframe(1)
        following = caller.f_code.co_code[caller.f_lasti + 2 :: 2]
        operations = (dis.opname[code] for code in following)
        if next((name for name in operations if name != "CACHE"), "") == "GET_ITER":
            return shortened(numbers)
        return numbers


class ShortRange(metaclass=_LikeRange):
    """Stands for `range` in the script."""


def shortened(numbers: range) -> Iterator[int]:
    """Yield all the numbers, unless the loop turns out to train. Then skip ahead once it has taken its steps."""
    steps_before = done.steps
    for at, number in enumerate(numbers, start=1):
        yield number
        is_short = len(numbers) <= SHORT and done.steps < ENOUGH_STEPS and not events.has_changed("steps")
        if done.steps > steps_before and done.steps >= STEPS and not is_short and not done.driven:
            yield from _landmarks(numbers[at:])
            return


def _landmarks(rest: range) -> list[int]:
    """Pick the rounds at which a loop is most likely to evaluate or save, whether it counts from 0 or from 1."""
    picked = set(rest[-1:])
    multiples = [math.ceil(rest.start / interval) * interval for interval in INTERVALS]
    for offset in (0, 1):
        roundest = [multiple - offset for multiple in multiples if multiple - offset in rest]
        picked.update(roundest[-1:])
    if len(picked) < len(rest):
        events.changed("steps", "the training loop skipped ahead")
    return sorted(picked, key=rest.index)
