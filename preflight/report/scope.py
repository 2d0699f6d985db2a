"""How deep an inspection went, so that its verdict claims no more than was looked at."""

from preflight.core.findings import Finding, Status
from preflight.core.text import listing
from preflight.facts.command import Command
from preflight.facts.job import Job
from preflight.facts.recipe import Recipe
from preflight.facts.script import Script
from preflight.facts.training import Training

SMOKE_HINT = "To try it on a miniature of the model: --smoke"


def what_was_not_tried(
    command: Command, job: Job | None, script: Script | None, recipe: Recipe | None, smoke: Finding | None
) -> str:
    """Return the sentences that stand above a verdict without blockers. `smoke` is that check's first finding."""
    if smoke is None or smoke.status is Status.SKIP:
        can_be_tried = bool(command.words) and not command.elsewhere
        return f"{_what_was_read(command, job, script, recipe)} {SMOKE_HINT if can_be_tried else ''}".strip()
    if smoke.status is not Status.PASS:
        return "The smoke run did not show that the job works."
    if not_tried := smoke.data.get("not_tried"):
        return f"The smoke run did not try {listing(not_tried, most=12)}."
    return ""


def _what_was_read(command: Command, job: Job | None, script: Script | None, recipe: Recipe | None) -> str:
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
