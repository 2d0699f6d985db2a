"""What the training script is seen to do."""

import time
from dataclasses import replace

from preflight.core.plugins import NotApplicable, Unavailable, probe
from preflight.facts.gpus import Gpus
from preflight.facts.job import Job, Launch, Spawn
from preflight.facts.python import PythonEnv
from preflight.facts.recipe import Recipe
from preflight.facts.request import Deadline, Environ
from preflight.facts.script import Script
from preflight.facts.training import Arguments

TIMEOUT = 3.0  # seconds


@probe(portable=True)
def script(
    job: Job,
    arguments: Arguments,
    environ: Environ,
    deadline: Deadline,
    python: PythonEnv | None,
    recipe: Recipe | None,
    spawn: Spawn | None,
) -> Script:
    """Read the script of a job that no framework runs."""
    if recipe or job.framework:
        raise NotApplicable("a framework runs the job")
    if job.program.script is None:
        raise NotApplicable("no script is named")
    if job.program.kind == "executable" and not job.program.script.endswith(".py"):
        raise Unavailable(f"{job.program.script} is not a Python script, so it is left unread")
    from preflight.job.script import read_script

    return read_script(job, arguments, environ, python, _until(deadline), spawn.gpus if spawn else None)


@probe(portable=True)
def spawn(launch: Launch, environ: Environ, deadline: Deadline, python: PythonEnv | None, gpus: Gpus | None) -> Spawn:
    """Find the ranks that the script starts, in a first reading: `Job` depends on this, and `Script` on `Job`."""
    job = launch.job
    if job is None or job.launcher.starts_ranks or job.per_task or job.framework or not job.program.script:
        raise NotApplicable("no script is left to start the ranks")
    from preflight.job.arguments import read_arguments
    from preflight.job.script import read_spawn

    visible = len(gpus.visible_to(job)) if gpus else 0
    alone = replace(job, nproc_per_node=1, nnodes=1, min_nodes=1)
    arguments = read_arguments(job.program.arguments, environ)
    found = read_spawn(alone, arguments, environ, python, _until(deadline), visible or None)
    if found is None:
        raise NotApplicable("the script starts no ranks")
    return found._replace(gpus=visible or None)


def _until(deadline: Deadline) -> float:
    return time.monotonic() + deadline.allowance(TIMEOUT)
