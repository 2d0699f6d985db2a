"""From a model's name to its files on this machine."""

import os
import re
from dataclasses import replace
from pathlib import Path

from preflight.core.plugins import Unavailable
from preflight.core.text import closest
from preflight.facts.model import Damage, Model, ModelFiles
from preflight.model.folder import Folder
from preflight.model.settings import HubSettings, is_hub_id, repository_folder
from preflight.model.weights import described
from preflight.system.files import BadFile, read_json, read_text

SCALES = {"m": 10**6, "b": 10**9, "t": 10**12}
UNFETCHED = ("missing", "no-weights")  # in a cache, the job downloads what is lacking


def locate(name: str, settings: HubSettings, revision: str | None = None, *, base: bool = False) -> ModelFiles:
    """A path wins over a size and a Hub id, as it does in from_pretrained."""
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
        return replace(files, lookalike=_lookalike(path)) if files.download and not files.adapter else files
    if os.path.isdir(expanded := settings.expand(name)):
        return replace(_read(name, expanded, settings, base), lookalike=expanded)
    if "://" in name:
        return ModelFiles(name=name, unread=(f"{name} is a URL, which is not followed",))
    return ModelFiles(name=name, damage=(absence(path),), lookalike=_lookalike(path))


def _read(name: str, path: Path, settings: HubSettings, base: bool) -> ModelFiles:
    folder = Folder(path)
    if base or not folder.is_adapter():
        return folder.files(name)
    adapter = folder.adapter()
    if not adapter.name:
        return replace(adapter, name=name, unread=(*adapter.unread, f"the adapter {name} names no base model"))
    files = locate(adapter.name, settings, base=True)
    return replace(
        files,
        model=files.model and replace(files.model, name=name),
        damage=adapter.damage + files.damage,
        unread=adapter.unread + files.unread,
        tokenizer=adapter.tokenizer or files.tokenizer,
        adapter=path,
    )


def _single_file(name: str, path: Path) -> ModelFiles:
    if path.suffix.lower() != ".json":
        return ModelFiles(name=name, unread=(f"{name} is a file, not a model's folder or config.json",))
    try:
        if not isinstance(config := read_json(path), dict):
            raise BadFile("is not a JSON object")
    except BadFile as fault:
        raise Unavailable(f"{name} {fault}", "pass --model") from None
    return ModelFiles(name=name, model=described(Model(name=name, origin="config", config=config)))


def _cached(name: str, settings: HubSettings, revision: str, base: bool) -> ModelFiles:
    own, *others = settings.caches()
    files = _from_cache(name, own, settings, revision, base)
    for cache in others if files.download and not files.adapter else ():
        if not (copy := _from_cache(name, cache, settings, revision, base)).download:
            return replace(files, model=copy.model, other_cache=cache)
    return files


def _from_cache(name: str, cache: Path, settings: HubSettings, revision: str, base: bool) -> ModelFiles:
    """As try_to_load_from_cache, which doesn't strip the ref either."""
    repository = repository_folder(cache, name)
    try:
        commit = read_text(repository / "refs" / revision)
    except (BadFile, Unavailable):
        commit = revision
    if not commit or not os.path.isdir(snapshot := repository / "snapshots" / commit):
        return ModelFiles(name=name, revision=revision, cache=cache, download=True)
    files = _read(name, snapshot, settings, base)
    if files.adapter:
        return files
    lacking = any(damage.kind in UNFETCHED for damage in files.damage)
    model = files.model and replace(files.model, origin="cache")
    return replace(files, model=model, revision=revision, cache=cache, download=lacking)


def _from_modelscope(name: str, settings: HubSettings) -> ModelFiles:
    cache = settings.expand(settings.env.get("MODELSCOPE_CACHE", "~/.cache/modelscope/hub"))
    copies = (Folder(path).files(name) for path in (cache / "models" / name, cache / name) if os.path.isdir(path))
    unseen = ModelFiles(name=name, unread=(f"{name} comes from {settings.other_hub}, which is not asked",))
    return next((files for files in copies if not files.damage), unseen)


def absence(path: Path) -> Damage:
    try:
        os.stat(path)
    except PermissionError:
        return Damage("forbidden", path, "can't be read: permission denied")
    except (OSError, ValueError):
        pass
    return Damage("absent", path, "is a link to nothing" if os.path.islink(path) else "does not exist")


def _lookalike(path: Path) -> Path | None:
    try:
        names = {entry.name.lower(): entry.name for entry in os.scandir(path.parent) if entry.is_dir()}
    except (OSError, ValueError):
        return None
    close = closest(path.name.lower(), list(names)[:2000], 0.8)
    return path.parent / names[close] if close else None
