"""The job's keys and keywords, against what the installed packages declare."""

import time

from preflight.core.plugins import NotApplicable, probe
from preflight.facts.declarations import KeyReview
from preflight.facts.job import Job
from preflight.facts.python import PythonEnv
from preflight.facts.recipe import Recipe
from preflight.facts.request import Deadline, Environ
from preflight.facts.script import Script
from preflight.facts.training import Training

TIMEOUT = 3.0  # seconds


@probe(portable=True)
def key_review(
    job: Job,
    training: Training,
    environ: Environ,
    deadline: Deadline,
    python: PythonEnv | None,
    script: Script | None,
    recipe: Recipe | None,
) -> KeyReview:
    script_uses_libraries = script is not None and bool(script.handovers or script.imported)
    if not (script_uses_libraries or training.deepspeed or (recipe and recipe.handover)):
        raise NotApplicable("the job hands nothing to a library whose declarations we read")
    from preflight.job.declarations.review import review

    return review(job, training, environ, python, script, recipe, time.monotonic() + deadline.allowance(TIMEOUT))
