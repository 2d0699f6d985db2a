"""Lets what a smoke run saw overrule what was read."""

from typing import Any

from preflight.facts.observed import Observed
from preflight.facts.training import DeepSpeed, Setting, Source, Trained, Training
from preflight.job.training.draft import Draft

SOURCE = Source("observed")
# These are seen in the call that asks for them. A framework may go on to change them, as its reader knows.
ASKED_FOR = ("weights_dtype", "precision", "attention", "optimizer", "strategy", "offload", "fsdp")
FROZEN_LAYERS = "frozen layers"
SECOND_MODEL = "a second model"


def overrule(draft: Draft, observed: Observed) -> None:
    values = dict(observed.values)
    if _model_was_read(draft, observed):
        values.pop("model", None)
    if _is_certain(draft, "strategy") and draft.value("strategy") != values.get("strategy"):
        values.pop("fsdp", None)
        values.pop("offload", None)
    if draft.value("gradient_checkpointing") and _is_certain(draft, "gradient_checkpointing"):
        values.pop("gradient_checkpointing", None)  # it may be a kind that only GPUs engage
    for field, value in values.items():
        if field not in ASKED_FOR or not _is_certain(draft, field):
            _take(draft, field, value)
    _match_deepspeed(draft)
    _take_parameters(draft, observed)
    _take_lengths(draft, observed)
    has_one_model = draft.value("objective") in (None, "sft")
    if has_one_model and len(observed.models) > 1:
        _take(draft, "unmodelled", (*(draft.value("unmodelled") or ()), SECOND_MODEL))


def _is_certain(draft: Draft, field: str) -> bool:
    return field in draft.settings and draft.settings[field].certain


def _take(draft: Draft, field: str, value: Any) -> None:
    """Make a value certain. A spelling is kept only with the value that it spells: another had no effect."""
    read = draft.settings.get(field)
    if read is None or read.value not in (value, None):
        draft.settings[field] = Setting(value, SOURCE)
    elif read.value is None or not read.certain:
        draft.settings[field] = Setting(value, SOURCE, read.spelling)


def _model_was_read(draft: Draft, observed: Observed) -> bool:
    """Say whether the name that was read stands. A framework may load it by another, such as its cached folder."""
    if not _is_certain(draft, "model"):
        return False
    is_another_of_its_models = draft.value("model") in observed.models
    return draft.has_recipe or not is_another_of_its_models


def _match_deepspeed(draft: Draft) -> None:
    """Drop a DeepSpeed config that the job was only guessed to use. Its stage is filled in later."""
    strategy, used = draft.settings.get("strategy"), draft.value("deepspeed")
    if strategy is None or strategy.source != SOURCE:
        return
    if used and used.strategy != strategy.value:
        del draft.settings["deepspeed"]
    if strategy.value.startswith("zero") and not draft.value("deepspeed"):
        config = {"zero_optimization": {"stage": int(strategy.value.removeprefix("zero"))}}
        draft.settings["deepspeed"] = Setting(DeepSpeed(config=config, zero_init=strategy.value == "zero3"), SOURCE)


def _take_parameters(draft: Draft, observed: Observed) -> None:
    if not observed.trainable_parameters or "tuning" not in observed.values:
        return
    method = {field: draft.value(field) for field in ("tuning", "lora_rank", "lora_targets")}
    seen = Training(**{field: value for field, value in method.items() if value is not None})
    _take(draft, "trained", Trained(observed.trainable_parameters, seen.method))
    features = draft.value("unmodelled") or ()
    if FROZEN_LAYERS in features:  # they are counted now
        _take(draft, "unmodelled", tuple(feature for feature in features if feature != FROZEN_LAYERS))


def _take_lengths(draft: Draft, observed: Observed) -> None:
    """Take the longest row for the length. The longest of a sample may only raise it."""
    longest, read = observed.longest_row, draft.settings.get("seq_len")
    if not longest or draft.value("packed"):
        return
    limit = read.value if read else None
    spelling = read.spelling if read and (limit is None or longest <= limit) else None
    if observed.longest_is_known:
        draft.settings["seq_len"] = Setting(longest, SOURCE, spelling)
    elif limit is not None and longest > limit:
        draft.settings["seq_len"] = Setting(longest, Source("guess", "the smoke run's rows"))
    if observed.sure_length:
        _take(draft, "sure_length", observed.sure_length)
