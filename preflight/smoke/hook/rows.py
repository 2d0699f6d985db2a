"""Cuts a large data set down to its first rows and its oddest, before the job tokenises it."""

from __future__ import annotations

import heapq
import json
import sys
from collections.abc import Callable
from typing import Any

from . import events, frames, sizes
from .patching import after_import, guarded, wrap
from .plan import PLAN

LARGE = 1000  # rows. A smaller set is left whole
FIRST = 512
EXTREMES = 16  # the longest and the shortest rows of each column
MOST_PROCESSES = 2

_largest = 0  # the rows of the largest set that was cut
share = 1.0  # how much of that set was kept


def install() -> None:
    after_import("datasets.arrow_dataset", _patch_datasets)
    if PLAN.cut_rows:
        wrap(json, "load", _load_json)


def _patch_datasets(module: Any) -> None:
    wrap(module.Dataset, "map", _transform)
    wrap(module.Dataset, "filter", _transform)
    wrap(module.Dataset, "select", _select)
    wrap(module.Dataset, "train_test_split", _split)


def _note_cut(kept: int, whole: int) -> None:
    global _largest, share
    if whole > _largest:
        _largest, share = whole, kept / whole
    events.changed("rows", f"{kept:,} of {whole:,} rows")
    events.record("rows", kept=kept, whole=whole)


def _transform(original: Callable[..., Any], dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (kwargs.get("num_proc") or 0) > MOST_PROCESSES:
        kwargs["num_proc"] = MOST_PROCESSES
    is_part_of_filter = any(frame.f_code.co_name == "filter" for frame in frames.outward(sys._getframe()))
    if PLAN.cut_rows and len(dataset) > LARGE and not is_part_of_filter:
        with guarded("cutting the rows"):
            dataset = _cut(dataset)
    return original(dataset, *args, **kwargs)


def _cut(dataset: Any) -> Any:
    kept = set(range(FIRST))
    for column in sizes.of_columns(dataset).values():
        kept.update(column.argpartition(EXTREMES)[:EXTREMES].tolist())
        kept.update(column.argpartition(-EXTREMES)[-EXTREMES:].tolist())
    _note_cut(len(kept), len(dataset))
    return dataset.select(sorted(kept), keep_in_memory=True)


def _select(original: Callable[..., Any], dataset: Any, /, indices: Any, *args: Any, **kwargs: Any) -> Any:
    """Let the job pick rows that the whole set has and the cut one lacks, by giving it others."""
    count = len(dataset)
    if _largest and count and isinstance(indices, (range, list)) and indices and count <= max(indices) < _largest:
        indices = [index % count for index in indices[:count]]
    return original(dataset, indices, *args, **kwargs)


def _split(original: Callable[..., Any], dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Shrink a split that is given in rows of the whole set, as the set has shrunk."""
    was_cut = _largest and len(dataset) <= LARGE
    if was_cut and sum(kwargs.get(name) or 0 for name in ("test_size", "train_size")) < _largest:
        for name in ("test_size", "train_size"):
            if isinstance(kwargs.get(name), int):
                kwargs[name] = max(int(kwargs[name] * share), min(kwargs[name], EXTREMES))
    return original(dataset, *args, **kwargs)


def _load_json(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Cut a long list of records that the script reads by itself."""
    rows = original(*args, **kwargs)
    if not isinstance(rows, list) or len(rows) <= LARGE or not isinstance(rows[0], dict):
        return rows
    if frames.owner(sys._getframe(2).f_code.co_filename) != "user":
        return rows
    lengths = [sizes.of_value(row) for row in rows]
    kept = set(range(FIRST))
    kept.update(heapq.nlargest(EXTREMES, range(len(rows)), key=lengths.__getitem__))
    kept.update(heapq.nsmallest(EXTREMES, range(len(rows)), key=lengths.__getitem__))
    _note_cut(len(kept), len(rows))
    return [rows[index] for index in sorted(kept)]
