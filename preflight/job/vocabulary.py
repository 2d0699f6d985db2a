"""The names that the Trainer, TRL, PEFT and public scripts give to each field of `Training`, and their values."""

from collections.abc import Callable, Mapping
from typing import Any

from preflight.facts.training import Setting
from preflight.job.arguments import truth

DTYPES = {
    **dict.fromkeys(("fp32", "float32", "float", "32"), "fp32"),
    **dict.fromkeys(("fp16", "float16", "half", "16"), "fp16"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
}


def dtype(value: object) -> str | None:
    return DTYPES.get(str(value).lower().removeprefix("torch.").removesuffix("-mixed").removesuffix("-true"))


def load_dtype(value: object) -> str | None:
    return "auto" if value == "auto" else dtype(value)


def attention(value: object) -> str | None:
    """A kernel from the Hub, such as kernels-community/flash-attn2, counts as flash."""
    name = str(value).lower()
    return "flash" if "flash" in name or name == "fa2" else name if name in ("eager", "sdpa") else None


def natural(value: object) -> int | None:
    whole = isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 2**40
    return int(value) if whole else None  # type: ignore[call-overload]


def positive(value: object) -> int | None:
    return natural(value) or None


def text(value: object) -> str | None:
    if isinstance(value, str) and "\0" in value:  # no name of a file can hold it
        return None
    return str(value) or None if isinstance(value, str | int | float) and not isinstance(value, bool) else None


def names(value: object) -> tuple[str, ...] | None:
    words = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(word, str) for word in words):
        return None
    return tuple(name for word in words for name in str(word).replace(",", " ").split())


def targets(value: object) -> tuple[str, ...] | None:
    return ("all-linear",) if names(value) == ("all",) else names(value)


def trackers(value: object) -> tuple[str, ...] | None:
    return () if names(value) == ("none",) else names(value)


def switch(value: object) -> bool | None:
    """A flag that takes no value may be followed by a positional argument."""
    return None if value is None else truth(value) is not False


# By field: how a value is read, then its names. The first name that is set counts.
NAMES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "model": (
        text,
        "model_name_or_path pretrained_model_name_or_path base_model_name_or_path base_model model_id pretrain "
        "pretrained_model model_path model_dir model_name model",
    ),
    "model_revision": (text, "model_revision revision"),
    "model_cache_dir": (text, "cache_dir"),
    "lora_rank": (positive, "lora_r lora_rank lora_dim use_llm_lora"),
    "lora_targets": (targets, "lora_target_modules target_modules lora_target lora_targets"),
    "double_quantization": (switch, "use_bnb_nested_quant bnb_4bit_use_double_quant double_quant use_nested_quant"),
    "weights_dtype": (load_dtype, "torch_dtype dtype model_dtype"),
    "low_cpu_mem_usage": (switch, "low_cpu_mem_usage"),
    "remote_code": (switch, "trust_remote_code"),
    "optimizer": (text, "optim"),
    "micro_batch": (
        positive,
        "per_device_train_batch_size per_gpu_train_batch_size micro_batch_size micro_train_batch_size "
        "batch_size_training per_device_batch_size batch_size_per_gpu batch_size",
    ),
    "gradient_accumulation": (positive, "gradient_accumulation_steps grad_accumulation_steps grad_accum"),
    "seq_len": (
        positive,
        "max_seq_length model_max_length cutoff_len block_size max_length max_seq_len max_len seq_length seq_len "
        "sequence_length sequence_len context_length",
    ),
    "packed": (switch, "packing pad_to_max_length"),
    "gradient_checkpointing": (
        switch,
        "activation_checkpointing gradient_checkpointing use_gradient_checkpointing grad_checkpoint",
    ),
    "attention": (attention, "attn_implementation attn_impl flash_attn"),
    "fused_loss": (switch, "use_liger_kernel use_liger use_liger_loss"),
    "loader_workers": (natural, "dataloader_num_workers num_workers_dataloader"),
    "loader_prefetch": (positive, "dataloader_prefetch_factor"),
    "output_dir": (text, "output_dir out_dir save_dir save_path"),
    "save_only_model": (switch, "save_only_model"),
    "save_total_limit": (positive, "save_total_limit"),
    "report_to": (trackers, "report_to"),
}
TRAINER_NAMES = {
    "micro_batch": "per_device_train_batch_size",
    "eval_batch": "per_device_eval_batch_size",
    "gradient_accumulation": "gradient_accumulation_steps",
    "loader_workers": "dataloader_num_workers",
    "optimizer": "optim",
    **{name: name for name in ("gradient_checkpointing", "output_dir", "save_only_model", "save_total_limit")},
    "report_to": "report_to",
}
LENGTH_HALVES = ("source_max_len max_source_length", "target_max_len max_target_length")
DATA = "train_file validation_file test_file data_path eval_data_path train_data_path data_file data_files train_data"
DATA_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".parquet", ".arrow", ".gz", ".zst")
LORA_SWITCHES = "use_peft use_lora lora_enable lora use_peft_lora enable_lora"
LORA_CHOICES = "finetuning_type peft_method tuner_type train_type sft_type adapter"
FOUR_BITS = "load_in_4bit q_lora use_qlora qlora use_4bit use_4bit_quantization"
EIGHT_BITS = "load_in_8bit use_8bit use_8bit_quantization"
FLASH_SWITCHES = "use_flash_attn flash_attn use_flash_attention use_flash_attention_2 flash_attention"
# The switches that make a job smaller.
SAVING_SWITCHES = frozenset(
    " ".join((LORA_SWITCHES, FOUR_BITS, EIGHT_BITS, NAMES["gradient_checkpointing"][1], NAMES["fused_loss"][1])).split()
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
# What TRL changes, from which version on [the tags' trainer/sft_config.py, base_config.py and utils.py].
TRL_DEFAULTS: tuple[tuple[tuple[int, ...], str, Any], ...] = (
    ((0,), "max_length", 1024),
    ((0, 19), "bf16", True),
    ((0, 22), "gradient_checkpointing", True),
    ((1, 7), "loss_type", "chunked_nll"),
)
# From this version these trainers never hold the logits whole, whatever the loss [trainer/utils.py, add_fused_lm_head].
TRL_FUSES_LOSSES = (1, 15)
TRL_FUSING_TRAINERS = ("SFT", "DPO", "KTO", "GRPO", "RLOO", "Distillation")
TRL_LOADS_FP32 = (0, 27)  # before, it leaves the dtype to transformers


def first(settings: Mapping[str, Setting], spellings: str, read: Callable[[Any], Any]) -> Setting | None:
    """The first of these names that has a valid value, one that is certain before one that is not."""
    found = [settings[name] for name in spellings.split() if name in settings]
    valid = [each._replace(value=value) for each in found if (value := read(each.value)) is not None]
    return min(valid, key=lambda each: not each.certain, default=None)


def switched_on(settings: Mapping[str, Setting], spellings: str) -> Setting | None:
    return first(settings, spellings, lambda value: switch(value) or None)
