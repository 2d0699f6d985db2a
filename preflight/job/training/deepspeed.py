"""Finds DeepSpeed's config, and reads from it the fields of `Training` that it decides."""

import os
from collections.abc import Mapping
from typing import Any

from preflight.core.edits import Spelling
from preflight.facts.training import DeepSpeed, DeepSpeedReader, Setting, Source
from preflight.job import vocabulary
from preflight.job.arguments import number_or_text, truth
from preflight.job.training import deepspeed_file
from preflight.job.training.draft import Draft

CONFIG_ARGUMENTS = ("deepspeed", "deepspeed_config", "ds_config")
RENAMED_VARIABLES = {"config_file": "deepspeed_config_file", "zero3_init": "zero3_init_flag"}
PRECISION_SECTIONS = {"fp16": "fp16", "bf16": "bf16", "bfloat16": "bf16"}
BATCH_KEYS = {"micro_batch": "train_micro_batch_size_per_gpu", "gradient_accumulation": "gradient_accumulation_steps"}
PARALLELISM = {"tensor parallelism": "tensor_parallel.autotp_size", "sequence parallelism": "sequence_parallel_size"}


def read(draft: Draft) -> None:
    given, reader = _find(draft)
    if given is None:
        return
    used = _resolve(draft, given, reader)
    if used is None:
        draft.derive("deepspeed", DeepSpeed(), given.guessed())
        return
    if used.path and given.certain:
        given = Setting(None, Source("file", given.value))
    script_edits_it = bool(draft.script and draft.script.edits_deepspeed)
    draft.derive("deepspeed", used, given.guessed(script_edits_it))
    zero = given
    if reader == "deepspeed" and draft.script and draft.script.zero_is_seen:
        zero = Setting(None, Source("script", given.source.where))
    draft.derive("strategy", used.strategy, zero)
    draft.derive("offload", _offload_of(used), zero)
    for section, precision in PRECISION_SECTIONS.items():
        if used.get(f"{section}.enabled") is True and draft.value("precision") in (None, "fp32"):
            draft.derive("precision", precision, given)
    _read_batch(draft, given, used)
    for kind, key in PARALLELISM.items():
        size = vocabulary.positive(used.get(key))
        if size and size > 1:
            earlier = draft.value("unmodelled") or ()
            draft.derive("unmodelled", (*earlier, kind), given)


def _find(draft: Draft) -> tuple[Setting | None, DeepSpeedReader | None]:
    """Return the config, as a name or a mapping, and its reader where that is seen."""
    by_hand = draft.script.deepspeed if draft.script else None
    if by_hand and by_hand.value is not None:
        return by_hand, "deepspeed"
    for name in CONFIG_ARGUMENTS:
        given = draft.given.get(name)
        if given is None or not given.value or not isinstance(given.value, str | Mapping):
            continue
        has_trainer = draft.has_recipe or bool(draft.trainer)
        if name == "deepspeed" and given.certain and has_trainer:
            return given, "trainer"
        return given.guessed(), None
    launch = _accelerate_settings(draft)
    if launch is not None and by_hand is None:
        return draft.from_accelerate(_accelerates_config(launch), "ACCELERATE_USE_DEEPSPEED"), "accelerate"
    if stage := vocabulary.first(draft.given, ("zero_stage", "zero"), vocabulary.natural):
        device = "cpu" if vocabulary.switched_on(draft.given, "offload", "adam_offload") else "none"
        config = {"zero_optimization": {"stage": stage.value, "offload_optimizer": {"device": device}}}
        return Setting(config, stage.source).guessed(not draft.has_recipe), None
    return by_hand or vocabulary.switched_on(draft.given, "deepspeed"), None


