"""Variations on the stored snapshot of a healthy node with 8 A100s."""

import json
from pathlib import Path

# Never rewrite this file: what users stored must go on opening.
STORED = Path(__file__).parents[1] / "data/snapshots/schema-1.json"


def node(name="gpu01", **changes):
    """Each change names a value by its path, as in `shm__free=0`."""
    data = json.loads(STORED.read_text().replace("gpu01", name))
    for path, value in changes.items():
        *steps, last = (int(step) if step.isdigit() else step for step in path.split("__"))
        place = data["facts"]
        for step in steps:
            place = place[step]
        place[last] = value
    return data


def save(folder, data):
    path = folder / f"{data['facts']['host']['name']}.json"
    path.write_text(json.dumps(data))
    return path
