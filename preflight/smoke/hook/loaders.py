"""Makes each DataLoader give the batches that matter first, and end early."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from . import events, frames, sizes, stages
from .patching import after_import, guarded, wrap
from .plan import PLAN
from .steps import STEPS, done

SHORT = 10  # a loop of so many rounds is left whole
ENOUGH_STEPS = 24  # unless the job has taken so many steps
LEAST_BATCHES = 3  # the first, the longest and the last
SLOW_STEP = 16  # batches. One step that accumulates so many is enough
NO_STEP = 256  # batches, after which a loop is taken never to step
MOST_BATCHES = 50_000  # that are searched for the longest row
TOKENS = 1024  # in one batch on a CPU, where the logits take most of the memory
MOST_WORKERS = 2
ATTRIBUTE = "_preflight_round"


class Expected:
    """What a trainer knows about the loader that it trains on."""

    batches: int | None = None  # how many the real job takes, if it stops at a given step
    first_invalid_row: Callable[[Any], int | None] | None = None


expected = Expected()


def install() -> None:
    after_import("torch.utils.data.dataloader", _patch)


def _patch(module: Any) -> None:
    wrap(module.DataLoader, "__init__", _new_loader)
    wrap(module._BaseDataLoaderIter, "__init__", _new_round)
    wrap(module._BaseDataLoaderIter, "_reset", _new_round)
    wrap(module._BaseDataLoaderIter, "__next__", _next_batch)


def _new_loader(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    workers = kwargs.get("num_workers")
    if isinstance(workers, int) and workers > MOST_WORKERS:
        kwargs["num_workers"] = MOST_WORKERS
    original(*args, **kwargs)


class Round:
    """One pass over a loader."""

    def __init__(self, loader: Any) -> None:
        self.length = _length(loader)
        self.batches = 0
        self.forwards = done.forwards
        self.backwards = done.backwards
        self.steps = done.steps
        self.told = False

    @property
    def trains(self) -> bool:
        return done.backwards > self.backwards

    def is_over(self) -> bool:
        """Whether to end here. Only counts decide that, never the time, so that all ranks end together."""
        is_short = self.length is not None and self.length <= SHORT and not done.driven
        if self.batches < LEAST_BATCHES or (is_short and done.steps < ENOUGH_STEPS):
            return False
        if not self.trains:
            evaluates = done.forwards > self.forwards and stages.current() != "resume"
            return PLAN.cut_rows and evaluates
        if done.driven or not PLAN.cut_steps:
            return False
        if done.steps == self.steps:
            return self.batches >= NO_STEP
        return done.steps >= STEPS or self.batches >= SLOW_STEP


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _new_round(original: Callable[..., None], iterator: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
    """Begin a round. A loader with workers resets its iterator before it asks them for anything."""
    original(iterator, loader, *args, **kwargs)
    setattr(iterator, ATTRIBUTE, Round(loader))
    if _needs_reordering(loader):
        iterator._sampler_iter = iter(_Reordered(loader))


def _needs_reordering(loader: Any) -> bool:
    """Whether the loader takes its rows by their indices, and the job won't get to the end of it."""
    is_streamed = loader._dataset_kind != 0  # torch's _DatasetKind.Map
    if is_streamed or loader.batch_sampler is None:
        return False
    return done.driven or (_length(loader) or 0) > SHORT


def _next_batch(original: Callable[..., Any], iterator: Any) -> Any:
    this = getattr(iterator, ATTRIBUTE, None)
    if this is None:
        return original(iterator)
    if this.trains and not this.told and not done.driven:
        this.told = True
        events.record("loader", batches=this.length)
    if this.batches != this.length and this.is_over() and not _is_read_by_hand():
        if this.trains:
            events.changed("steps", "the training loop ended early")
        else:
            events.changed("rows", f"an evaluation ended after {this.batches} batches")
        raise StopIteration
    this.batches += 1
    return original(iterator)


def _is_read_by_hand() -> bool:
    """Whether the script calls `next` itself, and so may not expect the loader to end."""
    caller = next(frames.user_frames(), None)
    return caller is not None and "next(" in frames.source(caller)


class _Reordered:
    """A loader's batches of indices: the first, the one with the oddest row, the last, and then the others."""

    def __init__(self, loader: Any) -> None:
        self.sampler = loader.batch_sampler
        self.dataset = loader.dataset
        self.for_trainer = done.driven and stages.current() == "training"

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        rest = iter(self.sampler)
        reached = MOST_BATCHES
        if self.for_trainer and expected.batches:
            reached = min(expected.batches, reached)
        batches = list(itertools.islice(rest, reached))
        if batches and all(isinstance(batch, list) and batch and isinstance(batch[0], int) for batch in batches):
            with guarded("looking for the longest row"):
                batches = self._arranged(batches)
        yield from batches
        yield from rest

    def _arranged(self, batches: list[list[int]]) -> list[list[int]]:
        try:
            measured = sizes.RowSizes(self.dataset)
        except Exception:  # a row that can't be made: the job is left to meet it by itself
            return batches
        last = len(batches) - 1
        # A short last batch must come at the same turn on every rank. A trainer evens it out.
        candidates = range(1, last + 1 if self.for_trainer else last)
        odd = max(candidates, key=lambda at: max(map(measured.of, batches[at])), default=0)
        invalid = self._invalid_row()
        if invalid is not None:
            odd = next((at for at in candidates if invalid in batches[at]), odd)

        order = dict.fromkeys([0, odd, last, *range(len(batches))])
        arranged = [batches[at] for at in order]
        if PLAN.cut_rows and PLAN.device == "cpu" and measured.in_tokens:
            arranged = _thinned(arranged, measured, invalid)
        events.record(
            "order",
            odd=odd + 1,
            complete=measured.complete,
            training=stages.current() != "evaluation",
            rows=len(batches[0]),
            kept=len(arranged[0]),
            tokens=int(max(measured.sizes)) if measured.in_tokens else None,
        )
        return arranged

    def _invalid_row(self) -> int | None:
        if self.for_trainer and expected.first_invalid_row and sizes.is_arrow(self.dataset):
            return expected.first_invalid_row(self.dataset)
        return None


def _thinned(batches: list[list[int]], measured: sizes.RowSizes, invalid: int | None) -> list[list[int]]:
    """Keep as many rows of each batch as a CPU can bear, which is the same number on every rank."""
    longest = max(int(max(measured.sizes)), 1)
    room = 1 if longest > TOKENS else max(TOKENS // longest, 2)
    if len(batches[0]) <= room:
        return batches
    events.changed("rows", f"batches of {room}, not {len(batches[0])}")

    def oddest_first(index: int) -> tuple[bool, int]:
        return index != invalid, -measured.of(index)

    return [batches[0][:room], *(sorted(batch, key=oddest_first)[:room] for batch in batches[1:])]
