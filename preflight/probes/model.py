"""The model: from this machine's files, and from the Hub only for what they lack."""

from dataclasses import replace

from preflight.facts.job import Job
from preflight.facts.model import HubAnswer, Model, ModelFiles
from preflight.facts.python import PythonEnv
from preflight.facts.request import Deadline, Environ, Options
from preflight.facts.training import Training
from preflight.model.locate import locate
from preflight.model.settings import HubSettings
from preflight.plugins import Unavailable, probe

TOKEN_ARGUMENTS = ("token", "hf_token", "hf_hub_token", "use_auth_token")


@probe(portable=True)
def hub_settings(training: Training, environ: Environ, job: Job | None, python: PythonEnv | None) -> HubSettings:
    tokens = (training.arguments.get(name) for name in TOKEN_ARGUMENTS)
    return HubSettings(
        replace(environ, variables=job.env) if job else environ,
        python.version("transformers") if python else None,
        training.model_cache_dir,
        next((token for token in tokens if isinstance(token, str) and token.startswith("hf_")), None),
    )


@probe(portable=True)
def model_files(training: Training, settings: HubSettings) -> ModelFiles:
    if not training.model:
        raise Unavailable("the command names no model", "pass --model")
    return locate(training.model, settings, training.model_revision)


@probe(portable=True)
def hub_answer(files: ModelFiles, settings: HubSettings, options: Options, deadline: Deadline) -> HubAnswer:
    if not files.download:
        return HubAnswer(name=files.name, outcome="unasked", detail="another machine has it", model=_portable(files))
    if settings.offline:
        return HubAnswer(name=files.name, outcome="offline", detail=settings.offline)
    if options.offline:
        return HubAnswer(name=files.name, outcome="unasked", detail="--offline is set")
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
        reason = f"{files.name} is not a folder or in the cache, and the Hub gave no config"
    elif files.damage:
        reason = f"{files.damage[0].path} {files.damage[0].detail}"
    else:
        reason = next(iter(files.unread), f"{files.name} has an empty config.json")
    raise Unavailable(reason, "pass --model with a size, such as 7B")
