"""What the job trains, and how."""

from preflight.core.plugins import probe
from preflight.facts.job import Job
from preflight.facts.observed import Observed
from preflight.facts.python import PythonEnv
from preflight.facts.recipe import Recipe
from preflight.facts.request import Environ, Options
from preflight.facts.script import Script
from preflight.facts.training import Arguments, Training


@probe(portable=True)
def arguments(job: Job, environ: Environ) -> Arguments:
    from preflight.job.arguments import read_arguments

    return read_arguments(job.program.arguments, environ)


@probe(portable=True, essential=True)
def training(
    job: Job,
    arguments: Arguments,
    options: Options,
    environ: Environ,
    script: Script | None,
    recipe: Recipe | None,
    python: PythonEnv | None,
    observed: Observed | None,
) -> Training:
    from preflight.job.training import read_training

    return read_training(
        job, arguments, options, environ, script=script, recipe=recipe, python=python, observed=observed
    )
