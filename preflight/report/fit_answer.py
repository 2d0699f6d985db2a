"""`preflight fit`'s answer to "does it fit?", in a few words."""

from typing import NamedTuple

from preflight.core.findings import Finding, Status
from preflight.core.text import size
from preflight.memory.breakdown import Breakdown
from preflight.memory.estimate import GpuNeed
from preflight.memory.room import share

NOT_KNOWN = "Not known whether it fits"
PLACES = {"host-memory": "in host RAM", "checkpoint-save": "when it saves"}


class FitAnswer(NamedTuple):
    verdict: str  # as in "Does not fit"
    detail: str


def answer_of(problems: list[Finding], fit: Breakdown | None) -> FitAnswer:
    """Answer from the worst problem, and among equals from the GPU's."""
    worst = max(problems, key=lambda each: (each.status.severity, each.check == "gpu-memory"), default=None)
    if fit is None:
        reason = next((each for each in problems if each.status is Status.UNKNOWN), worst)
        return FitAnswer(NOT_KNOWN, reason.summary if reason else "no job was estimated")
    if worst and worst.status is Status.UNKNOWN:
        if fit.gpu and fit.budget.gpu is None and worst.check == "gpu-memory":
            need = size(fit.gpu.free.expected)
            return FitAnswer(NOT_KNOWN, f"it needs about {need} a GPU, as {fit.reading}; pass --gpus")
        return FitAnswer(NOT_KNOWN, worst.summary)
    if worst and worst.check in PLACES:
        verdict = "Does not fit" if worst.status is Status.FAIL else "May not fit"
        return FitAnswer(f"{verdict} {PLACES[worst.check]}", worst.summary)
    if fit.gpu and fit.budget.gpu is not None:
        return _gpu_answer(worst, fit, fit.gpu, fit.budget.gpu)
    host = max(fit.host.load.expected, fit.host.train.expected)
    if fit.budget.host is None:
        return FitAnswer(NOT_KNOWN, f"it needs about {size(host)} of host RAM; pass --ram")
    return FitAnswer("Fits", f"{share(host, fit.budget.host)} of host RAM, as {fit.reading}")


def last_line(answer: FitAnswer, problems: list[Finding], fit: Breakdown) -> str:
    """Repeat the verdict where the eye ends, with the largest micro batch if that is what decides."""
    verdict = answer.verdict
    if not problems and fit.gpu and fit.budget.host is None:
        verdict += " the GPUs; the host's RAM was not judged"
    host_is_short = any(each.check == "host-memory" and each.status is Status.FAIL for each in problems)
    if host_is_short:
        return f"{verdict}."
    if fit.largest_micro_batch:
        return f"{verdict}. The largest micro batch is {fit.largest_micro_batch}, at {fit.tokens} tokens."
    if fit.largest_micro_batch == 0 and any(each.status is not Status.UNKNOWN for each in problems):
        return f"{verdict}, even with a micro batch of 1."
    return f"{verdict}."


def _gpu_answer(problem: Finding | None, fit: Breakdown, need: GpuNeed, free: int) -> FitAnswer:
    detail = f"{share(need.free.expected, free)}, as {fit.reading}"
    if problem is None:
        return FitAnswer("Fits", detail)
    if problem.status is Status.FAIL or fit.least_as_read > free:
        return FitAnswer("Does not fit", detail)
    if need.free.expected > free:
        return FitAnswer("Probably does not fit", detail)
    if need.free.high > free:
        return FitAnswer("A tight fit", detail)
    return FitAnswer("May not fit", problem.summary)
