"""For `hub`: the experiment trackers that go online."""

from preflight.core.edits import AnyEdit, TrainerArgument, Variable
from preflight.core.findings import Finding, passed, unknown, warned
from preflight.facts.services import TrackerState

STAY_LOCAL = {
    "wandb": Variable("WANDB_MODE", "offline"),
    "mlflow": Variable("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db"),
    "comet_ml": Variable("COMET_START_ONLINE", 0),
    "neptune": Variable("NEPTUNE_MODE", "offline"),
    "clearml": Variable("CLEARML_OFFLINE_MODE", 1),
}
GIVE_A_KEY = {  # mlflow needs none
    "wandb": "wandb login",
    "comet_ml": "comet login",
    "neptune": "export NEPTUNE_API_TOKEN=...",
    "clearml": "clearml-init",
}


def judge_tracker(state: TrackerState) -> Finding:
    if state.keyless or state.error:
        return _stuck(state)
    if state.unasked:
        return unknown(f"{state.name} was not contacted: {state.unasked}")
    return passed(f"{state.name} answers at {state.host}")


def _stuck(state: TrackerState) -> Finding:
    cause = "Rank 0 would stop or wait as it starts the tracker, and the others with it."
    fix: list[str | AnyEdit]
    if state.keyless:
        summary = f"{state.name} has no API key"
        fix = ["Give it a key:", f"  {GIVE_A_KEY[state.name]}", "Or log to this machine instead:"]
    else:
        summary = f"{state.name} can't reach {state.host}"
        cause = f"Asking {state.host} failed: {state.error}. {cause}"
        fix = ["Log to this machine instead:"]
    fix.append(STAY_LOCAL[state.name])
    if state.implicit:
        cause += f" {state.name} is on because it is installed and report_to names no other."
        fix += ["Or give the Trainer:", TrainerArgument("report_to", "none")]
    return warned(
        summary, cause=cause, fix=fix, fault="environment", transient=not state.keyless, data={"tracker": state.name}
    )
