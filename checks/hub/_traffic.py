"""For `hub`: the job's datasets, and its uploads."""

from preflight.core.edits import TrainerArgument
from preflight.core.findings import Finding, flagged, passed, unknown, warned
from preflight.facts.model import HubAnswer, ModelUse
from preflight.facts.training import Training

from ._refusals import TRANSIENT, explain_refusal


def judge_dataset(answer: HubAnswer, use: ModelUse) -> Finding:
    if answer.outcome == "available":
        return passed(f"the Hub offers the dataset {answer.name}")
    if answer.outcome == "unasked":
        return unknown(f"the dataset {answer.name} is not cached; the Hub was not asked: {answer.detail}")
    refusal = explain_refusal(answer, use.tool, "dataset")
    return warned(
        refusal.summary,
        cause=f"Loading {answer.name} would stop the job. {refusal.cause}",
        fix=refusal.fix,
        fault="environment",
        transient=answer.outcome in TRANSIENT,
    )


def judge_upload(answer: HubAnswer, use: ModelUse, training: Training) -> Finding:
    if answer.outcome == "available":
        return passed("the token for push_to_hub is valid", notes=("its rights to the repository were not tried",))
    if answer.outcome == "unasked":
        return unknown(f"push_to_hub was not tried: {answer.detail}")
    reason = answer.detail
    if answer.outcome == "offline":
        reason = f"{answer.detail} is set"
    pushes = training.argument("push_to_hub")
    surely_pushes = pushes is not None and pushes.certain
    surely_refused = answer.outcome in ("offline", "refused")
    return flagged(
        f"push_to_hub can't work: {reason}",
        certain=use.hub and surely_pushes and surely_refused,
        fault="environment",
        cause="The Trainer creates the repository before the first step, and rank 0 would stop there.",
        fix=[
            "Turn push_to_hub off, and upload later:",
            TrainerArgument("push_to_hub", False),
            "Or else:",
            *explain_refusal(answer, use.tool, upload=True).fix,
        ],
        transient=answer.outcome in TRANSIENT,
    )
