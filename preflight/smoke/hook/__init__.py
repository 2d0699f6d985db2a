"""What runs inside each Python of a smoke run, and changes the job as little as it can.

The interpreter is the job's. So this package uses only the standard library of Python 3.8, and imports its own modules
by relative names: `boot/sitecustomize.py` loads it under another name, without the rest of preflight. It never imports
one of the job's libraries first, but waits for the job to (`patching.after_import`).
"""

import importlib

# Each has an `install()`. Where two wrap the same function, the later one is the outer.
PARTS = [
    "endings",
    "stand_ins",
    "miniature",
    "ranks",
    "uploads",
    "rows",
    "steps",
    "loaders",
    "loops",
    "batches",
    "trainer",
    "resuming",
    "lightning",
    "outputs",
    "observing",
    "stages",
]


def install() -> None:
    """Set every part up in this process."""
    from .patching import guarded

    for name in PARTS:
        with guarded(name):
            importlib.import_module(f".{name}", __name__).install()
