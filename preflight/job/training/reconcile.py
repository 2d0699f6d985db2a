"""Weighs what the script is seen to do against the flags, and fills in what follows from the rest."""

from preflight.facts.training import Setting, Source
from preflight.job.training.draft import Draft

TURNED_ON_BY_EITHER = ("gradient_checkpointing", "fused_loss")  # by the Trainer's argument, or by a call
DECIDED_BY_THE_SCRIPT = ("micro_batch", "optimizer")  # its own loader or optimizer need not obey the flag
PLAIN_VALUES = {"strategy": "ddp", "precision": "fp32"}  # what a job has that asks for nothing
SAVINGS = (True, "flash", "qlora")
PATHS = ("model", "output_dir", "data_files")


def with_script(draft: Draft) -> None:
    """Let what the script is seen to do overrule a flag. What it only may do fills a gap."""
    if draft.script is None:
        return
    for field, seen in draft.script.values.items():
        draft.take(field, _merged(field, seen, draft.settings.get(field)))
    if draft.script.model_changer:
        _doubt_the_model(draft, draft.script.model_changer)


def _merged(field: str, seen: Setting, typed: Setting | None) -> Setting:
    """Choose between what was `seen` in the script and what was `typed` in flags or files."""
    if typed is None:
        return seen
    if field == "unmodelled":
        return Setting((*typed.value, *seen.value), seen.source)
    if field in PLAIN_VALUES and typed.value != PLAIN_VALUES[field]:
        script_asks_for_more = seen.certain and seen.value != PLAIN_VALUES[field]
        return seen if script_asks_for_more else typed
    if field == "gradient_checkpointing" and typed.value and not seen.certain:
        return typed  # it is on either way
    if seen.certain or typed.source.kind == "default":
        if seen.spelling is None and seen.value == typed.value:
            return seen._replace(spelling=typed.spelling)
        return seen
    if field in TURNED_ON_BY_EITHER and typed.certain and not typed.value:
        return seen
    if field in DECIDED_BY_THE_SCRIPT and seen.value != typed.value:
        return typed.guessed()
    return typed


def _doubt_the_model(draft: Draft, where: str) -> None:
    """Allow for unread code that may cast, freeze, quantise or patch the model. It is not taken to undo a saving."""
    for field in ("weights_dtype", "tuning", "attention", *TURNED_ON_BY_EITHER):
        read = draft.settings.get(field)
        if read and read.certain and read.value not in SAVINGS:
            # Such code may shrink a job with adapters further, but it leaves the adapters on.
            draft.settings[field] = read._replace(source=Source("guess", where, asked=read.value == "lora"))


def settle(draft: Draft) -> None:
    """Fill in what follows from the rest."""
    _settle_precision(draft)
    if draft.changes_folder:  # a relative path may then mean another file
        for field in PATHS:
            path = draft.settings.get(field)
            if path and path.source.kind != "option":
                draft.settings[field] = path.guessed()
    if draft.has_recipe or _surely_unsharded(draft):
        draft.settings.setdefault("strategy", Setting("ddp", Source("default")))
    if strategy := draft.settings.get("strategy"):
        draft.settings.setdefault("offload", Setting("none", Source("default")).guessed(not strategy.certain))


def _settle_precision(draft: Draft) -> None:
    """Let a job with 16-bit weights and no autocast compute in the weights' type."""
    weights = draft.settings.get("weights_dtype")
    if weights is None or weights.value not in ("fp16", "bf16") or "pure" in draft.settings:
        return
    precision = draft.settings.get("precision")
    if precision and (precision.value != "fp32" or precision.source.kind == "option"):
        return
    basis = weights.guessed(precision is None or not precision.certain)
    draft.derive("precision", weights.value, basis)
    draft.derive("pure", True, basis)


def _surely_unsharded(draft: Draft) -> bool:
    script = draft.script
    if script is None or script.unread or script.model_changer:
        return False
    may_shard = set(draft.value("unmodelled") or ()) - {"frozen layers"}
    if script.deepspeed or may_shard:
        return False
    if any(name.startswith("ACCELERATE_USE_") for name in script.environment):
        return False
    asked = [draft.given[name] for name in ("fsdp", "deepspeed") if name in draft.given]
    if any(each.value or not each.certain for each in asked):
        return False
    if script.trainer:
        return script.arguments_complete
    return script.uses_accelerate
