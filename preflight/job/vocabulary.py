"""The names that the Trainer, TRL, PEFT and public scripts give to each field of `Training`, and their values.

Each reader of a value takes whatever a flag or a file holds, and gives None for what is not such a value.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from preflight.facts.python import PythonEnv
from preflight.facts.training import Setting
from preflight.job.arguments import truth
from preflight.knowledge import versions

DTYPES = {
    **dict.fromkeys(("fp32", "float32", "float", "32"), "fp32"),
    **dict.fromkeys(("fp16", "float16", "half", "16"), "fp16"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
}


def dtype(value: object) -> str | None:
    """Read torch's name for a type, or Lightning's for a precision."""
    return DTYPES.get(str(value).lower().removeprefix("torch.").removesuffix("-mixed").removesuffix("-true"))


def load_dtype(value: object) -> str | None:
    """Read from_pretrained's dtype."""
    return "auto" if value == "auto" else dtype(value)


def attention(value: object) -> str | None:
    """Read a kind of attention. A kernel from the Hub, such as kernels-community/flash-attn2, counts as flash."""
    name = str(value).lower()
    if "flash" in name or name == "fa2":
        return "flash"
    if name in ("eager", "sdpa"):
        return name
    return None


def natural(value: object) -> int | None:
    """Read a count, which may be 0."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return int(value) if 0 <= value < 2**40 else None


def positive(value: object) -> int | None:
    return natural(value) or None


def text(value: object) -> str | None:
    """Read a name or a path."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    if "\0" in str(value):  # no name of a file can hold it
        return None
    return str(value) or None


def names(value: object) -> tuple[str, ...] | None:
    """Read a list of names, which commas or spaces may part too."""
    items = value if isinstance(value, list | tuple) else [value]
    found: list[str] = []
    for item in items:
        if not isinstance(item, str):
            return None
        found += item.replace(",", " ").split()
    return tuple(found)


def targets(value: object) -> tuple[str, ...] | None:
    """Read the modules that LoRA adapts."""
    return ("all-linear",) if names(value) == ("all",) else names(value)


def trackers(value: object) -> tuple[str, ...] | None:
    """Read `report_to`."""
    return () if names(value) == ("none",) else names(value)


def switch(value: object) -> bool | None:
    """Read a flag that is on unless it says otherwise. One that takes no value may be followed by a positional."""
    if value is None:
        return None
    return truth(value) is not False


class FieldNames(NamedTuple):
    """How one field's value is read, and its names. The first name that is set counts."""

    read: Callable[[Any], Any]
    names: tuple[str, ...]


NAMES: dict[str, FieldNames] = {
    "model": FieldNames(
        text,
        (
            "model_name_or_path",
            "pretrained_model_name_or_path",
            "base_model_name_or_path",
            "base_model",
            "model_id",
            "pretrain",
            "pretrained_model",
            "model_path",
            "model_dir",
            "model_name",
            "model",
        ),
    ),
    "model_revision": FieldNames(text, ("model_revision", "revision")),
    "model_cache_dir": FieldNames(text, ("cache_dir",)),
    "lora_rank": FieldNames(positive, ("lora_r", "lora_rank", "lora_dim", "use_llm_lora")),
    "lora_targets": FieldNames(targets, ("lora_target_modules", "target_modules", "lora_target", "lora_targets")),
    "double_quantization": FieldNames(
        switch, ("use_bnb_nested_quant", "bnb_4bit_use_double_quant", "double_quant", "use_nested_quant")
    ),
    "weights_dtype": FieldNames(load_dtype, ("torch_dtype", "dtype", "model_dtype")),
    "low_cpu_mem_usage": FieldNames(switch, ("low_cpu_mem_usage",)),
    "remote_code": FieldNames(switch, ("trust_remote_code",)),
    "optimizer": FieldNames(text, ("optim",)),
    "micro_batch": FieldNames(
        positive,
        (
            "per_device_train_batch_size",
            "per_gpu_train_batch_size",
            "micro_batch_size",
            "micro_batch_size_per_gpu",
            "micro_train_batch_size",
            "batch_size_training",
            "per_device_batch_size",
            "batch_size_per_gpu",
            "batch_size",
        ),
    ),
    "gradient_accumulation": FieldNames(
        positive, ("gradient_accumulation_steps", "grad_accumulation_steps", "grad_accum")
    ),
    "seq_len": FieldNames(
        positive,
        (
            "max_seq_length",
            "model_max_length",
            "cutoff_len",
            "block_size",
            "max_length",
            "max_seq_len",
            "max_len",
            "seq_length",
            "seq_len",
            "sequence_length",
            "sequence_len",
            "context_length",
        ),
    ),
    "packed": FieldNames(switch, ("packing", "pad_to_max_length")),
    "gradient_checkpointing": FieldNames(
        switch, ("activation_checkpointing", "gradient_checkpointing", "use_gradient_checkpointing", "grad_checkpoint")
    ),
    "attention": FieldNames(attention, ("attn_implementation", "attn_impl", "flash_attn")),
    "fused_loss": FieldNames(switch, ("use_liger_kernel", "use_liger", "use_liger_loss")),
    "loader_workers": FieldNames(natural, ("dataloader_num_workers", "num_workers_dataloader")),
    "loader_prefetch": FieldNames(positive, ("dataloader_prefetch_factor",)),
    "output_dir": FieldNames(text, ("output_dir", "out_dir", "save_dir", "save_path")),
    "save_only_model": FieldNames(switch, ("save_only_model",)),
    "save_total_limit": FieldNames(positive, ("save_total_limit",)),
    "report_to": FieldNames(trackers, ("report_to",)),
}
# The Trainer's own name for each field that it has an argument for.
TRAINER_NAMES = {
    "micro_batch": "per_device_train_batch_size",
    "eval_batch": "per_device_eval_batch_size",
    "gradient_accumulation": "gradient_accumulation_steps",
    "loader_workers": "dataloader_num_workers",
    "loader_prefetch": "dataloader_prefetch_factor",
    "optimizer": "optim",
    "gradient_checkpointing": "gradient_checkpointing",
    "output_dir": "output_dir",
    "save_only_model": "save_only_model",
    "save_total_limit": "save_total_limit",
    "report_to": "report_to",
}
SOURCE_LENGTHS = ("source_max_len", "max_source_length")
TARGET_LENGTHS = ("target_max_len", "max_target_length")
DATA = (
    "train_file",
    "validation_file",
    "test_file",
    "data_path",
    "eval_data_path",
    "train_data_path",
    "data_file",
    "data_files",
    "train_data",
)
DATA_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".parquet", ".arrow", ".gz", ".zst")
LORA_SWITCHES = ("use_peft", "use_lora", "lora_enable", "lora", "use_peft_lora", "enable_lora")
LORA_CHOICES = ("finetuning_type", "peft_method", "tuner_type", "train_type", "sft_type", "adapter")
FOUR_BITS = ("load_in_4bit", "q_lora", "use_qlora", "qlora", "use_4bit", "use_4bit_quantization")
EIGHT_BITS = ("load_in_8bit", "use_8bit", "use_8bit_quantization")
FLASH_SWITCHES = ("use_flash_attn", "flash_attn", "use_flash_attention", "use_flash_attention_2", "flash_attention")
# The switches that make a job smaller.
SAVING_SWITCHES = frozenset(
    LORA_SWITCHES + FOUR_BITS + EIGHT_BITS + NAMES["gradient_checkpointing"].names + NAMES["fused_loss"].names
)
# TRL's trainers that generate their own text, so that no max_length limits it.
GENERATING_TRAINERS = ("GRPO", "RLOO", "PPO", "OnlineDPO", "NashMD", "XPO")
# The two halves of GRPO's sequences, and their defaults [trl 0.14 to 0.18, trainer/grpo_config.py].
GENERATED_HALVES = {"max_prompt_length": 512, "max_completion_length": 256}

