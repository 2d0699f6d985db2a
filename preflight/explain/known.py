"""The advice for an error that is in the table of known issues, which `check` reads too."""

import re
from collections.abc import Mapping

from preflight.core.edits import AnyEdit, DeepSpeedKey, Line, TrainerArgument, plain_text
from preflight.explain.catalog import Advice
from preflight.knowledge.issues.row import KnownIssue

# By the check that reports an issue: its cause, where the log's own lines name none.
CAUSES = {
    "packages": "packages",
    "deepspeed-config": "config",
    "launch": "config",
    "precision": "precision",
    "cuda-stack": "gpu-architecture",
    "nccl": "nccl-library",
    "tokenizer": "tokenizer",
    "data": "data",
    "resume": "resume",
}


def advice_of(issue: KnownIssue, versions: Mapping[str, str], general: Advice) -> Advice:
    """Word an issue's advice with no job at hand. A version that was not seen is given as the range with the fault."""
    shown = {package: versions.get(package, wanted) for package, wanted in issue.versions.items()}
    needs_the_job = any(name not in shown for name in re.findall(r"\{([\w-]+)", issue.summary))
    summary = general.summary if needs_the_job else issue.summary.format_map(shown)

    opening = "This is a known issue."
    if issue.versions:
        releases = " with ".join(f"{package} {wanted}" for package, wanted in issue.versions.items())
        opening = f"This is a known issue of {releases}."
    fix = "\n".join([f"{opening} {issue.cause}", *map(_step_text, issue.steps())])
    return Advice(summary=summary, fix=fix, check=issue.check)


def _step_text(step: str | AnyEdit) -> str:
    if isinstance(step, DeepSpeedKey):
        return "  " + Line("json key", step.name, step.value, "the DeepSpeed config").text
    if isinstance(step, TrainerArgument):
        return "  " + Line("flag", f"--{step.name}", step.value).text
    if not isinstance(step, str) and step.value is None:
        return f"  # remove {step.name}"
    return plain_text([step])
