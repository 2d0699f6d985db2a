"""Names that libraries have replaced. A release that has dropped one no longer says what took its place.

This only words a fix. Whether a name is refused, and whether its successor exists, is read from the installed source.
"""

from collections.abc import Collection

from preflight.core.text import closest

# The old name and the new one, of settings that take the same values. Each serves in both directions.
RENAMED = (
    ("evaluation_strategy", "eval_strategy"),  # transformers
    ("tokenizer", "processing_class"),
    ("no_cuda", "use_cpu"),
    ("per_gpu_train_batch_size", "per_device_train_batch_size"),
    ("per_gpu_eval_batch_size", "per_device_eval_batch_size"),
    ("push_to_hub_token", "hub_token"),
    ("gradient_checkpointing", "activation_checkpointing"),
    ("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs"),
    ("torch_dtype", "dtype"),  # TRL
    ("max_seq_length", "max_length"),
    ("use_liger", "use_liger_kernel"),
    ("use_liger_loss", "use_liger_kernel"),
    ("train_type", "tuner_type"),  # ms-swift
    ("sft_type", "tuner_type"),
    ("sft_type", "train_type"),
    ("model_id_or_path", "model"),
    ("prepare_model_for_int8_training", "prepare_model_for_kbit_training"),  # PEFT
    ("is_torch_tpu_available", "is_torch_xla_available"),
    ("is_tpu_available", "is_torch_xla_available"),
    ("AutoModelForVision2Seq", "AutoModelForImageTextToText"),
)
# The same, where only the new name takes the other's values.
ABSORBED = {
    "warmup_ratio": "warmup_steps",
    "adamw_hf": "adamw_torch",
    "lr": "learning_rate",  # these two were never fields, but are often typed
    "rank": "r",
}
# These went with no successor that takes their value, so a name that looks alike is another setting.
DROPPED = ("max_prompt_length", "max_completion_length", "logging_dir", "save_safetensors", "group_by_length")
MOVED = {
    "datasets.load_metric": "from evaluate import load as load_metric  # after pip install evaluate",
    "transformers.AdamW": "from torch.optim import AdamW",
    "transformers.optimization.AdamW": "from torch.optim import AdamW",
}


def successor(name: str, known: Collection[str]) -> str | None:
    """Find the known name that has replaced this one, or that this one replaces in a later release."""
    candidates = [new for old, new in RENAMED if old == name] + [old for old, new in RENAMED if new == name]
    if name in ABSORBED:
        candidates.append(ABSORBED[name])
    return next((candidate for candidate in candidates if candidate in known), None)


def nearest(name: str, known: Collection[str], cutoff: float = 0.75) -> str | None:
    """Find the known name that was probably meant: the successor of a renamed one, else the closest in spelling."""
    if name in DROPPED:
        return None
    longer = [each for each in known if each.endswith(f"_{name}")]
    in_full = longer[0] if len(longer) == 1 else None
    shortened = [each for each in known if _shortens(each, name)]
    in_short = shortened[0] if len(shortened) == 1 else None
    return successor(name, known) or in_full or in_short or closest(name, known, cutoff)


def _shortens(short: str, name: str) -> bool:
    """Whether two names differ only in that one has the initial for its last word, as lora_r for lora_rank."""
    start, _, last = name.rpartition("_")
    return bool(start and last) and short == f"{start}_{last[0]}"
