"""The layout of a diffusers pipeline: an index, and a folder for each part [diffusers utils/constants.py]."""

import re
from collections import defaultdict
from collections.abc import Iterable

PIPELINE_INDEXES = frozenset({"model_index.json", "modular_model_index.json"})
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model"
# One file of weights, or the index of several. A variant, such as fp16, stands before the last suffix.
_ENTRY = re.compile(r"(diffusion_pytorch_model|model|pytorch_model)(\.\w+)?\.(safetensors|bin)(\.index(\.\w+)?\.json)?")
_PLAIN_SHARD = re.compile(r"([^/]+)/(?:diffusion_pytorch_model|model|pytorch_model)(?:-\d+-of-\d+)?\.(safetensors|bin)")


def entry_of_part(names: Iterable[str]) -> str | None:
    """The file that a part's weights are loaded from: the plain one before a variant, safetensors before .bin."""

    def preference(name: str) -> tuple[bool, bool, str]:
        is_variant = name.removesuffix(".index.json").count(".") > 1
        return is_variant, "safetensors" not in name, name

    return min(filter(_ENTRY.fullmatch, names), key=preference, default=None)


def plain_shards(paths: Iterable[str]) -> list[str]:
    """Of a repository's files, the weights that loading the whole pipeline would fetch."""
    parts: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path in sorted(paths):
        if found := _PLAIN_SHARD.fullmatch(path):
            part, suffix = found.groups()
            parts[part][suffix].append(path)
    shards = []
    for by_suffix in parts.values():
        shards += by_suffix["safetensors"] or by_suffix["bin"]
    return shards
