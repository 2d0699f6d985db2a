"""The model, as far as its config and file headers tell."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from preflight.core.text import quote
from preflight.facts.training import Dtype

Format = Literal["safetensors", "bin"]
DamageKind = Literal["absent", "no-weights", "missing", "lfs", "truncated", "corrupt", "unfinished", "forbidden"]
Outcome = Literal[
    "available", "unasked", "offline", "unreachable", "limited", "gated", "refused", "no-repository", "no-revision"
]
CONFIG_DTYPES: dict[str, Dtype] = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True, kw_only=True)
class Model:
    """For an adapter, this is its base model."""

    name: str  # as typed
    origin: Literal["folder", "config", "cache", "hub", "size"]
    folder: Path | None = None  # where its files are on this machine
    config: Mapping[str, Any] = field(default_factory=dict, repr=False)  # config.json; empty for a size
    parameters: int | None = None  # from the headers, the Hub or the size; None where only the config can tell
    exact: bool = False  # `parameters` was counted from headers; the Hub's count and a .bin's size include buffers
    stored_dtype: Dtype | None = None
    format: Format | None = None
    shards: tuple[int, ...] = ()  # the size of each weight file
    quantized_bits: int | None = None  # the checkpoint itself is quantised
    parts: tuple[str, ...] = ()  # of a diffusers model, those that have weights, as "unet" and "vae"

    @property
    def declared_dtype(self) -> Dtype | None:
        """What its config says, under the key of either generation of transformers."""
        return CONFIG_DTYPES.get(str(self.config.get("dtype") or self.config.get("torch_dtype")))


class Damage(NamedTuple):
    """A file or folder that transformers would refuse."""

    kind: DamageKind
    path: Path
    detail: str  # completes "NAME ..."


class ModelFiles(NamedTuple):
    """What this machine holds of the model. No other host was asked."""

    name: str  # what is loaded: as typed, or the base model of an adapter
    model: Model | None = None
    damage: tuple[Damage, ...] = ()
    unread: tuple[str, ...] = ()  # why something could not be looked at
    tokenizer: bool = False  # a tokenizer's files are there
    adapter: Path | None = None  # the folder of the adapter that names this model
    revision: str = "main"
    cache: Path | None = None  # for a Hub id, the cache that the job uses
    download: bool = False  # that cache lacks some of it
    other_cache: Path | None = None  # one that holds it, but that the job doesn't use
    lookalike: Path | None = None  # for a name that is no folder, the one that may have been meant

    def download_command(self, tool: str, *files: str) -> str:
        revision = () if self.revision == "main" else ("--revision", self.revision)
        return " ".join(map(quote, (tool, "download", self.name, *files, *revision, "--cache-dir", self.cache)))


class ModelUse(NamedTuple):
    """What the job is seen to do with the model's name. Only that can make a fault of its files certain."""

    described: bool = False  # --model only stands for the model, which the script loads under another name
    weights: bool = False  # it loads the weights of that name, in the usual layout
    config: bool = False  # and the config
    tokenizer: bool = False  # and the tokenizer
    hub: bool = False  # with no cache, endpoint or token but those that were read
    tool: str = "hf"  # the command of its huggingface_hub
    moves: bool = False  # the name is relative, and the job may change its folder first


class HubAnswer(NamedTuple):
    """What the Hub says of the model. Nothing else asks the Hub about it.

    To ask once for many nodes, read `engine.get(HubAnswer)` in one place and start the others' engines with
    `given={HubAnswer: answer}`. It holds no token and no path, so it travels as JSON. Where the first machine had no
    need to ask, the outcome is "unasked" and `model` is its own copy, which serves the nodes that lack one. Hand on
    `HubTraffic` in the same way, for datasets and uploads.
    """

    name: str
    outcome: Outcome
    detail: str = ""  # the error, the variable that keeps the job offline, or why the Hub was not asked
    obstacle: str = ""  # why it is unreachable, where the user can mend that: "certificate" or "password"
    endpoint: str = ""
    token: str = ""  # where the token that was sent came from; empty if none was
    model: Model | None = None
