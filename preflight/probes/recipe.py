"""A framework's own description of the job."""

from preflight.core.plugins import NotApplicable, probe
from preflight.facts.gpus import Gpus
from preflight.facts.job import Job
from preflight.facts.python import PythonEnv
from preflight.facts.recipe import Recipe
from preflight.facts.request import Environ
from preflight.job.context import Context
from preflight.job.frameworks import read_recipe


@probe(portable=True, essential=True)
def recipe(job: Job, environ: Environ, python: PythonEnv | None, gpus: Gpus | None) -> Recipe:
    found = read_recipe(job, Context(environ=environ, python=python, gpus=gpus))
    if found is None:
        raise NotApplicable("the job is no framework's")
    return found
