"""Reads a model's folder as from_pretrained would pick from it."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from preflight.core.plugins import Unavailable
from preflight.core.text import KiB, MiB, listing
from preflight.facts.model import Damage, DamageKind, Model, ModelFiles
from preflight.model.headers import LFS_POINTER, Damaged, Tensor, absence, read_shard
from preflight.model.pipeline import DIFFUSERS_WEIGHTS, PIPELINE_INDEXES, entry_of_part
from preflight.model.weights import ENTRY_FILES, format_of, with_counts
from preflight.system.files import CONFIG_LIMIT, BadFile, read_bytes, read_json

INDEX_LIMIT = 64 * MiB
MOST_SUBFOLDERS = 64  # that are looked into for the parts of a pipeline
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# From the VOCAB_FILES_NAMES of transformers' tokenizers, and the families that need no vocabulary.
VOCABULARIES = (
    "tokenizer.json", ".model", "vocab.json", "vocab.txt", ".tiktoken", "tekken.json", ".spm", ".tokenizer",
    "vocab-src.json", "vocab.pkl", "vocab.bin", "vocab.bpe", ".model.v1", ".model.v2", ".model.v3", ".model.v7",
)  # fmt: skip
BYTEWISE = ("byt5", "myt5", "canine", "perceiver", "dia")


class Folder:
    """Gathers every fault of a folder, so that one of them hides neither the others nor the config."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damage: list[Damage] = []
        self.unread: list[str] = []
        self.names: set[str] = set()
        try:
            self.names = set(os.listdir(path))
        except OSError as error:
            self.unread.append(f"{path} can't be listed: {error.strerror}")

    def files(self, name: str, weights_file: str | None = None) -> ModelFiles:
        """Read the full model that is here. A framework's own `weights_file` counts, if it is here."""
        if parts := self._diffusers_parts():
            return self._pipeline(name, parts)
        config = self.json("config.json")
        model = Model(name=name, origin="folder", folder=self.path, config=config)
        named = weights_file if weights_file in self.names else config.get("transformers_weights")
        entry = self._entry_file((named,) if isinstance(named, str) else ENTRY_FILES)
        tensors: dict[str, Tensor] = {}
        if entry:
            shards, tensors = self._weights(entry)
            model = replace(model, format=format_of(entry), shards=shards)
        model = with_counts(model, tensors)
        if not config and not model.parameters:
            return self._result(name, None)
        return self._result(name, model)

    def adapter(self) -> ModelFiles:
        """The adapter that is here, under the name of its base model."""
        base = self.json(ADAPTER_CONFIG).get("base_model_name_or_path")
        if entry := self._entry_file(ADAPTER_WEIGHTS):
            self._weights(entry)
        return self._result(base if isinstance(base, str) else "", None)

    def is_adapter(self) -> bool:
        """Whether it holds an adapter, and no full model beside that."""
        has_full_model = "config.json" in self.names and not self.names.isdisjoint(ENTRY_FILES)
        return ADAPTER_CONFIG in self.names and not has_full_model

    def json(self, name: str, limit: int = CONFIG_LIMIT) -> dict[str, Any]:
        """Read a JSON object; empty if it is damaged."""
        path = self.path / name
        with self._recording_faults():
            try:
                content = read_json(path, limit)
            except BadFile as fault:
                self._refuse_pointer(path)
                raise Damaged(_kind_of_damage(path), path, str(fault)) from None
            if not isinstance(content, dict):
                raise Damaged("corrupt", path, "is not a JSON object")
            return content
        return {}

    def _diffusers_parts(self) -> list["Folder"]:
        """The folders with the weights of a diffusers model: this one, or its subfolders. Empty for other models."""
        if self.names & {*ENTRY_FILES}:
            return []
        if self._has_diffusers_weights():
            return [self]
        indexed = bool(self.names & PIPELINE_INDEXES)
        if "config.json" in self.names and not indexed:
            return []
        paths = (self.path / name for name in sorted(self.names) if "." not in name)
        folders = [Folder(path) for path in itertools.islice(filter(os.path.isdir, paths), MOST_SUBFOLDERS)]
        # A script that loads part by part never fetches the index into the cache.
        if indexed or any(folder._has_diffusers_weights() for folder in folders):
            return [folder for folder in folders if "config.json" in folder.names or entry_of_part(folder.names)]
        return []

    def _has_diffusers_weights(self) -> bool:
        return any(name.startswith(DIFFUSERS_WEIGHTS) for name in self.names)

    def _pipeline(self, name: str, parts: list["Folder"]) -> ModelFiles:
        """Read a diffusers model. A part without weights is no fault: a script may take it from elsewhere."""
        shards: list[int] = []
        tensors: dict[str, Tensor] = {}
        weighted = []
        for part in parts:
            if entry := entry_of_part(part.names):
                sizes, found = part._weights(entry)
                shards += sizes
                tensors |= {f"{part.path.name}.{key}": tensor for key, tensor in found.items()}
                weighted.append(part.path.name)
            else:
                part.unread.append(f"{name} holds no weights for {part.path.name}, which the job may not need")
        if not weighted:
            return ModelFiles(name=name, damage=(Damage("no-weights", self.path, "has no weights in any part"),))
        model = Model(name=name, origin="folder", folder=self.path, shards=tuple(shards), parts=tuple(weighted))
        return ModelFiles(
            name=name,
            model=with_counts(model, tensors),
            damage=tuple(damage for part in parts for damage in part.damage),
            unread=tuple(reason for part in parts for reason in part.unread),
            tokenizer=True,  # it is a part like the others, which a script names itself
        )

    def _result(self, name: str, model: Model | None) -> ModelFiles:
        vocabularies = sorted(file for file in self.names if file.endswith(VOCABULARIES))
        # tokenizer.json is preferred, so the others may be pointers without harm.
        if "tokenizer.json" in vocabularies:
            vocabularies = ["tokenizer.json"]
        for file in vocabularies:
            with self._recording_faults():
                self._refuse_pointer(self.path / file)
        tokenizer = bool(vocabularies) or self._needs_no_vocabulary()
        return ModelFiles(
            name=name, model=model, damage=tuple(self.damage), unread=tuple(self.unread), tokenizer=tokenizer
        )

    def _needs_no_vocabulary(self) -> bool:
        """Whether the tokenizer works on bytes, or is the model's own code."""
        settings = Folder(self.path).json("tokenizer_config.json")
        config = Folder(self.path).json("config.json")
        if "AutoTokenizer" in str(config.get("auto_map")) or str(config.get("model_type")).startswith(BYTEWISE):
            return True
        return "auto_map" in settings or str(settings.get("tokenizer_class")).lower().startswith(BYTEWISE)

    def _entry_file(self, entries: tuple[str, ...]) -> str | None:
        """The first of these files that is here. Where none is, record why."""
        for name in entries:
            if os.path.isfile(self.path / name):
                return name
        for name in entries:
            if name in self.names:  # such as a link to nothing
                return name
        shards = sorted(name for name in self.names if name.startswith(("model-0", "pytorch_model-0")))
        if shards:
            index = entries[-1]
            if "safetensors" in shards[0] and len(entries) > 1:
                index = entries[1]
            self.damage.append(Damage("missing", self.path / index, "is missing"))
        elif not self.unread:
            held = f"only {listing(sorted(self.names), 4)}" if self.names else "it is empty"
            self.damage.append(Damage("no-weights", self.path, f"has no {entries[0]} ({held})"))
        return None

    def _weights(self, entry: str) -> tuple[tuple[int, ...], dict[str, Tensor]]:
        """The size of each shard and all their tensors; nothing unless every shard is whole."""
        names = self._indexed(entry) if entry.endswith(".json") else [entry]
        sizes = []
        tensors: dict[str, Tensor] = {}
        for name in names:
            with self._recording_faults():
                if f"{name}.aria2" in self.names:
                    raise Damaged("unfinished", self.path / name, "is still being downloaded")
                length, found = read_shard(self.path / name)
                sizes.append(length)
                tensors |= found
        if len(sizes) < len(names):
            return (), {}
        return tuple(sizes), tensors

    def _indexed(self, entry: str) -> list[str]:
        """The shards that an index names."""
        faults_before = len(self.damage) + len(self.unread)
        match self.json(entry, INDEX_LIMIT):
            case {"weight_map": dict(places), "metadata": dict()} if set(map(type, places.values())) == {str}:
                return sorted(set(places.values()))
        if faults_before == len(self.damage) + len(self.unread):
            self.damage.append(Damage("corrupt", self.path / entry, "lacks its weight_map or metadata"))
        return []

    @contextmanager
    def _recording_faults(self) -> Iterator[None]:
        """Add a fault that the block raises to `damage` or `unread`, and go on."""
        try:
            yield
        except Damaged as fault:
            self.damage.append(fault.damage)
        except Unavailable as error:
            self.unread.append(error.reason)

    @staticmethod
    def _refuse_pointer(path: Path) -> None:
        """Raise `Damaged` if the file is a Git LFS pointer."""
        try:
            if read_bytes(path, KiB).startswith(LFS_POINTER):
                raise Damaged("lfs", path, "is a Git LFS pointer")
        except (BadFile, Unavailable):
            return


def _kind_of_damage(path: Path) -> DamageKind:
    """Why a file could not be read as JSON."""
    if absence(path).kind == "forbidden":
        return "forbidden"
    if not os.path.exists(path):
        return "missing"
    if os.path.isfile(path) and not os.access(path, os.R_OK):
        return "forbidden"
    return "corrupt"
