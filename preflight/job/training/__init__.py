"""Joins the flags, the config files, the script's evidence and our own options into one `Training`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from preflight.core.text import quote
from preflight.facts.command import Problem
from preflight.facts.job import Job
from preflight.facts.observed import Observed
from preflight.facts.python import PythonEnv
from preflight.facts.recipe import Recipe
from preflight.facts.request import Environ, Options
from preflight.facts.script import Script
from preflight.facts.training import Arguments, DeepSpeed, Dialect, Setting, Source, Training
from preflight.job import vocabulary
from preflight.job.arguments import file_settings, negated
from preflight.job.training import deepspeed, fields, fsdp, reconcile
from preflight.job.training.draft import Draft
from preflight.knowledge import versions

FIELDS = {field.name for field in dataclasses.fields(Training)}
# Whether the script honours these shows only in what it does with the model.
SHOWN_BY_USE = {*vocabulary.NAMES["model"].names, "torch_dtype", "dtype", "attn_implementation"}


def read_training(
    job: Job,
    arguments: Arguments,
    options: Options,
    environ: Environ,
    *,
    script: Script | None = None,
    recipe: Recipe | None = None,
    python: PythonEnv | None = None,
    observed: Observed | None = None,
) -> Training:
    """Read what is trained. Each step may overrule those before it."""
    if recipe:
        draft = Draft(job, environ, None, python, has_recipe=True)
        draft.given = dict(recipe.arguments)
        draft.problems += recipe.problems
    else:
        draft = Draft(job, environ, script, python, has_recipe=False)
        draft.given = _given_to_script(arguments, script)
        draft.problems += _config_problems(arguments, draft)
        if script:
            draft.problems += script.problems
    fields.read(draft)
    fsdp.read(draft)
    deepspeed.read(draft)
    reconcile.with_script(draft)
    if recipe:
        draft.settings |= recipe.settings
    if observed:
        from preflight.job.training.observed import overrule

        overrule(draft, observed)
    _apply_options(draft, options.job_defaults, only_gaps=True)
    _apply_options(draft, options.job, only_gaps=False)
    reconcile.settle(draft)
    return Training(
        **{name: each.value for name, each in draft.settings.items() if each.value is not None},
        arguments={name: each.value for name, each in draft.given.items()},
        arguments_complete=draft.arguments_complete,
        argument_defaults={name: each for name, each in fields.defaults(draft).items() if each.certain},
        given=draft.given,
        settings=draft.settings,
        dialect=recipe.dialect if recipe else _script_dialect(draft),
        problems=tuple(draft.problems),
    )


def _given_to_script(arguments: Arguments, script: Script | None) -> dict[str, Setting]:
    """Return what the job sets. A flag is a guess until the script is seen to declare it, or to hand it on."""
    opens_config = bool(script and script.opens_config)
    typed = {name: each.guessed(not opens_config) for name, each in file_settings(arguments).items()}
    if script:
        typed |= script.config
    typed |= arguments.flags
    honoured = _honoured_names(script)
    given = {name: each.guessed(name not in honoured) for name, each in typed.items()}
    given |= {name.removeprefix("no_"): negated(each) for name, each in given.items() if name.startswith("no_")}
    if script is None:
        return given
    if script.arguments_complete:  # then a flag that the Trainer doesn't get has no effect on it
        given = {name: each for name, each in given.items() if name not in vocabulary.TRAINER_DEFAULTS}
    for name, each in script.arguments.items():
        if each.certain or each.value is not None or name not in given:
            given[name] = each.guessed(name in SHOWN_BY_USE)
    return given


def _honoured_names(script: Script | None) -> frozenset[str]:
    """Return the options that surely have their effect, once the script declares them."""
    if script is None:
        return frozenset()
    honoured = script.declared - script.changed - SHOWN_BY_USE - {"bf16", "fp16"}
    if script.trainer:
        honoured -= {"batch_size", *vocabulary.TRAINER_DEFAULTS}
    return honoured


def _config_problems(arguments: Arguments, draft: Draft) -> list[Problem]:
    """Report a bad config file. A script that we can't follow may look elsewhere, or have a parser of its own."""
    if arguments.file is None or not arguments.refusal or draft.is_written(arguments.file):
        return []
    opened = bool(draft.script and draft.script.opens_config)
    named_by_flag = any(arguments.file in words for words in arguments.words.values())
    may_be_output = arguments.file.endswith(".json") and not named_by_flag
    if not opened and (may_be_output or not arguments.file_missing):
        return []
    return [
        Problem(
            summary=f"{arguments.file} {arguments.refusal}",
            cause="Each rank would stop when it reads its settings.",
            fix=f"Correct {quote(arguments.file)} or its path, which counts from the folder that you launch in.",
            certain=opened,
        )
    ]


def _apply_options(draft: Draft, options: Mapping[str, Any], *, only_gaps: bool) -> None:
    """Take what our own options say of the job. It keeps its spellings."""
    for name, value in options.items():
        if name not in FIELDS or value is None:
            continue
        read = draft.settings.get(name, Setting(None, Source("guess")))
        is_gap = read.value is None and not read.certain
        if only_gaps and not is_gap:
            continue
        source = Source("option", "--" + name.replace("_", "-"))
        draft.settings[name] = Setting(tuple(value) if isinstance(value, list) else value, source, read.spelling)
    _match_deepspeed_to_strategy(draft, keep_offload="offload" in options)


def _match_deepspeed_to_strategy(draft: Draft, *, keep_offload: bool) -> None:
    strategy = draft.value("strategy") or "ddp"
    used = draft.value("deepspeed")
    if used and used.strategy == strategy:
        return
    if strategy.startswith("zero"):
        config = {"zero_optimization": {"stage": int(strategy.removeprefix("zero"))}}
        draft.derive("deepspeed", DeepSpeed(config=config, zero_init=strategy == "zero3"), draft.settings["strategy"])
    elif used:
        del draft.settings["deepspeed"]
        if not keep_offload:
            draft.settings.pop("offload", None)


def _script_dialect(draft: Draft) -> Dialect:
    """Return how a script's job would set what it leaves alone."""
    pattern = draft.script.argument_spelling if draft.script else None
    spellings = {}
    if pattern and versions.TRAINER_HAS_LIGER.holds_for(draft.python):
        spellings["fused_loss"] = pattern.named("use_liger_kernel")
    return Dialect(
        script_read=draft.script is not None,
        fields=spellings,
        trainer=pattern,
        lacks_torch=draft.script is not None and "torch" not in draft.script.imports,
        dtype_keyword="dtype" if versions.DTYPE_IS_THE_KEYWORD.holds_for(draft.python) else "torch_dtype",
    )
