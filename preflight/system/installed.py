"""Finds the plugins that are installed beside us."""

import contextlib


def entry_points(group: str) -> dict[str, str]:
    """Return each entry's target, as "module" or "module:name", by the entry's name."""
    from importlib.metadata import distributions  # slow to load, so the driver is asked first

    found: dict[str, str] = {}
    for distribution in distributions():
        with contextlib.suppress(Exception):  # one package's damaged metadata must not hide every check
            if group not in (distribution.read_text("entry_points.txt") or ""):  # quicker than parsing it
                continue
            for entry in distribution.entry_points.select(group=group):
                target = f"{entry.module}:{entry.attr}" if entry.attr else entry.module
                found.setdefault(entry.name, target)
    return found
