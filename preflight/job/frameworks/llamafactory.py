"""LLaMA-Factory [0.8 to 0.9.5: cli.py, launcher.py, hparams/, model/adapter.py and v1/config/]."""

from collections.abc import Mapping
from dataclasses import replace

from preflight.core.text import dotted, quote
from preflight.facts.command import Problem
from preflight.facts.job import Job, Launch, Program
from preflight.facts.recipe import Recipe
from preflight.facts.training import Fsdp
from preflight.job import vocabulary
from preflight.job.context import Context, Refused
from preflight.job.frameworks import launching
from preflight.job.frameworks.settings import Settings
from preflight.job.frameworks.translation import Translation

NAME = "llama-factory"
LAUNCHER = launching.framework_launcher(NAME, launching.TORCHRUN_BY_VARIABLES)
READS_NODE_RANK = LONGER_CUTOFF = (0, 9, 1)
TAKES_OVERRIDES = (0, 9, 3)
LOADS_WITH_OMEGACONF = (0, 9, 4)

FIELDS = {
    "model": ("model_name_or_path", None),
    "model_revision": ("model_revision", None),
    "model_cache_dir": ("cache_dir", None),
    "seq_len": ("cutoff_len", 2048),
    "lora_rank": ("lora_rank", 8),
    "lora_targets": ("lora_target", "all"),
    "double_quantization": ("double_quantization", True),
    "fused_loss": ("enable_liger_kernel", False),
}
V1_FIELDS = {
    "model": ("model", None),
    "seq_len": ("cutoff_len", 2048),
    "micro_batch": ("micro_batch_size", 1),
    "lora_rank": ("peft_config.r", None),
    "lora_targets": ("peft_config.target_modules", "all"),
    "gradient_checkpointing": ("enable_activation_checkpointing", True),
    "attention": ("flash_attn", "sdpa"),
    "output_dir": ("output_dir", None),
}
ATTENTION = {"fa2": "flash", "fa3": "flash", "true": "flash", "sdpa": "sdpa", "disabled": "eager", "off": "eager"}
OBJECTIVES = {"pt": "sft", "sft": "sft", "rm": "reward", "ppo": "ppo", "dpo": "dpo", "kto": "kto"}
UNMODELLED = {
    "a low-memory optimizer": "use_galore use_apollo use_badam use_adam_mini use_muon",
    "Unsloth": "use_unsloth use_unsloth_gc",
    "KTransformers": "use_kt",
    "Megatron-LM": "use_mca use_megatron_bridge",
    "fp8": "fp8",
}


def launch(command: Program, context: Context) -> Launch | None:
    env, gpus = context.environ.variables, context.visible_gpus()
    if command.arguments[0] != "train" and not _enabled(env, "USE_V1"):
        return None
    if not _enabled(env, "FORCE_TORCHRUN USE_MCA USE_MEGATRON_BRIDGE"):
        if _enabled(env, "USE_RAY"):
            return launching.launch_on_ray(command, context, NAME)
        if _enabled(env, "USE_KT") or (gpus is not None and gpus < 2):
            return launching.launch_alone(command, context, LAUNCHER)
    variables = {"nnodes": "NNODES", "nproc_per_node": "NPROC_PER_NODE"}
    line = ["torchrun", f"--nproc_per_node={gpus or 'gpu'}"]
    if "RDZV_ID" in env:
        endpoint = f"{env.get('MASTER_ADDR', '127.0.0.1')}:{env.get('MASTER_PORT', 0)}"
        line += [*launching.torchrun_flags(env, variables | {"rdzv_id": "RDZV_ID"}), "--rdzv_backend=c10d"]
        line += [f"--rdzv_endpoint={endpoint}"]
        line += (
            [f"--nnodes={env['MIN_NNODES']}:{env['MAX_NNODES']}"] if {"MIN_NNODES", "MAX_NNODES"} <= set(env) else []
        )
    else:
        variables |= {"master_addr": "MASTER_ADDR", "master_port": "MASTER_PORT"}
        variables["node_rank"] = "RANK" if _older(context, READS_NODE_RANK) else "NODE_RANK"
        line += ["--master_port=29500", *launching.torchrun_flags(env, variables)]
    sources = {field: name for field, name in variables.items() if name in env}
    read = launching.launch_through(line, command, context, LAUNCHER, sources=sources)
    if read.job is None or "MASTER_PORT" in env:
        return read
    launching.require_port(env, read.job.min_nodes)
    return replace(read, job=replace(read.job, master_port=None))


def recipe(task: str, arguments: list[str], job: Job, context: Context) -> Recipe:
    settings = Settings(context)
    made = Translation(NAME, settings)
    if arguments and arguments[0].endswith((".yaml", ".yml", ".json")):
        settings.read_file(arguments[0], unique_keys=(context.version("llamafactory") or ()) >= LOADS_WITH_OMEGACONF)
        settings.read_overrides(arguments[1:])
        settings.resolve()
        made.form = "override"
        made.problems += _override_problems(arguments, job, context)
    elif arguments and not arguments[0].startswith("-") and job.framework and "--model_name_or_path" not in arguments:
        cause = "LLaMA-Factory takes a first word for a file only by that ending."
        raise Refused(f"{arguments[0]} doesn't end in .yaml, .yml or .json", cause=cause, fix="Rename the file.")
    else:
        settings.read_flags(arguments)
    if _enabled(job.env, "USE_MODELSCOPE_HUB USE_OPENMIND_HUB"):
        made.put("model_hub", "ModelScope" if _enabled(job.env, "USE_MODELSCOPE_HUB") else "openMind")
    if _enabled(job.env, "USE_V1"):
        _read_v1(task, made, job)
    else:
        _read_trainer(made, job)
    made.leave_out({"Ray": _enabled(job.env, "USE_RAY"), "Megatron-LM": _enabled(job.env, "USE_MCA")})
    return made.recipe()


