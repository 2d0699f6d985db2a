"""ms-swift [2.6 to 4.5: cli/main.py, arguments/, config/ and utils/env.py]."""

import contextlib
from typing import Any

from preflight.core.text import count, quote
from preflight.facts.command import Problem
from preflight.facts.job import Job, Launch, Program
from preflight.facts.recipe import Recipe
from preflight.job import vocabulary
from preflight.job.arguments import truth
from preflight.job.context import Context
from preflight.job.frameworks import launching
from preflight.job.frameworks.settings import Settings
from preflight.job.frameworks.translation import Translation
from preflight.system.files import BadFile, read_json

NAME = "ms-swift"
LAUNCHER = launching.framework_launcher(NAME, launching.TORCHRUN_BY_VARIABLES)
VARIABLES = {name: name.upper() for name in ("nproc_per_node", "master_port", "nnodes", "node_rank", "master_addr")}
FIELDS = {
    "model": ("model model_id_or_path", None),
    "model_revision": ("model_revision", None),
    "micro_batch": ("per_device_train_batch_size batch_size micro_batch_size", 1),
    "seq_len": ("max_length", None),
    "packed": ("packing", False),
    "attention": ("attn_impl", None),
    "fused_loss": ("use_liger_kernel use_liger", False),
    "lora_rank": ("lora_rank", 8),
    "lora_targets": ("target_modules", "all-linear"),
    "double_quantization": ("bnb_4bit_use_double_quant", True),
    "weights_dtype": ("torch_dtype dtype", "auto"),
}
TRAINER_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(vocabulary.TRAINER_DEFAULTS),
    "per_device_eval_batch_size": 1,
    "gradient_checkpointing": True,
    "dataloader_num_workers": 1,
    "save_strategy": "steps",
    "report_to": "tensorboard",
    "output_dir": "output",
}
TUNER = "tuner_type train_type sft_type"
FREEZING = "freeze_parameters freeze_parameters_ratio freeze_parameters_regex lisa_activated_layers"
PRESETS = ("zero0", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")
BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
OBJECTIVES = {"simpo": "orpo", "cpo": "orpo", "rm": "reward", "gkd": "distill"}
FSDP2 = {
    "version": 2,
    "cpu_ram_efficient_loading": True,
    "state_dict_type": "SHARDED",
    "activation_checkpointing": True,
}


def launch(command: Program, context: Context) -> Launch:
    env = dict(context.environ.variables)
    settings = _read(list(command.arguments[1:]), context)
    if settings.on("use_ray"):
        return launching.launch_on_ray(command, context, NAME)
    if isinstance(own := settings.get("ENV"), dict):
        env = {str(name): str(value) for name, value in own.items()} | env
    context = context.with_variables(env)
    if "NPROC_PER_NODE" not in env and "NNODES" not in env:
        return launching.launch_alone(command, context, LAUNCHER)
    line = ["torchrun", *launching.torchrun_flags(env, VARIABLES)]
    sources = {field: name for field, name in VARIABLES.items() if name in env}
    return launching.launch_through(line, command, context, LAUNCHER, sources=sources)


def recipe(task: str, arguments: list[str], job: Job, context: Context) -> Recipe:
    settings = _read(arguments, context)
    made = Translation(NAME, settings)
    megatron = str(job.program.script).endswith("megatron")
    made.use_trainer(TRAINER_DEFAULTS)
    made.take(FIELDS)
    if not (settings.on("use_hf") or truth(job.env.get("USE_HF"))):
        made.put("model_hub", "ModelScope")
    bits = vocabulary.positive(settings.get("quant_bits quantization_bit"))
    made.tune(settings.word(TUNER, "full" if megatron else "lora"), TUNER, bits)
    made.spell("tuning", "train_type" if (context.version("ms-swift") or (4,)) < (4,) else TUNER)
    kind = settings.word("rlhf_type", "dpo") if task == "rlhf" else "sft"
    made.put("objective", OBJECTIVES.get(kind, kind), "rlhf_type")
    if not settings.find("bf16 fp16"):  # then it follows the weights, and fp32 ones get fp16 autocast
        weights = made.values.get("weights_dtype", "auto")
        precision = "bf16" if weights in ("bf16", "auto") else "fp16"
        made.put("precision", precision, "torch_dtype dtype", sure=weights != "auto")
    _read_deepspeed(made)
    _read_fsdp(made)
    made.load_on_device(job)
    made.leave_out(
        {
            "Megatron-LM": megatron,
            "Ray": settings.on("use_ray"),
            "vLLM": settings.on("use_vllm"),
            "Unsloth": settings.word("tuner_backend") == "unsloth",
            "a low-memory optimizer": settings.on("use_galore optimizer"),
            "frozen layers": settings.on(FREEZING),
            "sequence parallelism": settings.several("sequence_parallel_size"),
            "tensor parallelism": settings.several("deepspeed_autotp_size"),
        }
    )
    if not (megatron or settings.on("use_ray") or job.per_task or job.env.get("SWIFT_SINGLE_DEVICE_MODE") == "1"):
        _read_placement(made, job, certain=task != "rlhf" and job.framework == NAME)
    return made.recipe()


def _read(words: list[str], context: Context) -> Settings:
    """Flags overrule a file that stands first. The file of version 3's --config overrules flags."""
    settings = Settings(context)
    if words and words[0].endswith((".yaml", ".yml", ".json")) and not words[0].startswith("-"):
        settings.read_file(words[0])
    settings.read_flags(words)
    if config := vocabulary.text(settings.get("config")):
        settings.read_file(config)
    return settings


def _read_deepspeed(made: Translation) -> None:
    """--deepspeed takes a path, JSON, or the name of a file that swift ships."""
    name = made.settings.word("deepspeed").removeprefix("default-").replace("-", "_")
    if name.startswith("{") and isinstance(made.arguments.get("deepspeed"), str):
        made.hand_on("deepspeed", True, "deepspeed")  # swift repairs JSON that we can't read
    if name not in PRESETS:
        return
    stage, device = int(name[4]), {"device": "cpu" if name.endswith("offload") else "none", "pin_memory": True}
    zero: dict[str, Any] = {"stage": stage, "offload_optimizer": device, "overlap_comm": False}
    if stage == 3:
        zero |= {"offload_param": device, "stage3_gather_16bit_weights_on_model_save": True}
        zero |= dict.fromkeys(("reduce_bucket_size", "stage3_prefetch_bucket_size"), "auto")
    else:
        zero |= dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 2e8)
    precision = {kind: {"enabled": "auto"} for kind in ("fp16", "bf16")}
    config = {"zero_optimization": zero, **dict.fromkeys(BATCH_KEYS, "auto"), **precision}
    made.hand_on("deepspeed", config, "deepspeed")


