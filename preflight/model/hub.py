"""Asks the Hub about a model: its config, its file sizes and its count of parameters. Never its weights."""

import re
from typing import Any
from urllib.parse import quote

from preflight.facts.model import HubAnswer, Model, Outcome
from preflight.facts.request import Deadline
from preflight.model.folder import ADAPTER_CONFIG
from preflight.model.pipeline import DIFFUSERS_WEIGHTS, PIPELINE_INDEXES, plain_shards
from preflight.model.settings import HubSettings
from preflight.model.weights import format_of, main_dtype, quantized_bits, with_counts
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
    """Ask about a model. Gives the answer, and the base model if this is an adapter."""
    revision = quote(revision, safe="")
    files_path = f"{name}/resolve/{revision}"
    info_path = f"api/models/{name}/revision/{revision}"
    tree_path = f"api/models/{name}/tree/{revision}"
    config, info, tree = get(settings, deadline, f"{files_path}/config.json", info_path, tree_path)
    sizes = _sizes(tree.json())
    answer = answer_from(name, config, settings)

    # A mirror may send no error code, so that a missing config.json looks like a missing repository.
    if config.status == 404 and sizes:
        answer = answer._replace(outcome="available", detail="")
    is_bare_404 = config.status == 404 and "x-error-code" not in config.headers
    if answer.outcome == "no-repository" and is_bare_404:  # nor may it list the files
        (index,) = get(settings, deadline, f"{files_path}/model_index.json")
        if index.status == 200:
            answer = answer_from(name, index, settings)
            sizes = {"model_index.json": len(index.body)}

    if sizes.keys() & PIPELINE_INDEXES:
        (whole_tree,) = get(settings, deadline, f"{tree_path}?recursive=true")
        return answer._replace(model=_pipeline(name, _sizes(whole_tree.json()))), None
    if any(path.startswith(DIFFUSERS_WEIGHTS) for path in sizes):  # one part, in a repository of its own
        sizes = {f"model/{path}": size for path, size in sizes.items()}
        return answer._replace(model=_pipeline(name, sizes)), None
    if ADAPTER_CONFIG in sizes and "config.json" not in sizes:
        (adapter,) = get(settings, deadline, f"{files_path}/{ADAPTER_CONFIG}")
        match adapter.json():
            case {"base_model_name_or_path": str(base)}:
                return answer, base
    return answer._replace(model=_model(name, config.json(), info.json(), sizes)), None


def get(settings: HubSettings, deadline: Deadline, *paths: str) -> list[Reply]:
    """Fetch these paths from the job's endpoint, with its token where that may be sent."""
    urls = [f"{settings.endpoint}/{path}" for path in paths]
    if settings.foreign_route():
        return get_anonymously(urls, settings.environ, settings.user_variables, deadline)
    token = "" if settings.withheld() else settings.token()[0]
    return get_all(urls, settings.environ, deadline, token)


def answer_from(name: str, reply: Reply, settings: HubSettings) -> HubAnswer:
    """Say what a reply means for the job."""
    message = reply.headers.get("x-error-message", "")
    outcome = OUTCOMES.get(reply.headers.get("x-error-code", "")) or OUTCOMES.get(reply.status, "unreachable")
    detail = reply.error or f"HTTP {reply.status}"
    if message and not reply.error:
        detail += f": {message[:200]}"
    if message == BAD_TOKEN:
        outcome = "refused"
    elif outcome == "refused" and not message:  # the Hub gives its reasons, so this is a firewall's
        outcome = "unreachable"
    elif not reply.tried:
        outcome = "unasked"
    elif reply.status == 200 and reply.body.lstrip().startswith(b"<"):
        outcome, detail = "unreachable", "a web page came instead, as from a login portal"
    withheld = settings.withheld()
    unseen_variable = settings.unseen_route()
    if withheld and outcome in NEED_A_TOKEN:
        outcome, detail = "unasked", withheld
    elif outcome != "available" and unseen_variable:
        outcome, detail = "unasked", f"the script computes {unseen_variable}; export it to have that way tried"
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
    """The size of each file in a repository's listing."""
    if not isinstance(tree, list):
        return {}
    sizes = {}
    for entry in tree:
        match entry:
            case {"path": str(path), "size": int(length)}:
                sizes[path] = length
    return sizes


def _pipeline(name: str, sizes: dict[str, int]) -> Model:
    shards = plain_shards(sizes)
    parts = tuple(dict.fromkeys(shard.partition("/")[0] for shard in shards))
    return Model(name=name, origin="hub", shards=tuple(sizes[shard] for shard in shards), parts=parts or ("unlisted",))


def _model(name: str, config: Any, info: Any, sizes: dict[str, int]) -> Model | None:
    """Describe a model from the replies. A gated one's listing is public, so its size is known without its config."""
    if not isinstance(config, dict):
        config = {}
    shards = _weight_files(sizes)
    counts = {}
    match info:
        case {"safetensors": {"parameters": dict(by_dtype)}}:
            counts = {dtype: number for dtype, number in by_dtype.items() if isinstance(number, int)}
    if not config and not counts:
        return None
    model = Model(
        name=name,
        origin="hub",
        config=config,
        parameters=None if quantized_bits(config) else sum(counts.values()),
        stored_dtype=main_dtype(counts),
        format=format_of(shards[0]) if shards else None,
        shards=tuple(sizes[shard] for shard in shards),
    )
    return with_counts(model)


def _weight_files(sizes: dict[str, int]) -> list[str]:
    """The files of the first layout in `WEIGHTS` that the repository has."""
    for pattern in WEIGHTS:
        files = sorted(path for path in sizes if re.fullmatch(pattern, path))
        if files:
            return files
    return []
