"""The datasets that the job fetches from the Hub, and its uploads."""

import os
import re
from dataclasses import replace

from preflight.core.plugins import probe
from preflight.facts.model import HubAnswer
from preflight.facts.recipe import Recipe
from preflight.facts.request import Deadline, Options
from preflight.facts.script import Script
from preflight.facts.services import HubTraffic
from preflight.facts.training import Training
from preflight.model.settings import HubSettings, is_hub_id, repository_folder

MOST_DATASETS = 8


@probe(portable=True)
def hub_traffic(
    training: Training,
    settings: HubSettings,
    options: Options,
    deadline: Deadline,
    script: Script | None,
    recipe: Recipe | None,
) -> HubTraffic:
    if settings.other_hub:
        return HubTraffic()
    fetches = recipe or (script and "datasets" in script.imports)
    names = [name for name in _datasets(training) if not _is_here(name, training, settings)] if fetches else []
    pushes = training.uses_trainer and training.arguments.get("push_to_hub") is True
    return HubTraffic(
        _ask_datasets(names[:MOST_DATASETS], settings, options, deadline) if names else (),
        _ask_upload(training, script, settings, options, deadline) if pushes else None,
    )


def _datasets(training: Training) -> list[str]:
    """Only a name with an owner is taken for the Hub's: a bare one is often the script's own."""
    listed = training.arguments.get("datasets")
    paths = [each.get("path") for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    names = dict.fromkeys(name for name in (training.arguments.get("dataset_name"), *paths) if isinstance(name, str))
    return [name for name in names if "/" in name and is_hub_id(name)]


def _is_here(name: str, training: Training, settings: HubSettings) -> bool:
    """A local path, or in a cache as datasets names it [datasets load.py CachedDatasetModuleFactory]."""
    owner, _, title = name.partition("/")
    snake = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", title).lower()
    roots = (training.model_cache_dir, settings.env.get("HF_DATASETS_CACHE", str(settings.home / "datasets")))
    places = [settings.expand(root) / f"{owner}___{snake}" for root in roots if root]
    places += [repository_folder(cache, name, "datasets") for cache in settings.caches()]
    return any(map(os.path.exists, (settings.environ.path(owner), *places)))


def _ask_datasets(
    names: list[str], settings: HubSettings, options: Options, deadline: Deadline
) -> tuple[HubAnswer, ...]:
    if answer := settings.forbids("", options, dataset=True):
        return tuple(replace(answer, name=name) for name in names)
    from preflight.model.hub import answer_from, get

    replies = get(settings, deadline, *(f"datasets/{name}/resolve/main/README.md" for name in names))
    return tuple(answer_from(name, reply, settings) for name, reply in zip(names, replies, strict=True))


def _ask_upload(
    training: Training, script: Script | None, settings: HubSettings, options: Options, deadline: Deadline
) -> HubAnswer:
    name = str(training.arguments.get("hub_model_id") or os.path.basename(training.output_dir or ""))
    if answer := settings.forbids(name, options):
        return answer
    if isinstance(token := training.arguments.get("hub_token"), str):
        settings = replace(settings, own_token=token)
    elif script and "hub_token" in script.arguments and not script.arguments["hub_token"].certain:
        return HubAnswer(name=name, outcome="unasked", detail="the script computes its hub_token")
    if reason := settings.withheld():
        return HubAnswer(name=name, outcome="unasked", detail=reason)
    if not settings.token()[0] and settings.stored_token()[0]:
        return HubAnswer(name=name, outcome="unasked", detail="HF_HUB_DISABLE_IMPLICIT_TOKEN is set")
    if not settings.token()[0]:
        return HubAnswer(name=name, outcome="refused", detail="no token is set")
    from preflight.model.hub import answer_from, get

    (reply,) = get(settings, deadline, "api/whoami-v2")
    answer = answer_from(name, reply, settings)
    match reply.status, reply.json():
        case 200, {"auth": {"accessToken": {"role": "read"}}}:
            return replace(answer, outcome="refused", detail="the token may only read")
        case 401, _:
            return replace(answer, outcome="refused", detail="the token is not valid")
        case 404, _:
            return replace(answer, outcome="unasked", detail=f"{answer.endpoint} doesn't tell what a token may do")
    return answer
