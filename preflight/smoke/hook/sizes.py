"""Measures the rows of a data set cheaply, to find those that are most likely to break a job."""

from __future__ import annotations

import importlib
import sys
import time
from typing import Any

LOOKING = 1.0  # seconds for a data set whose rows must be made one by one
MOST_ROWS = 100_000  # of a plain list


def is_arrow(dataset: Any) -> bool:
    module = sys.modules.get("datasets.arrow_dataset")
    return module is not None and isinstance(dataset, module.Dataset)


def of_columns(dataset: Any) -> dict[str, Any]:
    """Return, for each column of a Hugging Face data set that holds text or lists, an array of its rows' sizes."""
    numpy = importlib.import_module("numpy")
    sizes = {}
    for name in dataset.column_names:
        chunks = [_of_array(chunk) for chunk in dataset.data.column(name).chunks]
        if chunks and any(chunk.any() for chunk in chunks):
            sizes[name] = in_order_of(dataset, numpy.concatenate(chunks))
    return sizes


def in_order_of(dataset: Any, values: Any) -> Any:
    """Reorder values of the table behind a data set that was shuffled, filtered or split."""
    if dataset._indices is None:
        return values
    return values[dataset._indices.column(0).to_numpy()]


def _of_array(array: Any) -> Any:
    """Count the bytes of text in each row, or the numbers of a list. A null has the size 0."""
    numpy = importlib.import_module("numpy")
    compute = importlib.import_module("pyarrow.compute")
    types = importlib.import_module("pyarrow.types")
    array = getattr(array, "storage", array)
    kind = array.type
    if types.is_string(kind) or types.is_large_string(kind):
        return compute.binary_length(array).fill_null(0).to_numpy()
    nothing = numpy.zeros(len(array), dtype="int64")
    if types.is_struct(kind):
        return sum((_of_array(field) for field in array.flatten()), nothing)
    if not types.is_list(kind) and not types.is_large_list(kind):
        return nothing
    lengths = compute.list_value_length(array).fill_null(0).to_numpy()
    if types.is_primitive(kind.value_type):
        return lengths
    totals = numpy.concatenate([[0], numpy.cumsum(_of_array(array.flatten()))])
    ends = numpy.cumsum(lengths)
    return totals[ends] - totals[ends - lengths]


class RowSizes:
    """The sizes of the rows of any data set that has an index."""

    def __init__(self, dataset: Any) -> None:
        self.in_tokens = False
        self.sizes: Any = []
        self.complete = False
        count = len(dataset)
        if is_arrow(dataset):
            self._measure_columns(dataset)
        elif hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # torch's Subset
            whole = RowSizes(dataset.dataset)
            self.in_tokens = whole.in_tokens
            self.sizes = [whole.of(index) for index in dataset.indices]
        else:
            self._measure_rows(dataset, count)
        self.complete = len(self.sizes) == count

    def of(self, index: int) -> int:
        return int(self.sizes[index]) if 0 <= index < len(self.sizes) else 0

    def _measure_columns(self, dataset: Any) -> None:
        columns = of_columns(dataset)
        self.in_tokens = "input_ids" in columns
        if self.in_tokens:
            self.sizes = columns["input_ids"]
        elif columns:
            self.sizes = sum(columns.values())

    def _measure_rows(self, dataset: Any, count: int) -> None:
        """Measure the list or table that the data set wraps, if it has one, and else as many rows as time allows."""
        held = list(getattr(dataset, "__dict__", {}).values())
        for rows in held:
            if is_arrow(rows) and len(rows) == count:
                self._measure_columns(rows)
                return
        lists = [rows for rows in held if isinstance(rows, list) and len(rows) == count]
        end = time.monotonic() + LOOKING
        for index in range(min(count, MOST_ROWS)):
            if lists:
                self.sizes.append(sum(of_value(rows[index]) for rows in lists))
            else:
                self.sizes.append(of_value(dataset[index]))
            if time.monotonic() > end:
                return


def of_value(value: Any) -> int:
    """Count the characters and numbers in a row."""
    if isinstance(value, str):
        return len(value)
    if hasattr(value, "numel"):
        return int(value.numel())
    if hasattr(value, "keys"):
        return sum(of_value(value[key]) for key in value)
    if not isinstance(value, (list, tuple)) or not value:
        return 0
    if isinstance(value, list) and isinstance(value[0], (int, float)):
        return len(value)
    return sum(map(of_value, value))
