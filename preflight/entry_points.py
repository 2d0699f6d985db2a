"""Finds installed plugins. Importing and asking importlib.metadata would take a tenth of a whole check."""

import contextlib
import os
import re
import sys

from preflight.system.files import read_kernel


def entry_points(group: str) -> dict[str, str]:
    """Each entry's target, as "module" or "module:name", by the entry's name."""
    found: dict[str, str] = {}
    for folder in dict.fromkeys(sys.path):
        with contextlib.suppress(OSError):
            for name in sorted(
                name for name in os.listdir(folder or ".") if name.endswith((".dist-info", ".egg-info"))
            ):
                text = read_kernel(os.path.join(folder, name, "entry_points.txt")) or ""
                section = text.partition(f"[{group}]")[2].partition("\n[")[0]
                found = dict(re.findall(r"(?m)^\s*([^#=\s][^=\n]*?)\s*=\s*([\w.]+(?:\s*:\s*[\w.]+)?)", section)) | found
    return found
