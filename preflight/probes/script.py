"""What the training script is seen to do."""

import time

from preflight.facts.job import Job
from preflight.facts.python import PythonEnv
from preflight.facts.recipe import Recipe
from preflight.facts.request import Deadline, Environ
from preflight.facts.script import Script
from preflight.facts.training import Arguments
from preflight.plugins import NotApplicable, Unavailable, probe

PATIENCE = 3.0  # seconds


@probe(portable=True)
def script(
    job: Job,
    arguments: Arguments,
    environ: Environ,
    deadline: Deadline,
    python: PythonEnv | None,
    recipe: Recipe | None,
) -> Script:
    if recipe or job.framework:
        raise NotApplicable("a framework runs the job")
    if job.program.script is None:
        raise NotApplicable("no script is named")
    if job.program.kind == "executable" and not job.program.script.endswith(".py"):
        raise Unavailable(f"{job.program.script} is not a Python script, so it is left unread")
    from preflight.job.script import read_script

    return read_script(job, arguments, environ, python, time.monotonic() + min(PATIENCE, deadline.remaining() / 2))
