"""axolotl [0.4 to 0.18: cli/main.py, cli/utils/train.py, utils/schemas/ and utils/config/]."""

import os
from dataclasses import replace

from preflight.core.plugins import Unavailable
from preflight.facts.job import Job, Launch, LauncherOption, Program
from preflight.facts.recipe import Recipe
from preflight.job import vocabulary
from preflight.job.context import Context
from preflight.job.frameworks import launching
from preflight.job.frameworks.settings import Settings, key_of, split_flags
from preflight.job.frameworks.translation import Translation

NAME = "axolotl"
# It hands these two flags of its own on to accelerate. Any other goes to the launcher after two dashes.
OWN_OPTIONS = {
    "nproc_per_node": LauncherOption("--num-processes"),
    "master_port": LauncherOption("--main-process-port"),
}
FIELDS = {
    "model": ("base_model", None),
    "model_revision": ("revision_of_model", None),
    "micro_batch": ("micro_batch_size", 1),
    "gradient_accumulation": ("gradient_accumulation_steps", None),
    "seq_len": ("sequence_len", 512),
    "packed": ("sample_packing pad_to_sequence_len", False),
    "gradient_checkpointing": ("gradient_checkpointing", False),
    "attention": ("attn_implementation", None),
    "lora_rank": ("lora_r", None),
    "lora_targets": ("lora_target_modules", None),
    "double_quantization": ("bnb_config_kwargs.bnb_4bit_use_double_quant", True),
    "optimizer": ("optimizer", "adamw_torch_fused"),
    "output_dir": ("output_dir", "./model-out"),
    "loader_workers": ("dataloader_num_workers", None),
    "loader_prefetch": ("dataloader_prefetch_factor", None),
    "save_only_model": ("save_only_model", False),
    "save_total_limit": ("save_total_limit", None),
}
OLDER_ATTENTION = {"flash_attention": "flash", "sdp_attention": "sdpa", "eager_attention": "eager"}
FUSED_LOSSES = "liger_fused_linear_cross_entropy cut_cross_entropy chunked_cross_entropy"
OBJECTIVES = {"": "sft", "dpo": "dpo", "ipo": "dpo", "kto": "kto", "orpo": "orpo", "simpo": "orpo", "grpo": "grpo"}
UNMODELLED = {
    "activation offloading": "activation_offloading layer_offloading",
    "frozen layers": "unfrozen_parameters lisa_n_layers",
    "quantized experts": "quantize_moe_experts",
    "Ray": "use_ray",
    "vLLM": "trl.use_vllm",
    "fp8": "fp8",
}
PARALLELISM = {
    "tensor parallelism": "tensor_parallel_size",
    "sequence parallelism": "context_parallel_size sequence_parallel_degree",
    "expert parallelism": "expert_parallel_size",
    "replicated shards": "dp_replicate_size",
}


def launch(command: Program, context: Context) -> Launch:
    own, extra = _split(list(command.arguments[1:]))
    options = Settings(context)
    options.read_flags(own)
    if options.on("cloud"):
        raise Unavailable("axolotl runs this job in the cloud, not here")
    if options.on("use_ray"):
        return launching.launch_on_ray(command, context, NAME)
    tool = "python" if options.on("no_accelerate") else options.word("launcher", "accelerate")
    if tool == "python":
        return launching.launch_alone(command, context, NAME)
    if tool == "torchrun":
        meets = any("--rdzv_endpoint" in word for word in extra)
        c10d = ["--rdzv_backend=c10d"] if meets and not any("--rdzv_backend" in word for word in extra) else []
        line = ["torchrun", *extra, *c10d]
    else:
        given = [f"--{key}={options.get(key)}" for key in ("num_processes", "main_process_port") if options.find(key)]
        line = ["accelerate", "launch", *given, *extra]
    read = launching.launch_through(line, command, context, NAME, after_flags=0)
    if read.job is None or "--" in command.arguments:
        return read
    launcher = read.job.launcher
    flags = {
        name: replace(option, needs=("--",)) for name, option in launcher.options.items() if not option.is_variable
    }
    if tool != "torchrun":
        flags |= OWN_OPTIONS
    return replace(read, job=replace(read.job, launcher=launcher.with_options(**flags)))


