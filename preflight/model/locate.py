"""From a model's name to its files on this machine."""

import os
import re
from dataclasses import replace
from pathlib import Path

from preflight.core.plugins import Unavailable
from preflight.core.text import closest
from preflight.facts.model import Model, ModelFiles
from preflight.model.folder import Folder
from preflight.model.headers import absence
from preflight.model.settings import HubSettings, is_hub_id, repository_folder
from preflight.model.weights import with_counts
from preflight.system.files import BadFile, read_json, read_text

SCALES = {"m": 10**6, "b": 10**9, "t": 10**12}
UNFETCHED = ("missing", "no-weights")  # in a cache, the job downloads what is lacking


def locate(name: str, settings: HubSettings, revision: str | None = None, *, base: bool = False) -> ModelFiles:
    """Find the files of a model. A path wins over a size and a Hub id, as it does in from_pretrained.

    `base` says that an adapter named this model, so that it is not taken for an adapter again.
    """
    path = settings.environ.path(name)
    if os.path.isdir(path):
        return _read(name, path, settings, base)
    if os.path.exists(path):
        return _single_file(name, path)
    if found := re.fullmatch(r"(\d{1,6}(?:\.\d{1,6})?) ?([mbt])", name.strip().lower()):
        parameters = round(float(found[1]) * SCALES[found[2]])
        return ModelFiles(name=name, model=Model(name=name, origin="size", parameters=parameters or None))
    if is_hub_id(name) and settings.other_hub:
        return _from_modelscope(name, settings)
    if is_hub_id(name):
        files = _cached(name, settings, revision or "main", base)
        if files.download and not files.adapter:
            return files._replace(lookalike=_lookalike(path))
        return files
    expanded = settings.expand(name)
    if os.path.isdir(expanded):
        return _read(name, expanded, settings, base)._replace(lookalike=expanded)
    if "://" in name:
        return ModelFiles(name=name, unread=(f"{name} is a URL, which is not followed",))
    return ModelFiles(name=name, damage=(absence(path),), lookalike=_lookalike(path))


def _read(name: str, path: Path, settings: HubSettings, base: bool) -> ModelFiles:
    """Read a folder: a model, or an adapter together with its base model."""
    folder = Folder(path)
    if base or not folder.is_adapter():
        return folder.files(name, settings.weights_file)
    adapter = folder.adapter()
    if not adapter.name:
        return adapter._replace(name=name, unread=(*adapter.unread, f"the adapter {name} names no base model"))
    files = locate(adapter.name, settings, base=True)
    if files.model:
        files = files._replace(model=replace(files.model, name=name))
    return files._replace(
        damage=adapter.damage + files.damage,
        unread=adapter.unread + files.unread,
        tokenizer=adapter.tokenizer or files.tokenizer,
        adapter=path,
    )


def _single_file(name: str, path: Path) -> ModelFiles:
    """Take a config.json for a description of the model."""
    if path.suffix.lower() != ".json":
        return ModelFiles(name=name, unread=(f"{name} is a file, not a model's folder or config.json",))
    try:
        config = read_json(path)
        if not isinstance(config, dict):
            raise BadFile("is not a JSON object")
    except BadFile as fault:
        raise Unavailable(f"{name} {fault}", "pass --model") from None
    return ModelFiles(name=name, model=with_counts(Model(name=name, origin="config", config=config)))


def _cached(name: str, settings: HubSettings, revision: str, base: bool) -> ModelFiles:
    """Look in the job's cache. Where that lacks the model, note another cache that has it."""
    own, *others = settings.caches()
    files = _from_cache(name, own, settings, revision, base)
    if not files.download or files.adapter:
        return files
    for cache in others:
        copy = _from_cache(name, cache, settings, revision, base)
        if not copy.download:
            return files._replace(model=copy.model, other_cache=cache)
    return files


def _from_cache(name: str, cache: Path, settings: HubSettings, revision: str, base: bool) -> ModelFiles:
    """Look in one cache as try_to_load_from_cache does, which doesn't strip the ref either."""
    repository = repository_folder(cache, name)
    try:
        commit = read_text(repository / "refs" / revision)
    except (BadFile, Unavailable):
        commit = revision
    snapshot = repository / "snapshots" / commit
    if not commit or not os.path.isdir(snapshot):
        return ModelFiles(name=name, revision=revision, cache=cache, download=True)
    files = _read(name, snapshot, settings, base)
    if files.adapter:
        return files
    lacking = any(damage.kind in UNFETCHED for damage in files.damage)
    if files.model:
        files = files._replace(model=replace(files.model, origin="cache"))
    return files._replace(revision=revision, cache=cache, download=lacking)


def _from_modelscope(name: str, settings: HubSettings) -> ModelFiles:
    cache = settings.expand(settings.env.get("MODELSCOPE_CACHE", "~/.cache/modelscope/hub"))
    for path in (cache / "models" / name, cache / name):
        if os.path.isdir(path):
            files = Folder(path).files(name)
            if not files.damage:
                return files
    return ModelFiles(name=name, unread=(f"{name} comes from {settings.other_hub}, which is not asked",))


def _lookalike(path: Path) -> Path | None:
    """A folder beside this path with nearly its name."""
    try:
        names = {entry.name.lower(): entry.name for entry in os.scandir(path.parent) if entry.is_dir()}
    except (OSError, ValueError):
        return None
    close = closest(path.name.lower(), list(names)[:2000], 0.8)
    return path.parent / names[close] if close else None
