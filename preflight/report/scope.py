"""How deep an inspection went, so that its verdict claims no more than was looked at."""

from preflight.facts.command import Command
from preflight.facts.job import Job
from preflight.facts.recipe import Recipe
from preflight.facts.script import Script
from preflight.facts.training import Training


def what_was_not_tried(command: Command, job: Job | None, script: Script | None, recipe: Recipe | None) -> str:
    """Return the sentence that stands above a verdict without blockers."""
    if not command.words and job is None:
        return "No job was given, so only the hardware and the system were checked."
    if not command.words:
        return "The job was judged by its description alone; no script was read or run."
    if command.elsewhere:
        return f"The job runs behind {command.elsewhere}, where we did not look."
    if recipe:
        return f"Some of {recipe.framework}'s settings were read. The job was not run."
    if script and script.unread:
        return "The script was read in part, and not run."
    if script:
        return "The script was read, not run."
    return "The job's code was neither read nor run."


def job_is_hidden(command: Command, job: Job | None, script: Script | None, training: Training | None) -> bool:
    """Tell whether the command shows so little of its job that the passes are about the machine only."""
    if not command.words:
        return False
    if command.elsewhere or job is None:
        return True
    model_is_named = bool(training and training.model)
    return not job.launcher.known and not script and not model_is_named