# The defaults of transformers' TrainingArguments that matter here; the same from 4.28 to 5.27 [training_args.py].
TRAINER_DEFAULTS: dict[str, Any] = {
    "per_device_train_batch_size": 8,
    "per_device_eval_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "gradient_checkpointing": False,
    "dataloader_num_workers": 0,
    "save_strategy": "steps",
    "save_only_model": False,
    "max_grad_norm": 1.0,
    "learning_rate": 5e-5,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "weight_decay": 0.0,
    "warmup_steps": 0,
    "max_steps": -1,
    **dict.fromkeys(("bf16", "fp16", "bf16_full_eval", "fp16_full_eval", "auto_find_batch_size"), False),
    **dict.fromkeys(("do_train", "do_eval", "do_predict", "push_to_hub", "use_cpu", "use_liger_kernel"), False),
    **dict.fromkeys(("deepspeed", "fsdp", "tf32", "resume_from_checkpoint"), None),
}
# TRL's ModelConfig [trl 0.11 to 1.9, trainer/model_config.py].
TRL_MODEL_DEFAULTS: dict[str, Any] = {
    "lora_r": 16,
    "model_revision": "main",
    **dict.fromkeys(("use_peft", "load_in_4bit", "load_in_8bit", "use_bnb_nested_quant"), False),
    **dict.fromkeys(("torch_dtype", "dtype", "attn_implementation", "lora_target_modules"), None),
}
# With versions.TRL_FUSES_LOSSES, these never hold the logits whole, whatever the loss.
TRL_FUSING_TRAINERS = ("SFT", "DPO", "KTO", "GRPO", "RLOO", "Distillation")


def trl_defaults(python: PythonEnv | None) -> dict[str, Any]:
    """Return the defaults in which the installed TRL differs from the Trainer."""
    defaults: dict[str, Any] = {"max_length": 1024}
    if versions.TRL_DEFAULTS_TO_BF16.holds_for(python):
        defaults["bf16"] = True
    if versions.TRL_DEFAULTS_TO_CHECKPOINTING.holds_for(python):
        defaults["gradient_checkpointing"] = True
    if versions.TRL_DEFAULTS_TO_CHUNKED_LOSS.holds_for(python):
        defaults["loss_type"] = "chunked_nll"
    return defaults


def first(settings: Mapping[str, Setting], names: Iterable[str], read: Callable[[Any], Any]) -> Setting | None:
    """Return the first of these names that has a valid value, one that is certain before one that is not."""
    valid = []
    for name in names:
        if name not in settings:
            continue
        value = read(settings[name].value)
        if value is not None:
            valid.append(settings[name]._replace(value=value))
    return min(valid, key=lambda each: not each.certain, default=None)


def switched_on(settings: Mapping[str, Setting], *names: str) -> Setting | None:
    """Return the first of these switches that is on."""
    return first(settings, names, lambda value: switch(value) or None)
