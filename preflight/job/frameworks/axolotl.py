"""axolotl [0.4 to 0.18: cli/main.py, cli/utils/train.py, utils/schemas/ and utils/config/]."""

import os
from dataclasses import replace

from preflight.core.edits import Line
from preflight.core.plugins import Unavailable
from preflight.facts.job import Job, Launch, LauncherOption, Program
from preflight.facts.recipe import Recipe
from preflight.job import vocabulary
from preflight.job.arguments import key_of, negated
from preflight.job.context import Context
from preflight.job.frameworks import inputs, launching
from preflight.job.frameworks.settings import Settings, split_flags
from preflight.job.frameworks.translation import FieldTable, Translation

NAME = "axolotl"
# It hands these two flags of its own on to accelerate. Any other goes to the launcher after two dashes.
OWN_OPTIONS = {
    "nproc_per_node": LauncherOption("--num-processes"),
    "master_port": LauncherOption("--main-process-port"),
}
FIELDS: FieldTable = {
    "model": ("base_model", None),
    "model_revision": ("revision_of_model", None),
    "micro_batch": ("micro_batch_size", 1),
    "gradient_accumulation": ("gradient_accumulation_steps", None),
    "seq_len": ("sequence_len", 512),
    "packed": (("sample_packing", "pad_to_sequence_len"), False),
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
FUSED_LOSSES = ("liger_fused_linear_cross_entropy", "cut_cross_entropy", "chunked_cross_entropy")
OBJECTIVES = {"": "sft", "dpo": "dpo", "ipo": "dpo", "kto": "kto", "orpo": "orpo", "simpo": "orpo", "grpo": "grpo"}
UNMODELLED = {
    "activation offloading": ("activation_offloading", "layer_offloading"),
    "frozen layers": ("unfrozen_parameters", "lisa_n_layers"),
    "quantized experts": ("quantize_moe_experts",),
    "Ray": ("use_ray",),
    "vLLM": ("trl.use_vllm",),
    "fp8": ("fp8",),
}
PARALLELISM = {
    "tensor parallelism": ("tensor_parallel_size",),
    "sequence parallelism": ("context_parallel_size", "sequence_parallel_degree"),
    "expert parallelism": ("expert_parallel_size",),
    "replicated shards": ("dp_replicate_size",),
}
# axolotl has no defaults for these, so a new adapter gets PEFT's.
NEW_ADAPTER = {"lora_r": 8, "lora_alpha": 8, "lora_target_modules": ["q_proj", "v_proj"]}
FSDP_PRESETS = {  # by our setting and value: the key of fsdp_config, and its value
    ("fsdp_offload", True): ("offload_params", True),
    ("fsdp_offload", False): ("offload_params", False),
    ("cpu_ram_efficient_loading", True): ("cpu_ram_efficient_loading", True),
    ("state_dict_type", "sharded"): ("state_dict_type", "SHARDED_STATE_DICT"),
}
SCHEMAS = (  # from new to old
    "axolotl.utils.schemas.config.AxolotlInputConfig",
    "axolotl.utils.config.models.input.v0_4_1.AxolotlInputConfig",
)
AMPERE = (8, 0)  # a compute capability


def launch(command: Program, context: Context) -> Launch:
    own, extra = _split(list(command.arguments[1:]))
    options = Settings(context)
    options.read_flags(own)
    if options.on("cloud"):
        raise Unavailable("axolotl runs this job in the cloud, not here")
    if options.on("use_ray"):
        return launching.launch_on_ray(command, context, NAME)
    tool = options.word("launcher", default="accelerate")
    if tool == "python" or options.on("no_accelerate"):
        return launching.launch_alone(command, context, NAME)
    argv = _torchrun_argv(extra) if tool == "torchrun" else _accelerate_argv(options, extra)
    read = launching.launch_through(argv, command, context, NAME, after_flags=0)
    if read.job is None or "--" in command.arguments:
        return read
    launcher = read.job.launcher
    flags = {
        name: option._replace(needs=("--",)) for name, option in launcher.options.items() if not option.is_variable
    }
    if tool != "torchrun":
        flags |= OWN_OPTIONS
    return read._replace(job=replace(read.job, launcher=launcher.with_options(**flags)))


def _torchrun_argv(extra: list[str]) -> list[str]:
    has_endpoint = any("--rdzv_endpoint" in word for word in extra)
    has_backend = any("--rdzv_backend" in word for word in extra)
    if has_endpoint and not has_backend:
        return ["torchrun", *extra, "--rdzv_backend=c10d"]
    return ["torchrun", *extra]


def _accelerate_argv(options: Settings, extra: list[str]) -> list[str]:
    given = [f"--{key}={options.get(key)}" for key in ("num_processes", "main_process_port") if options.find(key)]
    return ["accelerate", "launch", *given, *extra]


def recipe(task: str, arguments: list[str], job: Job, context: Context) -> Recipe:
    settings = _read(arguments, context)
    made = Translation(NAME, settings)
    made.put("uses_trainer", True)
    made.take(FIELDS)
    made.put("fused_loss", settings.on(*FUSED_LOSSES), *FUSED_LOSSES)
    objective = "reward" if settings.on("reward_model") else OBJECTIVES.get(settings.word("rl"), "other")
    made.put("objective", objective, "rl", "reward_model")
    online = settings.on("wandb_project") and settings.word("wandb_mode") not in ("offline", "disabled")
    made.use_wandb(online, "wandb_project")
    made.hand_on("save_strategy", settings.get("save_strategy"))
    if settings.on("val_set_size", "test_datasets"):
        keys = ("eval_batch_size", "micro_batch_size")
        made.put("eval_batch", vocabulary.positive(settings.get(*keys, default=1)), *keys)
        made.spell("eval_batch", "eval_batch_size")
    _read_older_attention(made)
    _read_tuning(made)
    _read_precision(made, job)
    _read_sharding(made)
    made.load_on_device(job)
    _read_unmodelled(made, job)
    made.inputs = inputs.of_axolotl(made)
    made.declare(NAME, SCHEMAS, route="axolotl", certain=not settings.on("sweep"))
    return made.recipe()


def _read(argv: list[str], context: Context) -> Settings:
    own, _ = _split(argv)
    settings = Settings(context)
    config = _config_among(own)
    if config and not os.path.isdir(context.environ.path(config)):
        settings.read_file(config)
    else:  # given a folder, axolotl asks which file
        settings.partial = True
    settings.read_flags([word for word in own if word != config])
    for key, setting in list(settings.found.items()):
        if key.startswith("no_"):
            settings.set(key.removeprefix("no_"), negated(setting))
    return settings


def _read_older_attention(made: Translation) -> None:
    """Read the switches that came before attn_implementation. A job that uses one gets its fix in them too."""
    for key, kind in OLDER_ATTENTION.items():
        if not made.settings.on(key):
            continue
        made.put("attention", kind, key)
        for other_key, other_kind in OLDER_ATTENTION.items():
            made.offer("attention", other_kind, {key: False, other_key: True})


def _read_tuning(made: Translation) -> None:
    settings = made.settings
    method = settings.word("adapter") or "full"
    bits = None
    if settings.on("load_in_8bit"):
        bits = 8
    elif settings.on("load_in_4bit") or method == "qlora":
        bits = 4
    made.tune(method, "adapter", bits=bits)
    if settings.on("lora_target_linear"):
        made.put("lora_targets", ("all-linear",), "lora_target_linear")
    missing = {}
    if method == "full":
        missing = {key: value for key, value in NEW_ADAPTER.items() if not settings.find(key)}
    made.offer("tuning", "lora", {"adapter": "lora", **missing})
    made.offer("tuning", "qlora", {"adapter": "qlora", "load_in_4bit": True, **missing})


def _read_precision(made: Translation, job: Job) -> None:
    """Read the type that it computes and loads in. `bf16: auto` follows the GPU, and before Ampere torch's version."""
    settings = made.settings
    wants_fp16 = settings.on("fp16", "float16")
    bf16_is_auto = settings.word("bf16", default="auto") == "auto"
    wants_bf16 = settings.on("bfloat16") or (settings.on("bf16") and not bf16_is_auto)
    automatic = bf16_is_auto and not wants_fp16
    if automatic or wants_bf16:
        precision = "bf16"
    elif wants_fp16:
        precision = "fp16"
    else:
        precision = "fp32"
    autocasts = automatic or settings.on("bf16", "fp16")  # as float16 and bfloat16 don't
    if precision != "fp32" and not autocasts:
        made.put("pure", True, "float16", "bfloat16")
    sure = not (automatic and _has_gpu_before_ampere(settings.context, job))
    made.put("precision", precision, precision, "bf16", sure=sure)
    made.put("weights_dtype", precision, precision, "bf16", sure=sure)
    made.offer("precision", "fp16", {"bf16": False, "fp16": True})
    made.offer("precision", "bf16", {"bf16": True, "fp16": False})


def _has_gpu_before_ampere(context: Context, job: Job) -> bool:
    if context.gpus is None:
        return False
    return any(gpu.capability and gpu.capability < AMPERE for gpu in context.gpus.visible_to(job))


def _read_sharding(made: Translation) -> None:
    settings = made.settings
    keys = {}  # by accelerate's name, which axolotl takes with "fsdp_" before it or without
    for key in settings.found:
        if key.startswith("fsdp_config."):
            keys[key.removeprefix("fsdp_config.").removeprefix("fsdp_")] = key
    if not keys and not settings.on("fsdp"):
        made.hand_on("deepspeed", settings.get("deepspeed") or None)
        return
    config = {name: settings.raw(key) for name, key in keys.items()}
    config["version"] = settings.get("fsdp_version", default=config.get("version", 1))
    words = settings.get("fsdp")
    made.hand_on("fsdp", words if isinstance(words, list | str) else "auto_wrap", "fsdp", "fsdp_config")
    made.hand_on("fsdp_config", config, "fsdp_config", "fsdp")
    if settings.file:
        _offer_fsdp_keys(made, settings.file, keys)


def _offer_fsdp_keys(made: Translation, file: str, keys: dict[str, str]) -> None:
    """Offer keys of fsdp_config, with the prefix or without, as the file's other keys are."""
    prefixed = any(key.startswith("fsdp_config.fsdp_") for key in keys.values())
    section = "fsdp_config.fsdp_" if prefixed else "fsdp_config."
    for preset, (name, value) in FSDP_PRESETS.items():
        made.presets[preset] = (Line("yaml key", keys.get(name, section + name), value, file),)


def _read_unmodelled(made: Translation, job: Job) -> None:
    settings = made.settings
    made.leave_out({feature: settings.on(*keys) for feature, keys in UNMODELLED.items()})
    made.leave_out({feature: settings.several(*keys) for feature, keys in PARALLELISM.items()})
    alone = job.rendezvous == "none" and not (job.accelerate or job.per_task)  # then its device_map is "auto"
    made.leave_out(
        {
            "a model split across GPUs": alone and settings.context.visible_gpus(job.env) != 1,
            "offloaded checkpoints": settings.word("gradient_checkpointing").startswith(("offload", "unsloth")),
        }
    )


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Return axolotl's own words, and the launcher's."""
    if "--" not in argv:
        return argv, []
    at = argv.index("--")
    return argv[:at], argv[at + 1 :]


def _config_among(argv: list[str]) -> str | None:
    flags = {key_of(flag): values for flag, values in split_flags(argv)}
    if named := flags.get("config"):
        return named[0]
    if argv and not argv[0].startswith("-"):
        return argv[0]
    other_files = {flags[key][0] for key in ("sweep", "cloud", "deepspeed") if flags.get(key)}
    for word in argv:
        if word.endswith((".yml", ".yaml")) and not word.startswith("-") and word not in other_files:
            return word
    return None
