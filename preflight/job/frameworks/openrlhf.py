"""OpenRLHF's modules, which run under the deepspeed launcher [0.8 to 0.11: cli/ and utils/deepspeed/]."""

from typing import Any

from preflight.core.edits import Line
from preflight.facts.declarations import Handover
from preflight.facts.job import Job
from preflight.facts.recipe import Recipe
from preflight.facts.training import DeepSpeed
from preflight.job import vocabulary
from preflight.job.context import Context
from preflight.job.frameworks.settings import Settings, flags_as_typed
from preflight.job.frameworks.translation import Translation

NAME = "openrlhf"
# Each setting has a flat name, and dotted ones in later versions.
FIELDS: dict[str, tuple[tuple[str, ...], Any]] = {
    "model": (("pretrain", "model.model_name_or_path", "actor.model_name_or_path"), None),
    "micro_batch": (("micro_train_batch_size", "train.micro_batch_size"), 8),
    "seq_len": (("max_len", "data.max_len"), None),
    "packed": (("packing_samples", "ds.packing_samples"), False),
    "gradient_checkpointing": (("gradient_checkpointing", "model.gradient_checkpointing_enable"), False),
    "attention": (("attn_implementation", "ds.attn_implementation"), None),
    "fused_loss": (("use_liger_kernel", "ds.use_liger_kernel"), False),
    "lora_rank": (("lora_rank", "ds.lora.rank"), None),
    "lora_targets": (("target_modules", "ds.lora.target_modules"), "all-linear"),
    "output_dir": (("save_path", "ckpt.output_dir"), "./ckpt"),
}
OTHER_RENAMED = (
    ("dataset", "data.dataset"),
    ("dataset_split", "data.dataset_split"),
    ("train_batch_size", "train.batch_size"),
    ("learning_rate", "adam.lr"),
    ("use_wandb", "logger.wandb.key"),
    ("ckpt_path", "ckpt.path"),
    ("load_checkpoint", "ckpt.load_enable"),
    ("lora_alpha", "ds.lora.alpha"),
    ("lora_dropout", "ds.lora.dropout"),
)
SWITCHES = ("packed", "gradient_checkpointing", "fused_loss")
DEFAULT_LENGTHS = {"sft": 2048, "dpo": 512, "rm": 512}
OBJECTIVES = {"sft": "sft", "dpo": "dpo", "kto": "kto", "rm": "reward", "kd": "distill", "ppo": "ppo", "ppo_ray": "ppo"}


def recipe(task: str, arguments: list[str], job: Job, context: Context) -> Recipe:
    settings = Settings(context)
    settings.read_flags(arguments)
    task = task.removeprefix("train_")
    dotted = any("." in key for key in settings.found)
    fields = dict(FIELDS)
    if dotted:
        fields = {field: (keys[1:], default) for field, (keys, default) in FIELDS.items()}
    fields["seq_len"] = (fields["seq_len"][0], DEFAULT_LENGTHS.get(task))

    made = Translation(NAME, settings)
    made.take(fields)
    for field in SWITCHES:
        made.spell(field, *fields[field][0], form="switch")
    made.put("objective", OBJECTIVES.get(task, "other"))
    if settings.on("flash_attn"):
        made.put("attention", "flash", "flash_attn")
    if settings.on("use_ms"):
        made.put("model_hub", "ModelScope", "use_ms")
    made.use_wandb(settings.on("use_wandb", "logger.wandb.key"))
    made.put("saves_checkpoints", vocabulary.positive(settings.get("save_steps", "ckpt.save_steps")) is not None)
    prefix = "ds." if dotted else ""
    _read_tuning(made, fields["lora_rank"][0], prefix)
    _read_precision(made, dotted)
    _read_zero(made, prefix)
    made.leave_out(
        {
            "Ray": task == "ppo_ray",
            "sequence parallelism": settings.several("ring_attn_size", "ds.ring_attn_size"),
            "tensor parallelism": settings.several("ds_tensor_parallel_size", "ds.tensor_parallel_size"),
        }
    )
    _declare(made, arguments, job)
    return made.recipe()


def _declare(made: Translation, arguments: list[str], job: Job) -> None:
    """Name the module or the script whose parser gets the flags."""
    program = str(job.program.script)
    is_module = job.program.kind == "module"
    made.handover = Handover(
        receiver="OpenRLHF",
        classes=(program,) if is_module else (),
        settings=flags_as_typed(arguments),
        route="argparse",
        synonyms=(*(keys for keys, _ in FIELDS.values()), *OTHER_RENAMED),
        certain=job.launcher.known,  # `ray job submit`, say, may run another copy
        where="" if is_module else program,
    )


def _read_tuning(made: Translation, rank_keys: tuple[str, ...], prefix: str) -> None:
    bits = 4 if made.settings.on("load_in_4bit", "ds.load_in_4bit") else None
    rank = made.value("lora_rank")
    made.tune("lora" if rank else "full", *rank_keys, bits=bits)
    made.offer("tuning", "lora", {rank_keys[0]: rank or 8})
    made.presets["tuning", "qlora"] = (*made.presets["tuning", "lora"], Line("switch", f"--{prefix}load_in_4bit", True))


def _read_precision(made: Translation, dotted: bool) -> None:
    keys = ("param_dtype", "ds.param_dtype", "bf16")
    dtype = vocabulary.dtype(made.settings.get(*keys)) or "bf16"
    sure = dotted or bool(made.settings.find(*keys))  # the oldest versions are in fp32 without --bf16
    made.put("precision", dtype, *keys, sure=sure)
    made.put("weights_dtype", dtype, *keys, sure=sure)


def _read_zero(made: Translation, prefix: str) -> None:
    key, offload_keys = f"{prefix}zero_stage", ("adam_offload", "ds.adam_offload")
    stage = vocabulary.natural(made.settings.get(key, default=2))
    offloaded = made.settings.on(*offload_keys)
    zero = {"stage": stage, "offload_optimizer": {"device": "cpu" if offloaded else "none", "pin_memory": True}}
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": made.value("micro_batch", 8)}
    made.put("deepspeed", DeepSpeed(config=config, zero_init=stage == 3), key)
    made.put("strategy", f"zero{stage}" if stage in (1, 2, 3) else "ddp", key)
    made.put("offload", "optimizer" if offloaded else "none", *offload_keys)
    for other in (1, 2, 3):
        for offload, is_on in (("none", False), ("optimizer", True)):
            placement = (f"zero{other}", offload)
            made.offer("zero", placement, {} if other == stage else {key: other})
            if is_on != offloaded:
                made.presets["zero", placement] += (Line("switch", f"--{prefix}adam_offload", is_on),)