def recipe(task: str, arguments: list[str], job: Job, context: Context) -> Recipe:
    own, _ = _split(arguments)
    settings = Settings(context)
    if (config := _config_among(own)) and not os.path.isdir(context.environ.path(config)):
        settings.read_file(config)
    else:  # given a folder, axolotl asks which file
        settings.partial = True
    settings.read_flags([word for word in own if word != config])
    for key in [key for key in settings.values if key.startswith("no_")]:
        settings.set(key[3:], False, settings.sources[key])
    made = Translation(NAME, settings)
    made.put("uses_trainer", True)
    made.take(FIELDS)
    for key, kind in OLDER_ATTENTION.items():
        made.put("attention", kind if settings.on(key) else None, key)
    made.put("fused_loss", settings.on(FUSED_LOSSES), FUSED_LOSSES)
    objective = OBJECTIVES.get(settings.word("rl"), "other")
    made.put("objective", "reward" if settings.on("reward_model") else objective, "rl reward_model")
    online = settings.on("wandb_project") and settings.word("wandb_mode") not in ("offline", "disabled")
    made.put("report_to", ("wandb",) if online else (), "wandb_project")
    made.hand_on("save_strategy", settings.get("save_strategy"), "save_strategy")
    if settings.on("val_set_size test_datasets"):
        keys = "eval_batch_size micro_batch_size"
        made.put("eval_batch", vocabulary.positive(settings.get(keys, 1)), keys)
        made.spell("eval_batch", "eval_batch_size")
    _read_tuning(made)
    _read_precision(made, job)
    _read_sharding(made)
    made.load_on_device(job)
    made.leave_out({feature: settings.on(keys) for feature, keys in UNMODELLED.items()})
    made.leave_out({feature: settings.several(keys) for feature, keys in PARALLELISM.items()})
    alone = job.rendezvous == "none" and not (job.accelerate or job.per_task)  # then its device_map is "auto"
    made.leave_out(
        {
            "a model split across GPUs": alone and context.visible_gpus(job.env) != 1,
            "offloaded checkpoints": settings.word("gradient_checkpointing").startswith(("offload", "unsloth")),
        }
    )
    return made.recipe()


def _read_tuning(made: Translation) -> None:
    settings = made.settings
    method = settings.word("adapter") or "full"
    bits = 8 if settings.on("load_in_8bit") else 4 if settings.on("load_in_4bit") or method == "qlora" else None
    made.tune(method, "adapter", bits)
    made.spell("tuning", "adapter")
    if settings.on("lora_target_linear"):
        made.put("lora_targets", ("all-linear",), "lora_target_linear")


def _read_precision(made: Translation, job: Job) -> None:
    """`bf16: auto` follows the GPU, and before Ampere the version of torch too. Weights load in the same type."""
    settings, gpus = made.settings, made.settings.context.gpus
    automatic = settings.word("bf16", "auto") == "auto" and not settings.on("fp16 float16")
    explicit = settings.on("bfloat16") or (settings.on("bf16") and settings.word("bf16") != "auto")
    precision = "bf16" if automatic or explicit else "fp16" if settings.on("fp16 float16") else "fp32"
    half = precision != "fp32" and not (automatic or settings.on("bf16 fp16"))  # float16 and bfloat16 mean no autocast
    made.put("pure", half or None, "float16 bfloat16")
    old = gpus and any((gpu.capability or (8, 0)) < (8, 0) for gpu in gpus.visible_to(job))
    for field in ("precision", "weights_dtype"):
        made.put(field, precision, f"{precision} bf16", sure=not (automatic and old))


def _read_sharding(made: Translation) -> None:
    settings = made.settings
    keys = [key for key in settings.values if key.startswith("fsdp_config.")]
    config = {key.partition(".")[2].removeprefix("fsdp_"): settings.values[key] for key in keys}
    if config or settings.on("fsdp"):
        words = settings.get("fsdp")
        version = settings.get("fsdp_version", config.get("version", 1))
        made.hand_on("fsdp", words if isinstance(words, list | str) else "auto_wrap", "fsdp fsdp_config")
        made.hand_on("fsdp_config", config | {"version": version}, "fsdp_config fsdp")
    else:
        made.hand_on("deepspeed", settings.get("deepspeed") or None, "deepspeed")


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """axolotl's own words, and the launcher's."""
    at = words.index("--") if "--" in words else len(words)
    return words[:at], words[at + 1 :]


def _config_among(words: list[str]) -> str | None:
    flags = {key_of(flag): values for flag, values in split_flags(words)}
    if named := flags.get("config"):
        return named[0]
    if words and not words[0].startswith("-"):
        return words[0]
    others = {values[0] for key, values in flags.items() if values and key in ("sweep", "cloud", "deepspeed")}
    files = (word for word in words if word.endswith((".yml", ".yaml")) and not word.startswith("-"))
    return next((file for file in files if file not in others), None)
