"""Asks the Hub about a model: its config, its file sizes and its count of parameters. Never its weights."""

import re
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from preflight.facts.model import HubAnswer, Model, Outcome
from preflight.facts.request import Deadline
from preflight.model.folder import ADAPTER_CONFIG
from preflight.model.pipeline import DIFFUSERS_WEIGHTS, PIPELINE_INDEXES, plain_shards
from preflight.model.settings import HubSettings
from preflight.model.weights import described, format_of, main_dtype, quantized_bits
from preflight.system.web import Reply, get_all, get_anonymously, host_of

# By X-Error-Code, then by status [huggingface_hub utils/_http.py hf_raise_for_status]. Without a token that may see
# it, a repository that doesn't exist gives 401.
OUTCOMES: dict[str | int, Outcome] = {
    "GatedRepo": "gated", "RevisionNotFound": "no-revision", "RepoNotFound": "no-repository",
    "EntryNotFound": "available", "EgressLimitReached": "limited",
    200: "available", 401: "no-repository", 403: "refused", 404: "no-repository", 429: "limited",
}  # fmt: skip
NEED_A_TOKEN = ("gated", "refused", "no-repository", "limited")  # with one, the answer may differ
BAD_TOKEN = "Invalid credentials in Authorization header"
WEIGHTS = (r"model(-\d+-of-\d+)?\.safetensors", r"model.*-of-\d+\.safetensors", r"pytorch_model(-\d+-of-\d+)?\.bin")


def ask(name: str, revision: str, settings: HubSettings, deadline: Deadline) -> tuple[HubAnswer, str | None]:
    """The answer, and the base model if this is an adapter."""
    at = quote(revision, safe="")
    files, api = f"{name}/resolve/{at}", f"api/models/{name}"
    config, info, tree = get(settings, deadline, f"{files}/config.json", f"{api}/revision/{at}", f"{api}/tree/{at}")
    sizes = _sizes(tree.json())
    answer = answer_from(name, config, settings)
    if config.status == 404 and sizes:  # a mirror may not send the error code
        answer = replace(answer, outcome="available", detail="")
    if answer.outcome == "no-repository" and config.status == 404 and "x-error-code" not in config.headers:
        (index,) = get(settings, deadline, f"{files}/model_index.json")  # nor list the files
        if index.status == 200:
            answer, sizes = answer_from(name, index, settings), {"model_index.json": len(index.body)}
    if sizes.keys() & PIPELINE_INDEXES:
        (whole_tree,) = get(settings, deadline, f"{api}/tree/{at}?recursive=true")
        sizes = _sizes(whole_tree.json())
        return replace(answer, model=_pipeline(name, sizes, plain_shards(sizes))), None
    if any(path.startswith(DIFFUSERS_WEIGHTS) for path in sizes):  # one part, in a repository of its own
        sizes = {f"model/{path}": size for path, size in sizes.items()}
        return replace(answer, model=_pipeline(name, sizes, plain_shards(sizes))), None
    if ADAPTER_CONFIG in sizes and "config.json" not in sizes:
        match get(settings, deadline, f"{files}/{ADAPTER_CONFIG}")[0].json():
            case {"base_model_name_or_path": str(base)}:
                return answer, base
    return replace(answer, model=_model(name, config.json(), info.json(), sizes)), None


def get(settings: HubSettings, deadline: Deadline, *paths: str) -> list[Reply]:
    urls = [f"{settings.endpoint}/{path}" for path in paths]
    if settings.foreign_route():
        return get_anonymously(urls, settings.environ, settings.user_variables, deadline)
    token = "" if settings.withheld() else settings.token()[0]
    return get_all(urls, settings.environ, deadline, token)


def answer_from(name: str, reply: Reply, settings: HubSettings) -> HubAnswer:
    message = reply.headers.get("x-error-message", "")
    outcome = OUTCOMES.get(reply.headers.get("x-error-code", "")) or OUTCOMES.get(reply.status, "unreachable")
    detail = reply.error or f"HTTP {reply.status}" + (f": {message[:200]}" if message else "")
    if message == BAD_TOKEN:
        outcome = "refused"
    elif outcome == "refused" and not message:  # the Hub gives its reasons, so this is a firewall's
        outcome = "unreachable"
    elif not reply.tried:
        outcome = "unasked"
    elif reply.status == 200 and reply.body.lstrip().startswith(b"<"):
        outcome, detail = "unreachable", "a web page came instead, as from a login portal"
    withheld = settings.withheld()
    if withheld and outcome in NEED_A_TOKEN:
        outcome, detail = "unasked", withheld
    elif outcome != "available" and (variable := settings.unseen_route()):
        outcome, detail = "unasked", f"the script computes {variable}; export it to have that way tried"
    source = "" if withheld else settings.token()[1]
    return HubAnswer(
        name=name,
        outcome=outcome,
        detail=detail,
        obstacle=reply.obstacle,
        endpoint=host_of(settings.endpoint),
        token=source,
    )


def _sizes(tree: Any) -> dict[str, int]:
    sizes = {}
    for entry in tree if isinstance(tree, list) else ():
        match entry:
            case {"path": str(path), "size": int(length)}:
                sizes[path] = length
    return sizes


def _pipeline(name: str, sizes: dict[str, int], shards: list[str]) -> Model:
    parts = tuple(dict.fromkeys(shard.partition("/")[0] for shard in shards))
    return Model(name=name, origin="hub", shards=tuple(sizes[shard] for shard in shards), parts=parts or ("unlisted",))


def _model(name: str, config: Any, info: Any, sizes: dict[str, int]) -> Model | None:
    """A gated model's listing is public, so its size is known even where its config is not."""
    config = config if isinstance(config, dict) else {}
    shards = next(filter(None, (sorted(filter(re.compile(each).fullmatch, sizes)) for each in WEIGHTS)), [])
    counts = {}
    match info:
        case {"safetensors": {"parameters": dict(by_dtype)}}:
            counts = {dtype: number for dtype, number in by_dtype.items() if isinstance(number, int)}
    model = Model(
        name=name,
        origin="hub",
        config=config,
        parameters=None if quantized_bits(config) else sum(counts.values()),
        stored_dtype=main_dtype(counts),
        format=format_of(shards[0]) if shards else None,
        shards=tuple(sizes[shard] for shard in shards),
    )
    return described(model) if config or counts else None
