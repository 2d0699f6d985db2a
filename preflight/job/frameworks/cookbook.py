"""llama-cookbook, once llama-recipes [0.0.5: finetuning.py and configs/]. Its flags are read by Python Fire."""

from preflight.facts.job import Job
from preflight.facts.recipe import Recipe
from preflight.facts.training import Fsdp
from preflight.job.context import Context
from preflight.job.frameworks.settings import Settings
from preflight.job.frameworks.translation import FieldTable, Translation
from preflight.job.training.fsdp import SHARDING

NAME = "llama-cookbook"
FIELDS: FieldTable = {
    "model": ("model_name", None),
    "micro_batch": ("batch_size_training", 4),
    "gradient_accumulation": ("gradient_accumulation_steps", 1),
    "seq_len": ("context_length", 4096),
    "lora_rank": (("lora_config.r", "r"), 8),
    "lora_targets": (("lora_config.target_modules", "target_modules"), ("q_proj", "v_proj")),
    "loader_workers": ("num_workers_dataloader", 1),
    "output_dir": ("output_dir", None),
}


def recipe(task: str, arguments: list[str], job: Job, context: Context) -> Recipe:
    settings = _read(arguments, context)
    sharded, adapted = settings.on("enable_fsdp"), settings.on("use_peft")
    fields = dict(FIELDS)
    if sharded and not adapted:
        fields["output_dir"] = ("dist_checkpoint_root_folder", None)
    made = Translation(NAME, settings)
    made.take(fields)
    made.put("packed", settings.word("batching_strategy", default="packing") == "packing", "batching_strategy")
    if settings.on("use_fast_kernels"):
        made.put("attention", "sdpa", "use_fast_kernels")
    made.use_wandb(settings.on("use_wandb"), "use_wandb")
    bits = _quantization_bits(settings)
    method = settings.word("peft_method", default="lora") if adapted else "full"
    made.tune(method, "use_peft", bits=bits)
    made.offer("tuning", "lora", {"use_peft": True})
    made.offer("tuning", "qlora", {"use_peft": True, "quantization": "4bit"})
    _read_precision(made, sharded)
    checkpointed = sharded and settings.get("fsdp_activation_checkpointing") is not False
    made.put("gradient_checkpointing", checkpointed, "fsdp_activation_checkpointing", sure=not bits)
    _read_fsdp(made, sharded)
    may_see_several_gpus = context.visible_gpus(job.env) != 1
    made.leave_out(
        {
            "frozen layers": settings.on("freeze_layers", "freeze_LLM_only"),
            "a model split across GPUs": bits and not sharded and may_see_several_gpus,
        }
    )
    return made.recipe()


def _read(argv: list[str], context: Context) -> Settings:
    """Read the flags. One may name its config first, as --fsdp_config.pure_bf16 does."""
    settings = Settings(context)
    settings.read_flags(argv)
    for key, setting in list(settings.found.items()):
        if key.startswith(("fsdp_config.", "train_config.")):
            settings.set(key.partition(".")[2], setting)
    return settings


def _quantization_bits(settings: Settings) -> int | None:
    if not settings.on("quantization"):
        return None
    return 4 if settings.word("quantization") in ("4bit", "int4") else 8


def _read_precision(made: Translation, sharded: bool) -> None:
    settings = made.settings
    keys = ("use_fp16", "pure_bf16")
    pure_bf16 = sharded and settings.on("pure_bf16")
    if pure_bf16:
        precision, weights, pure = "bf16", "bf16", True
    elif settings.on("use_fp16"):
        precision, weights, pure = "fp16", "fp16", False
    else:
        precision, weights, pure = "bf16", "auto", not sharded
    made.put("precision", precision, *keys, sure=weights != "auto")
    made.put("weights_dtype", weights, *keys)
    made.put("pure", pure, "pure_bf16")
    any_precision = pure_bf16 and settings.word("optimizer") == "anyprecision"
    made.put("optimizer", "adamw_anyprecision" if any_precision else "adamw_torch")


def _read_fsdp(made: Translation, sharded: bool) -> None:
    settings = made.settings
    made.offer("fsdp_offload", True, {"fsdp_cpu_offload": True})
    made.offer("fsdp_offload", False, {"fsdp_cpu_offload": False})
    made.offer("cpu_ram_efficient_loading", True, {"low_cpu_fsdp": True})
    if not sharded:
        made.offer("strategy", "fsdp", {"enable_fsdp": True})
        return
    fsdp = Fsdp(
        sharding=SHARDING.get(settings.word("sharding_strategy").rpartition(".")[2], "full"),
        state_dict_type="full" if "full" in settings.word("checkpoint_type") else "sharded",
        cpu_ram_efficient_loading=settings.on("low_cpu_fsdp"),
    )
    made.put("strategy", "fsdp", "enable_fsdp")
    made.put("fsdp", fsdp, "enable_fsdp")
    made.put("offload", "all" if settings.on("fsdp_cpu_offload") else "none", "fsdp_cpu_offload")
