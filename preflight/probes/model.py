"""The model: from this machine's files, and from the Hub only for what they lack."""

from dataclasses import replace

from preflight.core.plugins import Unavailable, probe
from preflight.facts.job import Job
from preflight.facts.model import HubAnswer, Model, ModelFiles, ModelUse
from preflight.facts.python import PythonEnv
from preflight.facts.recipe import Recipe
from preflight.facts.request import Deadline, Environ, Options
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.model.locate import locate
from preflight.model.settings import ROUTE_VARIABLES, HubSettings

TOKEN_ARGUMENTS = ("token", "hf_token", "hf_hub_token", "use_auth_token")
HUB_PREFIXES = ("HF_", "HUGGING", "TRANSFORMERS_CACHE", "TRANSFORMERS_OFFLINE", "XDG_CACHE_HOME")
# Keywords of from_pretrained that pick other files, and that reach the Hub in another way.
OTHER_FILES = {"**", "subfolder", "variant", "use_safetensors", "gguf_file", "from_tf", "from_flax", "vocab_file"}
OTHER_ROUTE = {"**", "token", "use_auth_token", "proxies"}
HF_COMMAND = (0, 34)  # huggingface-cli before


@probe(portable=True)
def hub_settings(
    training: Training, environ: Environ, job: Job, script: Script | None, python: PythonEnv | None
) -> HubSettings:
    scripted = {name: value for name, value in script.environment.items() if value is not None} if script else {}
    tokens = (training.arguments.get(name) for name in TOKEN_ARGUMENTS)
    return HubSettings(
        replace(environ, variables={**job.env, **scripted}),
        python.version("transformers") if python else None,
        training.model_cache_dir,
        next((token for token in tokens if isinstance(token, str) and token.startswith("hf_")), None),
        other_hub=training.model_hub,
        user_variables=environ.variables,
        computed=tuple(name for name in script.environment if name not in scripted) if script else (),
    )


@probe
def model_use(training: Training, script: Script | None, recipe: Recipe | None, python: PythonEnv | None) -> ModelUse:
    """Not portable, so that the files of this machine don't judge a job that runs on another."""
    name = training.model or ""
    seen, described = training.certain("model"), False
    if training.is_option("model"):
        own = script.values.get("model") if script else None
        seen = bool(own and own.certain and own.value == name)
        described = bool(own and own.value not in (None, name))
    if (recipe and recipe.own_layout) or (script and script.changes_folder and not name.startswith("/")):
        seen = False
    calls = [call for call in script.pretrained if call.name == name] if script else []
    keywords = {keyword for call in calls if not call.tokenizer for keyword in call.keywords}
    installed = bool(python and python.version("transformers"))  # its version decides which cache is used
    hub = python.version("huggingface-hub") if python else None
    return ModelUse(
        described=described,
        weights=seen and not keywords & OTHER_FILES,
        config=seen and not keywords & {"config", "**"},
        tokenizer=seen and any(call.tokenizer and not call.keywords & OTHER_FILES for call in calls),
        hub=seen and installed and not keywords & OTHER_ROUTE and not _may_redirect(training, script),
        tool="huggingface-cli" if hub and hub < HF_COMMAND else "hf",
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
    if not training.model:
        raise Unavailable("the command names no model", "pass --model")
    return locate(training.model, settings, training.model_revision)


@probe(portable=True)
def hub_answer(files: ModelFiles, settings: HubSettings, options: Options, deadline: Deadline) -> HubAnswer:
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
    return replace(answer, model=_portable(base))


def _portable(files: ModelFiles) -> Model | None:
    return files.model and replace(files.model, folder=None)


@probe(portable=True)
def model(training: Training, files: ModelFiles, answer: HubAnswer | None) -> Model:
    told = answer.model if answer else None
    candidates = (told, files.model) if files.download and told and told.config else (files.model, told)
    if found := next(filter(None, candidates), None):
        return replace(found, name=training.model or found.name)
    if files.download:
        reason = f"{files.name} is not a folder, in the cache or to be had from the Hub"
    elif files.damage:
        reason = f"{files.damage[0].path} {files.damage[0].detail}"
    else:
        reason = next(iter(files.unread), f"{files.name} has an empty config.json")
    raise Unavailable(reason, "pass --model")