def _read_fsdp(made: Translation) -> None:
    """--fsdp takes the same three forms. Its one preset is fsdp2."""
    if not (given := made.arguments.get("fsdp")):
        return
    with contextlib.suppress(BadFile):
        given = read_json(made.settings.context.environ.path(given)) if isinstance(given, str) else given
    content = given if isinstance(given, dict) else {"fsdp_config": FSDP2}
    made.hand_on("fsdp", content.get("fsdp", "full_shard auto_wrap"), "fsdp")
    made.hand_on("fsdp_config", content.get("fsdp_config"), "fsdp")


def _read_placement(made: Translation, job: Job, certain: bool) -> None:
    """swift shares all the visible GPUs among the ranks, and splits the model over each rank's share."""
    gpus, ranks = made.settings.context.visible_gpus(job.env), job.nproc_per_node
    if not gpus or not ranks or gpus <= ranks:
        return
    made.leave_out({"a model split across GPUs": True})
    if gpus % ranks:
        cause = "Swift gives each rank an equal share of the visible GPUs, and stops where it can't."
    elif made.settings.on("deepspeed fsdp"):
        cause = "Swift would split the model over the spare GPUs, which it refuses to do under DeepSpeed or FSDP."
    else:
        return
    devices = job.env.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")[:ranks]
    fix = f"Show it one GPU for each rank:\n  CUDA_VISIBLE_DEVICES={quote(','.join(devices))} NPROC_PER_NODE={ranks}"
    made.problems.append(
        Problem(summary=f"{count(ranks, 'rank')} on {gpus} visible GPUs", cause=cause, fix=fix, certain=certain)
    )
