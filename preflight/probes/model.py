"""The model: from this machine's files, and from the Hub only for what they lack."""

from dataclasses import replace

from preflight.core.plugins import Unavailable, probe
from preflight.facts.job import Job
from preflight.facts.model import HubAnswer, Model, ModelFiles, ModelUse
from preflight.facts.observed import Observed
from preflight.facts.python import PythonEnv
from preflight.facts.recipe import Recipe
from preflight.facts.request import Deadline, Environ, Options
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.knowledge import versions
from preflight.model.locate import locate
from preflight.model.settings import ROUTE_VARIABLES, HubSettings

TOKEN_ARGUMENTS = ("token", "hf_token", "hf_hub_token", "use_auth_token")
HUB_PREFIXES = ("HF_", "HUGGING", "TRANSFORMERS_CACHE", "TRANSFORMERS_OFFLINE", "XDG_CACHE_HOME")
# Keywords of from_pretrained that pick other files, and that reach the Hub in another way.
OTHER_FILES = {"**", "subfolder", "variant", "use_safetensors", "gguf_file", "from_tf", "from_flax", "vocab_file"}
STORAGE_KEYS = ("dtype", "torch_dtype", "quantization_config", "auto_map")  # of a config
OTHER_ROUTE = {"**", "token", "use_auth_token", "proxies"}


@probe(portable=True)
def hub_settings(
    training: Training,
    environ: Environ,
    job: Job,
    script: Script | None,
    python: PythonEnv | None,
    recipe: Recipe | None,
) -> HubSettings:
    """Gather what decides where the job's models come from."""
    variables = dict(job.env)
    computed = []
    if script:
        for name, value in script.environment.items():
            if value is None:
                computed.append(name)
            else:
                variables[name] = value
    transformers = python.installed("transformers") if python else None
    return HubSettings(
        environ=replace(environ, variables=variables),
        transformers=transformers.release if transformers else None,
        cache_dir=training.model_cache_dir,
        own_token=_token_in_arguments(training),
        other_hub=training.model_hub,
        weights_file=recipe.weights_file if recipe else None,
        user_variables=environ.variables,
        computed=tuple(computed),
    )


def _token_in_arguments(training: Training) -> str | None:
    for name in TOKEN_ARGUMENTS:
        token = training.arguments.get(name)
        if isinstance(token, str) and token.startswith("hf_"):
            return token
    return None


@probe
def model_use(training: Training, script: Script | None, recipe: Recipe | None, python: PythonEnv | None) -> ModelUse:
    """Say what the job is seen to load by the model's name.

    Not portable, so that the files of this machine don't judge a job that runs on another.
    """
    name = training.model or ""
    in_script = script.values.get("model") if script else None
    described = False
    if training.is_option("model"):  # --model is ours, so the script must load that name too
        surely_loaded = bool(in_script and in_script.certain and in_script.value == name)
        described = bool(in_script and in_script.value not in (None, name))
    else:
        surely_loaded = training.certain("model") and not training.is_observed("model")  # it says nothing of the files
    has_own_layout = bool(recipe and recipe.own_layout)
    may_mean_another_folder = bool(script and script.changes_folder) and not name.startswith("/")
    tool = "hf" if versions.HUB_COMMAND_IS_HF.holds_for(python) else "huggingface-cli"
    if not surely_loaded or has_own_layout or may_mean_another_folder:
        return ModelUse(described=described, tool=tool, moves=may_mean_another_folder)

    calls = [call for call in script.pretrained if call.name == name] if script else []
    keywords: set[str] = set()
    for call in calls:
        if not call.tokenizer:
            keywords |= call.keywords
    cache_is_known = bool(python and python.installed("transformers"))  # its version decides which is used
    return ModelUse(
        described=described,
        weights=keywords.isdisjoint(OTHER_FILES),
        config=keywords.isdisjoint({"config", "**"}),
        tokenizer=any(call.tokenizer and call.keywords.isdisjoint(OTHER_FILES) for call in calls),
        hub=cache_is_known and keywords.isdisjoint(OTHER_ROUTE) and not _may_redirect(training, script),
        tool=tool,
    )


def _may_redirect(training: Training, script: Script | None) -> bool:
    """Whether the job may log in, or choose a cache, an endpoint or a revision that was not read."""
    for field in ("model_cache_dir", "model_revision"):
        if (getattr(training, field) or field in training.sources) and not training.certain(field):
            return True
    if script is None:  # a framework has keys of its own for these
        return True
    changed = any(name.startswith(HUB_PREFIXES) or name.upper() in ROUTE_VARIABLES for name in script.environment)
    return changed or bool(script.imports & {"huggingface_hub", "dotenv", "modelscope"})


@probe(portable=True)
def model_files(training: Training, settings: HubSettings) -> ModelFiles:
    """Find what this machine holds of the model."""
    if not training.model:
        raise Unavailable("the command names no model", "pass --model")
    return locate(training.model, settings, training.model_revision)


@probe(portable=True)
def hub_answer(files: ModelFiles, settings: HubSettings, options: Options, deadline: Deadline) -> HubAnswer:
    """Ask the Hub about a model that the job would download, or about its base if it is an adapter."""
    if not files.download:
        return HubAnswer(name=files.name, outcome="unasked", detail="another machine has it", model=_portable(files))
    if answer := settings.forbids(files.name, options):
        return answer
    from preflight.model.hub import ask

    answer, base_name = ask(files.name, files.revision, settings, deadline)
    if not base_name:
        return answer
    base = locate(base_name, settings, base=True)
    if base.download:
        return ask(base.name, base.revision, settings, deadline)[0]
    return answer._replace(model=_portable(base))


def _portable(files: ModelFiles) -> Model | None:
    """The model without this machine's path."""
    if files.model is None:
        return None
    return replace(files.model, folder=None)


@probe(portable=True)
def model(training: Training, files: ModelFiles, answer: HubAnswer | None, observed: Observed | None) -> Model:
    """Describe the model from its files here, or from the Hub or a smoke run where those know more."""
    from_hub = answer.model if answer else None
    found = files.model or from_hub
    if files.download and from_hub and from_hub.config:
        found = from_hub
    if observed and observed.config and not training.is_option("model"):
        found = _as_built(found or Model(name=files.name, origin="config"), observed)
    if found:
        return replace(found, name=training.model or found.name)
    if files.download:
        reason = f"{files.name} is not a folder, in the cache or to be had from the Hub"
    elif files.damage:
        reason = f"{files.damage[0].path} {files.damage[0].detail}"
    else:
        reason = next(iter(files.unread), f"{files.name} has an empty config.json")
    raise Unavailable(reason, "pass --model")


def _as_built(stored: Model, observed: Observed) -> Model:
    """Give a model the sizes with which the script built it, such as fewer layers or a larger vocabulary."""
    config = dict(observed.config or {})
    if stored.config:  # only the files say how the weights are stored
        config = {name: value for name, value in config.items() if name not in STORAGE_KEYS}
        config |= {name: stored.config[name] for name in STORAGE_KEYS if name in stored.config}
    return replace(stored, config=config, parameters=observed.parameters, exact=observed.parameters is not None)
