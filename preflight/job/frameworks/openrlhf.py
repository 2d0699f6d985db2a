"""OpenRLHF's modules, which run under the deepspeed launcher [0.8 to 0.11: cli/ and utils/deepspeed/]."""

from preflight.facts.job import Job
from preflight.facts.recipe import Recipe
from preflight.facts.training import DeepSpeed
from preflight.job import vocabulary
from preflight.job.context import Context
from preflight.job.frameworks.settings import Settings
from preflight.job.frameworks.translation import Translation

NAME = "openrlhf"
# Each setting has a flat name, and a dotted one in later versions.
FIELDS = {
    "model": ("pretrain model.model_name_or_path actor.model_name_or_path", None),
    "micro_batch": ("micro_train_batch_size train.micro_batch_size", 8),
    "seq_len": ("max_len data.max_len", 2048),
    "packed": ("packing_samples ds.packing_samples", False),
    "gradient_checkpointing": ("gradient_checkpointing model.gradient_checkpointing_enable", False),
    "attention": ("attn_implementation ds.attn_implementation", None),
    "fused_loss": ("use_liger_kernel ds.use_liger_kernel", False),
    "lora_rank": ("lora_rank ds.lora.rank", None),
    "lora_targets": ("target_modules ds.lora.target_modules", "all-linear"),
    "output_dir": ("save_path ckpt.output_dir", "./ckpt"),
}
SWITCHES = ("packed", "gradient_checkpointing", "fused_loss")
OBJECTIVES = {"sft": "sft", "dpo": "dpo", "kto": "kto", "rm": "reward", "kd": "distill", "ppo": "ppo", "ppo_ray": "ppo"}


def recipe(task: str, arguments: list[str], job: Job, context: Context) -> Recipe:
    settings = Settings(context)
    settings.read_flags(arguments)
    made = Translation(NAME, settings)
    task = task.removeprefix("train_")
    dotted = any("." in key for key in settings.values)
    fields = {field: (keys.partition(" ")[2] if dotted else keys, default) for field, (keys, default) in FIELDS.items()}
    made.take(
        fields | ({} if task == "sft" else {"seq_len": (fields["seq_len"][0], 512 if task in ("dpo", "rm") else None)})
    )
    for field in SWITCHES:
        made.spell(field, fields[field][0], form="switch")
    made.put("objective", OBJECTIVES.get(task, "other"))
    made.put("attention", "flash" if settings.on("flash_attn") else None, "flash_attn")
    made.put("model_hub", "ModelScope" if settings.on("use_ms") else None, "use_ms")
    made.put("report_to", ("wandb",) if settings.on("use_wandb logger.wandb.key") else ())
    made.put("saves_checkpoints", vocabulary.positive(settings.get("save_steps ckpt.save_steps")) is not None)
    bits = 4 if settings.on("load_in_4bit ds.load_in_4bit") else None
    made.tune("lora" if "lora_rank" in made.values else "full", fields["lora_rank"][0], bits)
    keys = "param_dtype ds.param_dtype bf16"  # the oldest versions are in fp32 without --bf16
    for field in ("precision", "weights_dtype"):
        made.put(field, vocabulary.dtype(settings.get(keys)) or "bf16", keys, sure=dotted or bool(settings.find(keys)))
    made.leave_out(
        {
            "Ray": task == "ppo_ray",
            "sequence parallelism": settings.several("ring_attn_size ds.ring_attn_size"),
            "tensor parallelism": settings.several("ds_tensor_parallel_size ds.tensor_parallel_size"),
        }
    )
    _read_zero(made, "ds.zero_stage" if dotted else "zero_stage")
    return made.recipe()


def _read_zero(made: Translation, key: str) -> None:
    stage = vocabulary.natural(made.settings.get(key, 2))
    offloaded = made.settings.on("adam_offload ds.adam_offload")
    zero = {"stage": stage, "offload_optimizer": {"device": "cpu" if offloaded else "none", "pin_memory": True}}
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": made.values.get("micro_batch", 8)}
    made.put("deepspeed", DeepSpeed(config=config, zero_init=stage == 3), key)
    made.put("strategy", f"zero{stage}" if stage in (1, 2, 3) else "ddp", key)
    made.put("offload", "optimizer" if offloaded else "none", "adam_offload ds.adam_offload")
    made.spell("deepspeed", key)
