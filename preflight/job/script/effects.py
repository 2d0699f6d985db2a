"""What the script does besides training: its process groups, its trackers and its call of DeepSpeed."""

from typing import Any

from preflight.facts.script import Tracker
from preflight.facts.training import Setting
from preflight.job.script import values
from preflight.job.script.evidence import ScriptEvidence, setting
from preflight.job.script.modules import FAMILIAR

TRACKERS = {
    **{f"{name}.init": name for name in ("wandb", "swanlab", "trackio")},
    "mlflow.start_run": "mlflow",
    "comet_ml.Experiment": "comet_ml",
    "comet_ml.start": "comet_ml",
    "neptune.init_run": "neptune",
    "clearml.Task.init": "clearml",
}
MAY_MAKE_GROUPS = {"transformers", "trl", "accelerate", "deepspeed", "importlib"}


def backend(evidence: ScriptEvidence) -> str | None:
    groups = evidence.named("init_process_group", "init_distributed")
    named = [call.get(("backend", "dist_backend"), 0) for call in groups]
    named += [call.keywords["backend"] for call in evidence.named("new_group") if "backend" in call.keywords]
    if groups:
        return str(named[0]).lower() if all(isinstance(name, str) and name == named[0] for name in named) else None
    chosen = evidence.arguments.get("ddp_backend")
    return chosen.value if chosen and chosen.certain else None


def distributed(evidence: ScriptEvidence) -> bool | None:
    if evidence.trainer or any(call.target.name.startswith("torch.distributed") for call in evidence.calls):
        return True
    return False if _never(evidence, b"distributed") else None


def cpu_only(evidence: ScriptEvidence) -> bool:
    asked = [evidence.arguments[name] for name in ("use_cpu", "no_cuda") if name in evidence.arguments]
    if any(each.certain and each.value is True for each in asked):
        return True
    if any(call.get("cpu") is True for call in evidence.named("Accelerator")):
        return True
    return backend(evidence) == "gloo" and _never(evidence, b"cuda", b"device", b".to(")


def _never(evidence: ScriptEvidence, *words: bytes) -> bool:
    """Whether all the code that matters was read, and none of it, reached or not, holds one of these words."""
    reader = evidence.reader
    closed = not (reader.unread or reader.path_extended) and reader.libraries.keys() <= FAMILIAR - MAY_MAKE_GROUPS
    return closed and not any(word in source for word in words for source in reader.modules.sources)


def deepspeed_config(evidence: ScriptEvidence) -> Setting | None:
    """deepspeed.initialize takes its config as an argument, or from `args.deepspeed_config`."""
    call = next((call for call in evidence.calls if call.target.name == "deepspeed.initialize"), None)
    if call is None:
        return None
    config, args = call.get(("config", "config_params")), call.get("args", 0)
    divided = call.get(("mpu", "mesh_param")) is not None or bool(
        evidence.named("PipelineModule")
    )  # fewer ranks share the batch
    flag = evidence.reader.arguments.flags.get("deepspeed_config")
    if config is None and flag and isinstance(args, values.LibraryObject) and args.parsed:
        return flag.guessed(divided or not call.reach.certain)
    if isinstance(config, dict) and not values.is_constant(config):
        return setting(
            {key: value for key, value in config.items() if values.is_constant([key, value])}, call
        ).guessed()
    return setting(config, call).guessed(divided)


def trackers(evidence: ScriptEvidence) -> tuple[Tracker, ...]:
    logins = [call for call in evidence.calls if call.target.name == "wandb.login"]
    has_key = any(call.args or call.keywords for call in logins)
    found = []
    for call in evidence.calls:
        if name := TRACKERS.get(call.target.name):
            mode: Any = call.get("mode", None, evidence.reader.environ.get("WANDB_MODE")) if name == "wandb" else None
            mode = values.plain(mode) if isinstance(mode, str | None) else "unknown"
            found.append(Tracker(name, call.where, call.reach.certain, mode, has_key))
    for call in evidence.named("Accelerator") if evidence.named("init_trackers") else ():
        chosen = setting(call.get("log_with"), call)
        names = chosen.value if isinstance(chosen.value, list) else [chosen.value] * bool(chosen.value)
        found += [Tracker(str(name), call.where, chosen.certain, None, has_key) for name in names]
    return tuple(dict.fromkeys(found))
