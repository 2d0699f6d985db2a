"""DeepSpeed's config, read as whoever gets it first would read it.

The Trainer and accelerate take strict JSON from a file, inline or as base64 [accelerate 1.16 utils/deepspeed.py].
DeepSpeed takes Hjson from a file, where it refuses repeated keys, or as base64 [DeepSpeed 0.20 runtime/config.py].
"""

import base64
import json
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal

from preflight.core.edits import Spelling
from preflight.core.plugins import Unavailable
from preflight.core.text import KiB, quote, shorten
from preflight.facts.command import Problem
from preflight.facts.training import DeepSpeed, Setting, Source
from preflight.job import vocabulary
from preflight.job.arguments import number_or_text, truth
from preflight.job.training.draft import Draft
from preflight.system.files import BadFile, read_json, read_text

Reader = Literal["trainer", "accelerate", "deepspeed"]
HJSON_LIMIT = 256 * KiB  # its parser is pure Python


def read(draft: Draft) -> None:
    given, reader = _find(draft)
    if given is None:
        return
    config, path = given.value, None
    if draft.is_written(config):
        config = None
    if isinstance(config, str):
        path = draft.environ.path(config) if os.path.exists(draft.environ.path(config)) else None
        config = _load(draft, given, reader)
    if not isinstance(config, Mapping):
        draft.set("deepspeed", given.guessed(), DeepSpeed())
        return
    launcher = _accelerate_settings(draft) if reader == "accelerate" else None
    config = _filled_in(config, launcher) if launcher is not None else config
    strategy = DeepSpeed(config=config).strategy
    partitioned = reader != "deepspeed" and truth((launcher or {}).get("zero3_init_flag", True))
    used = DeepSpeed(path=path, config=config, zero_init=strategy == "zero3" and bool(partitioned), reader=reader)
    if path and given.certain:
        given = Setting(None, Source("file", given.value))
    draft.set("deepspeed", given, used)
    draft.set("strategy", given, strategy)
    if draft.script and draft.script.edits_deepspeed:
        draft.values["deepspeed"] = draft.values["deepspeed"].guessed()
    _take_fields(draft, given, used)


def _find(draft: Draft) -> tuple[Setting | None, Reader | None]:
    """The config, as a name or a mapping, and its reader where that is seen."""
    if draft.script and draft.script.deepspeed and draft.script.deepspeed.value is not None:
        return draft.script.deepspeed, "deepspeed"
    by_hand = draft.script and draft.script.deepspeed
    for name in ("deepspeed", "deepspeed_config", "ds_config"):
        given = draft.given.get(name)
        if given and given.value and isinstance(given.value, str | Mapping):
            trainer = (
                name == "deepspeed" and given.certain and (draft.recipe or (draft.script and draft.script.trainer))
            )
            return given.guessed(not trainer), "trainer" if trainer else None
    if (launcher := _accelerate_settings(draft)) is not None and not by_hand:
        file = launcher.get("deepspeed_config_file")
        config = str(file) if file and file != "none" else _built_by_accelerate(launcher)
        return draft.launched(config, "ACCELERATE_USE_DEEPSPEED"), "accelerate"
    if stage := vocabulary.first(draft.given, "zero_stage zero", vocabulary.natural):
        offload = {"device": "cpu" if vocabulary.switched_on(draft.given, "offload adam_offload") else "none"}
        config = {"zero_optimization": {"stage": stage.value, "offload_optimizer": offload}}
        return Setting(config, stage.source).guessed(not draft.recipe), None
    return by_hand or vocabulary.switched_on(draft.given, "deepspeed"), None


def _accelerate_settings(draft: Draft) -> dict[str, Any] | None:
    settings, env = draft.job.accelerate, draft.job.env
    if settings and settings.distributed_type == "DEEPSPEED":
        return {name: value for name, value in settings.deepspeed.items() if value is not None}
    if not truth(env.get("ACCELERATE_USE_DEEPSPEED")):
        return None
    renamed = {"config_file": "deepspeed_config_file", "zero3_init": "zero3_init_flag"}
    names = {name: name.lower().removeprefix("accelerate_").removeprefix("deepspeed_") for name in env}
    return {renamed.get(names[name], names[name]): env[name] for name in env if name.startswith("ACCELERATE_")}


def _built_by_accelerate(launcher: Mapping[str, Any]) -> dict[str, Any]:
    zero = {"stage": "auto", "offload_optimizer": {"device": "auto"}, "offload_param": {"device": "auto"}}
    return {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": number_or_text(launcher.get("gradient_accumulation_steps", "auto")),
        "gradient_clipping": number_or_text(launcher.get("gradient_clipping", "auto")),
        "zero_optimization": zero | {"stage3_gather_16bit_weights_on_model_save": "auto"},
    }


