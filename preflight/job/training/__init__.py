"""Joins the flags, the config files, the script's evidence and our own options into one `Training`."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from preflight.core.text import quote
from preflight.facts.command import Problem
from preflight.facts.job import Job
from preflight.facts.python import PythonEnv
from preflight.facts.recipe import Recipe
from preflight.facts.request import Environ, Options
from preflight.facts.script import Script
from preflight.facts.training import Arguments, DeepSpeed, Setting, Source, Training
from preflight.job import vocabulary
from preflight.job.arguments import file_settings
from preflight.job.training import deepspeed, fields, fsdp
from preflight.job.training.draft import Draft

FIELDS = {field.name for field in dataclasses.fields(Training)}
# Whether the script honours these shows only in what it does with the model.
SHOWN_BY_USE = {*vocabulary.NAMES["model"][1].split(), "torch_dtype", "dtype", "attn_implementation"}


def read_training(
    job: Job,
    arguments: Arguments,
    options: Options,
    environ: Environ,
    *,
    script: Script | None = None,
    recipe: Recipe | None = None,
    python: PythonEnv | None = None,
) -> Training:
    draft = Draft(job, environ, None if recipe else script, python, recipe=bool(recipe))
    if recipe:
        draft.given = _from_recipe(recipe, recipe.arguments)
        draft.problems += recipe.problems
    else:
        draft.given = _honoured(arguments, script)
        draft.problems += _config_problems(arguments, script)
    fields.read(draft)
    fsdp.read(draft)
    deepspeed.read(draft)
    fields.read_script(draft)
    draft.values |= _from_recipe(recipe, recipe.values) if recipe else {}
    _override(draft, options.job_defaults, only_gaps=True)
    _override(draft, options.job, only_gaps=False)
    fields.settle(draft)
    return dataclasses.replace(
        Training(**{name: each.value for name, each in draft.values.items() if each.value is not None}),
        arguments={name: each.value for name, each in draft.given.items()},
        argument_sources={name: each.source for name, each in draft.given.items()},
        arguments_complete=draft.complete,
        argument_defaults={name: each for name, each in fields.defaults(draft).items() if each.certain},
        given=draft.given,
        settings=draft.values,
        dialect=recipe.dialect if recipe else fields.dialect(draft),
        sources={name: each.source for name, each in draft.values.items()},
        problems=tuple(draft.problems),
    )


def _honoured(arguments: Arguments, script: Script | None) -> dict[str, Setting]:
    """A flag is a guess until the script is seen to declare it, or to hand it to a Trainer."""
    declared = script.declared - script.changed - SHOWN_BY_USE - {"bf16", "fp16"} if script else frozenset()
    if script and script.trainer:
        declared -= {"batch_size", *vocabulary.TRAINER_DEFAULTS}
    opened = bool(script and script.opens_config)
    typed = {name: each.guessed(not opened) for name, each in file_settings(arguments).items()} | dict(arguments.flags)
    given = {name: each.guessed(name not in declared) for name, each in typed.items()}
    given |= {name[3:]: each._replace(value=False) for name, each in given.items() if name.startswith("no_")}
    if script and script.arguments_complete:  # then a flag that the Trainer doesn't get has no effect on it
        given = {name: each for name, each in given.items() if name not in vocabulary.TRAINER_DEFAULTS}
    for name, each in script.arguments.items() if script else ():
        if each.certain or each.value is not None or name not in given:
            given[name] = each.guessed(name in SHOWN_BY_USE)
    return given


def _from_recipe(recipe: Recipe, values: Mapping[str, Any]) -> dict[str, Setting]:
    usual = Source("file", recipe.framework)
    return {name: Setting(value, recipe.sources.get(name, usual)) for name, value in values.items()}


def _config_problems(arguments: Arguments, script: Script | None) -> list[Problem]:
    """A script that we can't follow may look for the file elsewhere, or read it with a parser of its own."""
    opened = bool(script and script.opens_config)
    named = any(arguments.file in words for words in arguments.words.values())  # else a .json may be its output
    absent = arguments.refusal == "does not exist" and (named or not str(arguments.file).endswith(".json"))
    written = bool(script and os.path.basename(arguments.file or "") in script.written_files)
    if not arguments.refusal or written or not (opened or absent):
        return []
    return [
        Problem(
            summary=f"{arguments.file} {arguments.refusal}",
            cause="Each rank would stop when it reads its settings.",
            fix=f"Correct {quote(arguments.file)} or its path, which counts from the folder that you launch in.",
            certain=opened,
        )
    ]


def _override(draft: Draft, overrides: Mapping[str, Any], *, only_gaps: bool) -> None:
    for name, value in overrides.items():
        read = draft.values.get(name)
        if name not in FIELDS or value is None or (only_gaps and read and (read.certain or read.value is not None)):
            continue
        source = Source("option", "--" + name.replace("_", "-"))
        draft.values[name] = Setting(tuple(value) if isinstance(value, list) else value, source, read and read.spelling)
    strategy, used = draft.value("strategy") or "ddp", draft.value("deepspeed")
    if strategy.startswith("zero") and not (used and used.strategy == strategy):
        config = {"zero_optimization": {"stage": int(strategy[-1])}}
        made = DeepSpeed(config=config, zero_init=strategy == "zero3")
        draft.values["deepspeed"] = Setting(made, draft.values["strategy"].source)
    elif used and used.strategy != strategy:
        del draft.values["deepspeed"]
        if "offload" not in overrides:
            draft.values.pop("offload", None)
