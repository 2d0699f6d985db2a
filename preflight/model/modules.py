"""Names a model's modules, from the names of its stored tensors."""

import itertools
import os
import re
from pathlib import Path

from preflight.core.plugins import Unavailable
from preflight.facts.inputs import ModuleNames
from preflight.model.folder import INDEX_LIMIT, Folder
from preflight.model.headers import Damaged, read_shard

INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")


def read_module_names(folder: Path) -> ModuleNames:
    """Read them from the one safetensors file or from an index. There are none where neither can be read."""
    weighted: set[str] = set()
    every: set[str] = set()
    leaves: set[str] = set()
    children: dict[str, set[str]] = {}
    for tensor in tensor_names(folder):
        *modules, _ = tensor.split(".")
        every.update(modules)
        leaves.update(modules[-1:])
        for parent, child in itertools.pairwise(modules):
            children.setdefault(parent, set()).add(child)
        if not re.search(r"norm|\.ln_", tensor.lower()) and any(map(str.isdigit, modules)):
            weighted.update(modules[-1:])
    blocks = {name for name, held in children.items() if len(held) > 1 and not name.isdigit()} - leaves
    return ModuleNames(frozenset(weighted), frozenset(every), frozenset(blocks))


def tensor_names(folder: Path) -> list[str]:
    if os.path.isfile(folder / "model.safetensors"):
        try:
            return list(read_shard(folder / "model.safetensors")[1])
        except (Damaged, Unavailable):
            return []
    for index in INDEXES:
        places = Folder(folder).json(index, INDEX_LIMIT).get("weight_map")
        if isinstance(places, dict):
            return list(places)
    return []
