"""Reads the figures in torch's out-of-memory message."""

import re

from preflight.core.text import GiB, KiB, MiB

UNITS = {"bytes": 1, "KiB": KiB, "MiB": MiB, "GiB": GiB}
SIZE = r"(\d{1,9}(?:\.\d+)?) (bytes|[KMG]iB)"


def taken_by_others(message: str) -> int | None:
    """Count the bytes of the GPU that are neither free nor this rank's. None unless that is much."""
    total = _amount(f"{SIZE} total capacity", message) or _amount(f"total capaci?ty of {SIZE}", message)
    free = _amount(f"{SIZE} (?:is )?free", message)
    own = _amount(f"{SIZE} reserved in total", message) or _amount(f"{SIZE} is allocated by PyTorch", message)
    if total is None or free is None or own is None:
        return None
    cached = _amount(f"{SIZE} is reserved by PyTorch", message) or 0
    taken = total - free - own - cached
    if taken > max(total / 4, 3 * GiB):
        return int(taken)
    return None


def _amount(pattern: str, message: str) -> float | None:
    found = re.search(pattern, message)
    if not found:
        return None
    return float(found[1]) * UNITS[found[2]]
