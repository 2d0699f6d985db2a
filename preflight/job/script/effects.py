"""What the script does besides training: its process groups, its trackers and its call of DeepSpeed."""

from preflight.facts.script import Tracker
from preflight.facts.training import Setting
from preflight.job.script import values
from preflight.job.script.evidence import ScriptEvidence, setting
from preflight.job.script.flow import LibraryCall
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
    """The backend of the process groups, where all are seen to use the same."""
    groups = evidence.named("init_process_group", "init_distributed")
    if not groups:
        argument = evidence.arguments.get("ddp_backend")
        return argument.value if argument and argument.certain else None
    names = [call.get(("backend", "dist_backend"), 0) for call in groups]
    names += [call.keywords["backend"] for call in evidence.named("new_group") if "backend" in call.keywords]
    if all(isinstance(name, str) and name == names[0] for name in names):
        return str(names[0]).lower()
    return None


def distributed(evidence: ScriptEvidence) -> bool | None:
    """Whether it makes a process group; None where that was not seen."""
    if evidence.trainer or any(call.target.name.startswith("torch.distributed") for call in evidence.calls):
        return True
    return False if _never(evidence, b"distributed") else None


def cpu_only(evidence: ScriptEvidence) -> bool:
    """Whether it is seen to use no GPU."""
    asked = [evidence.arguments[name] for name in ("use_cpu", "no_cuda") if name in evidence.arguments]
    if any(each.certain and each.value is True for each in asked):
        return True
    if any(call.get("cpu") is True for call in evidence.named("Accelerator")):
        return True
    return backend(evidence) == "gloo" and _never(evidence, b"cuda", b"device", b".to(")


def _never(evidence: ScriptEvidence, *words: bytes) -> bool:
    """Whether all the code that matters was read, and none of it, reached or not, holds one of these words."""
    reader = evidence.reader
    all_was_read = not reader.unread and not reader.path_extended
    libraries_are_harmless = reader.libraries.keys() <= FAMILIAR - MAY_MAKE_GROUPS
    return all_was_read and libraries_are_harmless and not reader.modules.mention(*words)


def deepspeed_config(evidence: ScriptEvidence) -> Setting | None:
    """The config that deepspeed.initialize gets: as an argument, or from `args.deepspeed_config`."""
    call = _deepspeed_start(evidence)
    if call is None:
        return None
    config = call.get(("config", "config_params"))
    args = call.get("args", 0)
    splits_model = _splits_model(evidence, call)
    flag = evidence.reader.arguments.flags.get("deepspeed_config")
    gets_parsed_flags = isinstance(args, values.LibraryObject) and args.parsed
    if config is None and flag and gets_parsed_flags:
        return flag.guessed(splits_model or not call.reach.certain)
    if isinstance(config, dict) and not values.is_constant(config):
        known_part = {key: value for key, value in config.items() if values.is_constant([key, value])}
        return setting(known_part, call).guessed()
    return setting(config, call).guessed(splits_model)


def zero_is_seen(evidence: ScriptEvidence) -> bool:
    """Whether the config that deepspeed.initialize gets has a known section for ZeRO, whatever else is computed."""
    call = _deepspeed_start(evidence)
    if call is None or not call.reach.certain or _splits_model(evidence, call):
        return False
    config = call.get(("config", "config_params"))
    return isinstance(config, dict) and values.is_constant(config.get("zero_optimization", values.UNKNOWN))


def _deepspeed_start(evidence: ScriptEvidence) -> LibraryCall | None:
    return next((call for call in evidence.calls if call.target.name == "deepspeed.initialize"), None)


def _splits_model(evidence: ScriptEvidence, start: LibraryCall) -> bool:
    """Whether fewer ranks than all share the batch."""
    return start.get(("mpu", "mesh_param")) is not None or bool(evidence.named("PipelineModule"))


def trackers(evidence: ScriptEvidence) -> tuple[Tracker, ...]:
    """The trackers that the script starts, by itself or through an Accelerator."""
    logins = [call for call in evidence.calls if call.target.name == "wandb.login"]
    has_key = any(call.args or call.keywords for call in logins)
    found = []
    for call in evidence.calls:
        if name := TRACKERS.get(call.target.name):
            mode = _wandb_mode(evidence, call) if name == "wandb" else None
            found.append(Tracker(name, call.where, call.reach.certain, mode, has_key))
    if evidence.named("init_trackers"):
        for call in evidence.named("Accelerator"):
            chosen = setting(call.get("log_with"), call)
            names = chosen.value or []
            if not isinstance(names, list):
                names = [names]
            found += [Tracker(str(name), call.where, chosen.certain, None, has_key) for name in names]
    return tuple(dict.fromkeys(found))


def _wandb_mode(evidence: ScriptEvidence, init: LibraryCall) -> str | None:
    mode = init.get("mode", default=evidence.reader.environ.get("WANDB_MODE"))
    if mode is None:
        return None
    return str(mode) if isinstance(mode, str) else "unknown"