def _read_trainer(made: Translation, job: Job) -> None:
    settings = made.settings
    made.use_trainer()
    made.take(FIELDS | ({"seq_len": ("cutoff_len", 1024)} if _older(settings.context, LONGER_CUTOFF) else {}))
    stage = settings.word("stage", "sft")
    made.take({"packed": ("packing neat_packing", stage == "pt")})
    referenceless = stage == "dpo" and settings.word("pref_loss") in ("orpo", "simpo")
    made.put("objective", "orpo" if referenceless else OBJECTIVES.get(stage, "other"), "stage")
    method = settings.word("finetuning_type", "lora")
    made.tune(method, "finetuning_type", vocabulary.positive(settings.get("quantization_bit")))
    made.spell("tuning", "finetuning_type")
    made.spell("quantization_bits", "quantization_bit")
    made.offer("tuning", "lora", {"finetuning_type": "lora"})
    made.offer("tuning", "qlora", {"finetuning_type": "lora", "quantization_bit": 4})
    made.put("attention", ATTENTION.get(settings.word("flash_attn")), "flash_attn")
    made.spell("attention", "flash_attn")
    made.put(
        "gradient_checkpointing", not settings.on("disable_gradient_checkpointing"), "disable_gradient_checkpointing"
    )
    made.spell("gradient_checkpointing", "disable_gradient_checkpointing", words=((True, False), (False, True)))
    made.hand_on("pure_bf16", settings.get("pure_bf16"), "pure_bf16")
    made.hand_on("hf_hub_token", settings.get("hf_hub_token"), "hf_hub_token")
    half = "bf16" if settings.on("bf16 pure_bf16") else "fp16" if settings.on("fp16") else "auto"
    under_deepspeed = settings.on("deepspeed") or (job.accelerate and job.accelerate.distributed_type == "DEEPSPEED")
    upcast = method == "full" and not (settings.on("pure_bf16 use_badam") or under_deepspeed)
    made.put("weights_dtype", "fp32" if upcast else half, "bf16 fp16 pure_bf16")
    made.load_on_device(job)
    made.leave_out({feature: settings.on(keys) for feature, keys in UNMODELLED.items()})
    made.leave_out({"a run without training": settings.on("do_predict do_eval") and not settings.on("do_train")})
    alone = job.launcher.is_framework and job.rendezvous == "none" and "LOCAL_RANK" not in job.env
    if alone and settings.on("deepspeed") and not settings.on("use_kt"):
        made.problems.append(
            Problem(
                summary="DeepSpeed is set, but torchrun won't be used",
                cause="With one GPU, LLaMA-Factory starts no launcher, and then refuses DeepSpeed.",
                fix="Put before the command:\n  FORCE_TORCHRUN=1",
            )
        )


def _read_v1(task: str, made: Translation, job: Job) -> None:
    settings = made.settings
    made.take(V1_FIELDS)
    bits = vocabulary.positive(settings.get("quant_config.quantization_bit"))
    made.tune(settings.word("peft_config.name", "full"), "peft_config.name", bits)
    made.put("objective", OBJECTIVES.get(task, "sft"))
    made.put("precision", "bf16" if settings.get("bf16", True) else "fp32", "bf16")
    made.hand_on("deepspeed", settings.get("dist_config.config_file"), "dist_config.config_file")
    if settings.word("dist_config.name").startswith("fsdp"):
        made.put("strategy", "fsdp", "dist_config.name")
        made.put("fsdp", Fsdp(version=2), "dist_config.name")
    made.leave_out({"LLaMA-Factory's v1 trainer": True})


def _override_problems(arguments: list[str], job: Job, context: Context) -> list[Problem]:
    file, *overrides = arguments
    if overrides and _older(context, TAKES_OVERRIDES):
        summary = f"LLaMA-Factory {dotted(context.version('llamafactory') or ())} takes nothing after its file"
        fix = f"Move those settings into {quote(file)}, or upgrade to {dotted(TAKES_OVERRIDES)} or later."
        return [Problem(summary=summary, cause="It would not read the file at all.", fix=fix)]
    flag = next((word.partition("=")[0] for word in overrides if word.startswith("--")), None)
    if flag is None:
        return []
    return [
        Problem(
            summary=f"{flag} is not an override",
            cause='After a file, LLaMA-Factory reads only key=value, and stops with "Some keys are not used".',
            fix=f"Write it as:\n  {quote(flag[2:])}=VALUE",
            certain=not _enabled(job.env, "ALLOW_EXTRA_ARGS USE_V1"),
        )
    ]


def _enabled(env: Mapping[str, str], names: str) -> bool:
    return any(env.get(name, "").lower() in ("true", "y", "1") for name in names.split())


def _older(context: Context, than: tuple[int, ...]) -> bool:
    return (context.version("llamafactory") or than) < than
