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
WORD_BOUNDARY = r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])"  # in CamelCase


@probe(portable=True)
def hub_traffic(
    training: Training,
    settings: HubSettings,
    options: Options,
    deadline: Deadline,
    script: Script | None,
    recipe: Recipe | None,
) -> HubTraffic:
    """Ask the Hub about the job's datasets that are not here, and about its right to push."""
    if settings.other_hub:
        return HubTraffic()
    uses_datasets = recipe is not None or (script is not None and "datasets" in script.imports)
    names = []
    if uses_datasets:
        names = [name for name in _dataset_names(training) if not _is_here(name, training, settings)]
    datasets = _ask_datasets(names[:MOST_DATASETS], settings, options, deadline)
    upload = None
    if training.uses_trainer and training.arguments.get("push_to_hub") is True:
        upload = _ask_upload(training, script, settings, options, deadline)
    return HubTraffic(datasets, upload)


def _dataset_names(training: Training) -> list[str]:
    """Return the names that have an owner, and so are the Hub's. A bare one is often the script's own."""
    candidates = [training.arguments.get("dataset_name")]
    listed = training.arguments.get("datasets")
    if isinstance(listed, list):
        candidates += [entry.get("path") for entry in listed if isinstance(entry, dict)]
    names = dict.fromkeys(name for name in candidates if isinstance(name, str))
    return [name for name in names if "/" in name and is_hub_id(name)]


def _is_here(name: str, training: Training, settings: HubSettings) -> bool:
    """Whether it is a local path, or in a cache as datasets names it [datasets load.py CachedDatasetModuleFactory]."""
    owner, _, title = name.partition("/")
    snake_case = re.sub(WORD_BOUNDARY, "_", title).lower()
    roots = (training.model_cache_dir, settings.env.get("HF_DATASETS_CACHE", str(settings.home / "datasets")))
    places = [settings.environ.path(owner)]
    places += [settings.expand(root) / f"{owner}___{snake_case}" for root in roots if root]
    places += [repository_folder(cache, name, "datasets") for cache in settings.caches()]
    return any(os.path.exists(place) for place in places)


def _ask_datasets(
    names: list[str], settings: HubSettings, options: Options, deadline: Deadline
) -> tuple[HubAnswer, ...]:
    if not names:
        return ()
    if answer := settings.forbids("", options, dataset=True):
        return tuple(answer._replace(name=name) for name in names)
    from preflight.model.hub import answer_from, get

    replies = get(settings, deadline, *(f"datasets/{name}/resolve/main/README.md" for name in names))
    return tuple(answer_from(name, reply, settings) for name, reply in zip(names, replies, strict=True))


def _ask_upload(
    training: Training, script: Script | None, settings: HubSettings, options: Options, deadline: Deadline
) -> HubAnswer:
    """Ask whether the job's token may push."""
    name = str(training.arguments.get("hub_model_id") or os.path.basename(training.output_dir or ""))
    if answer := settings.forbids(name, options):
        return answer
    token = training.arguments.get("hub_token")
    if isinstance(token, str):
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
            return answer._replace(outcome="refused", detail="the token may only read")
        case 401, _:
            return answer._replace(outcome="refused", detail="the token is not valid")
        case 404, _:
            return answer._replace(outcome="unasked", detail=f"{answer.endpoint} doesn't tell what a token may do")
    return answer