def _resolve(draft: Draft, given: Setting, reader: DeepSpeedReader | None) -> DeepSpeed | None:
    """Return the config as DeepSpeed will get it; None where it was not read."""
    if draft.is_written(given.value):
        return None
    config, path = given.value, None
    if isinstance(config, str):
        if os.path.exists(draft.environ.path(config)):
            path = draft.environ.path(config)
        config = deepspeed_file.load(draft, given, reader)
    if not isinstance(config, Mapping):
        return None
    may_partition = reader != "deepspeed"
    if reader == "accelerate":
        launch = _accelerate_settings(draft) or {}
        config = _filled_in(config, launch)
        may_partition = bool(truth(launch.get("zero3_init_flag", True)))
    zero_init = may_partition and DeepSpeed(config=config).strategy == "zero3"
    return DeepSpeed(path=path, config=config, zero_init=zero_init, reader=reader)


def _accelerate_settings(draft: Draft) -> dict[str, Any] | None:
    """Return accelerate's settings for DeepSpeed, from its launcher or its variables; None if it doesn't use it."""
    launch, env = draft.job.accelerate, draft.job.env
    if launch and launch.distributed_type == "DEEPSPEED":
        return {name: value for name, value in launch.deepspeed.items() if value is not None}
    if not truth(env.get("ACCELERATE_USE_DEEPSPEED")):
        return None
    settings = {}
    for variable, value in env.items():
        if variable.startswith("ACCELERATE_"):
            name = variable.lower().removeprefix("accelerate_").removeprefix("deepspeed_")
            settings[RENAMED_VARIABLES.get(name, name)] = value
    return settings


def _accelerates_config(launch: Mapping[str, Any]) -> str | dict[str, Any]:
    """Return the file that accelerate is given, or else the config that it builds."""
    file = launch.get("deepspeed_config_file")
    if file and file != "none":
        return str(file)
    return {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": number_or_text(launch.get("gradient_accumulation_steps", "auto")),
        "gradient_clipping": number_or_text(launch.get("gradient_clipping", "auto")),
        "zero_optimization": {
            "stage": "auto",
            "offload_optimizer": {"device": "auto"},
            "offload_param": {"device": "auto"},
            "stage3_gather_16bit_weights_on_model_save": "auto",
        },
    }


def _filled_in(config: Mapping[str, Any], launch: Mapping[str, Any]) -> Mapping[str, Any]:
    """Put accelerate's own settings in the place of "auto" among ZeRO's."""
    zero = config.get("zero_optimization")
    if not isinstance(zero, Mapping):
        return config
    values = {
        "stage": number_or_text(launch.get("zero_stage", 2)),
        "stage3_gather_16bit_weights_on_model_save": bool(truth(launch.get("zero3_save_16bit_model"))),
    }
    filled = {key: value for key, value in values.items() if zero.get(key) == "auto"}
    for key in ("offload_optimizer", "offload_param"):
        if DeepSpeed(config=zero).get(f"{key}.device") == "auto":
            filled[key] = {**zero[key], "device": launch.get(f"{key}_device", "none")}
    return {**config, "zero_optimization": {**zero, **filled}}


def _offload_of(used: DeepSpeed) -> str:
    if used.strategy == "zero3" and _offloads(used, "offload_param", old_switch="cpu_offload_params"):
        return "all"
    if used.strategy != "ddp" and _offloads(used, "offload_optimizer", old_switch="cpu_offload"):
        return "optimizer"
    return "none"


def _offloads(used: DeepSpeed, section: str, *, old_switch: str) -> bool:
    device = used.get(f"zero_optimization.{section}.device")
    return device in ("cpu", "nvme") or used.get(f"zero_optimization.{old_switch}") is True


def _read_batch(draft: Draft, given: Setting, used: DeepSpeed) -> None:
    """Take the config's sizes where the job sets none."""
    for field, key in BATCH_KEYS.items():
        size = vocabulary.positive(used.config.get(key))
        is_set = field in draft.settings and draft.settings[field].source.kind != "default"
        if size is None or is_set:
            continue
        spelling = Spelling("json key", key, used.path.name, str(used.path)) if used.path else None
        loader_may_differ = field == "micro_batch"  # the script may well have one of its own
        draft.take(field, Setting(size, given.source, spelling).guessed(loader_may_differ))
