"""The model, as far as its config and file headers tell."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from preflight.facts.training import Dtype


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str  # as typed
    origin: Literal["folder", "config", "cache", "hub", "size"]
    folder: Path | None = None  # where its files are on this machine
    config: Mapping[str, Any] = field(default_factory=dict, repr=False)  # config.json; empty for a size
    parameters: int | None = None  # from the headers, the Hub or the size; None where only the config can tell
    stored_dtype: Dtype | None = None
    format: Literal["safetensors", "bin"] | None = None
    shards: tuple[int, ...] = ()  # the size of each weight file
    quantized_bits: int | None = None  # the checkpoint itself is quantised