def _filled_in(config: Mapping[str, Any], launcher: Mapping[str, Any]) -> Mapping[str, Any]:
    """accelerate's own settings take the place of "auto" among ZeRO's."""
    if not isinstance(zero := config.get("zero_optimization"), Mapping):
        return config
    values = {
        "stage": number_or_text(launcher.get("zero_stage", 2)),
        "stage3_gather_16bit_weights_on_model_save": bool(truth(launcher.get("zero3_save_16bit_model"))),
    }
    filled = {key: value for key, value in values.items() if zero.get(key) == "auto"}
    for key in ("offload_optimizer", "offload_param"):
        if DeepSpeed(config=zero).get(f"{key}.device") == "auto":
            filled[key] = {**zero[key], "device": launcher.get(f"{key}_device", "none")}
    return {**config, "zero_optimization": {**zero, **filled}}


def _take_fields(draft: Draft, given: Setting, used: DeepSpeed) -> None:
    away = ("cpu", "nvme")
    weights = (
        used.get("zero_optimization.offload_param.device") in away
        or used.get("zero_optimization.cpu_offload_params") is True
    )
    optimizer = (
        used.get("zero_optimization.offload_optimizer.device") in away
        or used.get("zero_optimization.cpu_offload") is True
    )
    strategy = used.strategy
    offload = "all" if weights and strategy == "zero3" else "optimizer" if optimizer and strategy != "ddp" else "none"
    draft.set("offload", given, offload)
    for key, precision in (("fp16", "fp16"), ("bf16", "bf16"), ("bfloat16", "bf16")):
        if used.get(f"{key}.enabled") is True and draft.value("precision") in (None, "fp32"):
            draft.set("precision", given, precision)
    batch = {"micro_batch": "train_micro_batch_size_per_gpu", "gradient_accumulation": "gradient_accumulation_steps"}
    for field, key in batch.items():
        size = vocabulary.positive(used.config.get(key))
        unset = field not in draft.values or draft.values[field].source.kind == "default"
        if size and unset:  # a loader of the script's own may well use another size
            spelling = Spelling("json key", key, used.path.name, str(used.path)) if used.path else None
            draft.values[field] = Setting(size, given.source, spelling).guessed(field == "micro_batch")
    if (vocabulary.positive(used.get("tensor_parallel.autotp_size")) or 1) > 1:
        draft.set("unmodelled", given, (*(draft.value("unmodelled") or ()), "tensor parallelism"))
    if (vocabulary.positive(used.get("sequence_parallel_size")) or 1) > 1:
        draft.set("unmodelled", given, (*(draft.value("unmodelled") or ()), "sequence parallelism"))


def _load(draft: Draft, given: Setting, reader: Reader | None) -> Any:
    """What a reader that we didn't see would refuse is a problem only if both would."""
    name = shorten(given.value, 60)
    refusals = []
    for strict in (reader != "deepspeed",) if reader else (True, False):
        try:
            config = _parse(draft, given.value, strict)
        except BadFile as refusal:
            refusals.append(str(refusal))
            continue
        except (Unavailable, RecursionError):
            return None
        if isinstance(config, Mapping):
            return config
        refusals.append("does not hold a JSON object")
    if not reader and not name.endswith("json") and refusals[0] == "does not exist":
        return None  # may be a name that the script knows, such as zero2
    cause = "Each rank would stop when it reads DeepSpeed's config."
    if reader in ("trainer", "accelerate") and "valid JSON" in refusals[0]:
        cause += " Unlike DeepSpeed, the Trainer and accelerate allow no comments and no trailing commas."
    absent = refusals[0] == "does not exist"
    fix = "Correct its path, which counts from the folder that you launch in." if absent else f"Correct {quote(name)}."
    moves = bool(draft.script and draft.script.changes_folder) and absent
    certain = (given.certain or given.source.where == "--deepspeed") and not moves
    draft.problems.append(Problem(summary=f"{name} {refusals[0]}", cause=cause, fix=fix, certain=certain))
    return _lenient(draft, given.value)


def _lenient(draft: Draft, name: str) -> Any:
    """The other checks can still judge the job that is meant."""
    import hjson

    try:
        return hjson.loads(read_text(draft.environ.path(name), HJSON_LIMIT)) or None
    except (BadFile, Unavailable, ValueError, IndexError, RecursionError):
        return None


def _parse(draft: Draft, name: str, strict: bool) -> Any:
    path = draft.environ.path(name)
    if os.path.exists(path):
        return read_json(path) if strict else _hjson(read_text(path, HJSON_LIMIT))
    inline = name.lstrip().startswith("{")
    try:
        text = name if inline and strict else base64.urlsafe_b64decode(name).decode()
        if text.lstrip().startswith("{"):
            return json.loads(text) if strict else _hjson(text, repeats=True)
    except ValueError:
        pass
    raise BadFile("is not valid JSON" if inline and strict else "does not exist")


def _hjson(text: str, repeats: bool = False) -> Any:
    import hjson

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, times in Counter(key for key, _ in pairs).items():
            if times > 1 and not repeats:
                raise BadFile(f'repeats the key "{key}", which DeepSpeed refuses')
        return dict(pairs)

    try:
        return hjson.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, IndexError, OverflowError) as error:
        raise BadFile(f"is not valid Hjson: {error}") from None
