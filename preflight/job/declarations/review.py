"""Compares all that a job asks of its libraries with their declarations."""

from pathlib import Path

from preflight.facts.command import Problem
from preflight.facts.declarations import HF_PARSER_ROUTES, Handover, KeyReview
from preflight.facts.job import Job
from preflight.facts.python import PythonEnv
from preflight.facts.recipe import Recipe
from preflight.facts.request import Environ
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.job.declarations import trainer
from preflight.job.declarations.classes import Declared, declared_by
from preflight.job.declarations.imported import missing_names
from preflight.job.declarations.source import Installed
from preflight.job.editable import editable_packages


def review(
    job: Job,
    training: Training,
    environ: Environ,
    python: PythonEnv | None,
    script: Script | None,
    recipe: Recipe | None,
    until: float,
) -> KeyReview:
    """Review a job. `until` is on the clock of time.monotonic()."""
    installed = Installed(_search_path(job, environ, python))
    handovers = list(script.handovers) if script else []
    own = recipe.handover if recipe else None
    if own and own.route in HF_PARSER_ROUTES:
        handovers.append(own)
    declarations = {classes: declared_by(installed, classes) for classes in {each.classes for each in handovers}}
    read = [(each, declared) for each in handovers if (declared := declarations[each.classes])]
    checked = [handover.receiver for handover, _ in read]
    unchecked = [each.receiver for each in handovers if not declarations[each.classes]]

    problems = _handover_problems(installed, read)
    if own and own.route not in HF_PARSER_ROUTES:
        from preflight.job.declarations.routes import Surroundings, compare

        comparison = compare(own, Surroundings(installed, job, environ, until))
        problems += comparison.problems
        checked += comparison.checked
        unchecked += comparison.unchecked
    if script:
        problems += missing_names(installed, script.imported, until, certain=not script.may_shadow_libraries)
        problems += trainer.evaluation_without_data(installed, script, training)
    if script and script.trainer_methods:
        from preflight.job.declarations.overrides import stale_overrides

        problems += stale_overrides(installed, script)

    deepspeed_problems: list[Problem] = []
    if training.deepspeed and _is_the_users_config(job, training):
        from preflight.job.declarations import deepspeed

        config = training.deepspeed.config
        sections = deepspeed.read_sections(installed, config)
        certain = training.certain("deepspeed") and not job.framework
        for name, declared in sections.items():
            deepspeed_problems += deepspeed.section_problems(installed, name, config[name], declared, certain)
        if sections:
            checked.append("DeepSpeed")
        else:
            unchecked.append("DeepSpeed")

    return KeyReview(
        problems=tuple({problem.summary: problem for problem in problems}.values()),
        deepspeed_problems=tuple(deepspeed_problems),
        checked=tuple(dict.fromkeys(checked)),
        unchecked=tuple(dict.fromkeys(unchecked)),
    )


def _handover_problems(installed: Installed, read: list[tuple[Handover, Declared]]) -> list[Problem]:
    if not read:
        return []
    from preflight.job.declarations import mistakes

    problems = []
    trainer_arguments = next((pair for pair in read if "output_dir" in pair[1].fields), None)
    for handover, declared in read:
        config = trainer_arguments if handover.receiver.endswith("Trainer") else None
        problems += mistakes.unknown_names(handover, declared, config)
        problems += mistakes.wrong_values(installed, handover, declared)
        problems += trainer.broken_rules(installed, handover, declared)
    return problems


def _search_path(job: Job, environ: Environ, python: PythonEnv | None) -> list[Path]:
    """Return the ranks' sys.path; nothing where a wrapper may yet install other releases."""
    if python is None or python.may_change:
        return []
    folders = []
    if job.program.kind == "module":
        folders.append(environ.cwd)
    elif job.program.kind == "file" and job.program.script:
        folders.append(environ.path(job.program.script).parent)
    folders += [environ.path(folder) for folder in job.env.get("PYTHONPATH", "").split(":") if folder]
    checkouts = [folder.parent for folder in editable_packages(python.site_packages).values()]
    return [*folders, *python.paths, *checkouts]


def _is_the_users_config(job: Job, training: Training) -> bool:
    """Say whether the user wrote DeepSpeed's config. One that accelerate or a framework builds is our likeness."""
    used = training.deepspeed
    if used is None or not used.config:
        return False
    return bool(used.path) or (used.reader in ("trainer", "deepspeed") and not job.framework)
