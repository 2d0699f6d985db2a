"""llama-cookbook, once llama-recipes [0.0.5: finetuning.py and configs/]. Its flags are read by Python Fire."""

from preflight.facts.job import Job
from preflight.facts.recipe import Recipe
from preflight.facts.training import Fsdp
from preflight.job.context import Context
from preflight.job.frameworks.settings import Settings
from preflight.job.frameworks.translation import Translation
from preflight.job.training.fsdp import SHARDING

NAME = "llama-cookbook"
FIELDS = {
    "model": ("model_name", None),
    "micro_batch": ("batch_size_training", 4),
    "gradient_accumulation": ("gradient_accumulation_steps", 1),
    "seq_len": ("context_length", 4096),
    "lora_rank": ("lora_config.r r", 8),
    "lora_targets": ("lora_config.target_modules target_modules", "q_proj v_proj"),
    "loader_workers": ("num_workers_dataloader", 1),
}


def recipe(task: str, arguments: list[str], job: Job, context: Context) -> Recipe:
    settings = Settings(context)
    settings.read_flags(arguments)
    for key in [key for key in settings.values if key.startswith(("fsdp_config.", "train_config."))]:
        settings.set(key.partition(".")[2], settings.values[key], settings.sources[key])
    made = Translation(NAME, settings)
    sharded, adapted = settings.on("enable_fsdp"), settings.on("use_peft")
    made.take(
        FIELDS | {"output_dir": ("dist_checkpoint_root_folder" if sharded and not adapted else "output_dir", None)}
    )
    made.put("packed", settings.word("batching_strategy", "packing") == "packing", "batching_strategy")
    made.put("attention", "sdpa" if settings.on("use_fast_kernels") else None, "use_fast_kernels")
    made.put("report_to", ("wandb",) if settings.on("use_wandb") else (), "use_wandb")
    bits = (4 if settings.word("quantization") in ("4bit", "int4") else 8) if settings.on("quantization") else None
    made.tune(settings.word("peft_method", "lora") if adapted else "full", "use_peft", bits)
    fp16, pure = settings.on("use_fp16"), sharded and settings.on("pure_bf16")
    made.put("precision", "fp16" if fp16 and not pure else "bf16", "use_fp16 pure_bf16", sure=fp16 or pure)
    made.put("weights_dtype", "bf16" if pure else "fp16" if fp16 else "auto", "use_fp16 pure_bf16")
    made.put("pure", pure or not (sharded or fp16), "pure_bf16")
    made.put(
        "optimizer", "adamw_anyprecision" if pure and settings.word("optimizer") == "anyprecision" else "adamw_torch"
    )
    checkpointed = sharded and settings.get("fsdp_activation_checkpointing") is not False
    made.put("gradient_checkpointing", checkpointed, "fsdp_activation_checkpointing", sure=not bits)
    if sharded:
        _read_fsdp(made)
    made.leave_out(
        {
            "frozen layers": settings.on("freeze_layers freeze_LLM_only"),
            "a model split across GPUs": bits and not sharded and (context.visible_gpus(job.env) or 2) > 1,
        }
    )
    return made.recipe()


def _read_fsdp(made: Translation) -> None:
    settings = made.settings
    fsdp = Fsdp(
        sharding=SHARDING.get(settings.word("sharding_strategy").rpartition(".")[2], "full"),
        state_dict_type="full" if "full" in settings.word("checkpoint_type") else "sharded",
        cpu_ram_efficient_loading=settings.on("low_cpu_fsdp"),
    )
    made.put("strategy", "fsdp", "enable_fsdp")
    made.put("fsdp", fsdp, "enable_fsdp")
    made.put("offload", "all" if settings.on("fsdp_cpu_offload") else "none", "fsdp_cpu_offload")
