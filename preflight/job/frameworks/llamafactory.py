"""LLaMA-Factory [0.8 to 0.9.5: cli.py, launcher.py, hparams/, model/adapter.py and v1/config/]."""

import os
from collections.abc import Mapping
from dataclasses import replace

from preflight.core.edits import OPPOSITES, SpelledEdit, Variable
from preflight.core.text import quote
from preflight.facts.command import Problem
from preflight.facts.job import Job, Launch, Program
from preflight.facts.recipe import Recipe
from preflight.facts.training import Fsdp
from preflight.job import vocabulary
from preflight.job.arguments import CONFIG_SUFFIXES
from preflight.job.context import Context, Refused
from preflight.job.frameworks import inputs, launching
from preflight.job.frameworks.settings import Settings, find_installed
from preflight.job.frameworks.translation import FieldTable, Translation
from preflight.knowledge import versions
from preflight.system.files import read_if_possible

NAME = "llama-factory"
LAUNCHER = launching.framework_launcher(NAME, launching.TORCHRUN_BY_VARIABLES)

FIELDS: FieldTable = {
    "model": ("model_name_or_path", None),
    "model_revision": ("model_revision", None),
    "model_cache_dir": ("cache_dir", None),
    "seq_len": ("cutoff_len", 2048),
    "lora_rank": ("lora_rank", 8),
    "lora_targets": ("lora_target", "all"),
    "double_quantization": ("double_quantization", True),
    "fused_loss": ("enable_liger_kernel", False),
}
V1_FIELDS: FieldTable = {
    "model": ("model", None),
    "seq_len": ("cutoff_len", 2048),
    "micro_batch": ("micro_batch_size", 1),
    "lora_rank": ("peft_config.r", None),
    "lora_targets": ("peft_config.target_modules", "all"),
    "gradient_checkpointing": ("enable_activation_checkpointing", True),
    "attention": ("flash_attn", "sdpa"),
    "output_dir": ("output_dir", None),
}
NO_VERSION_TEST = "DISABLE_VERSION_CHECK"
TEMPLATES = ("template", "llamafactory.data.template.register_template")
ATTENTION = {"fa2": "flash", "fa3": "flash", "true": "flash", "sdpa": "sdpa", "disabled": "eager", "off": "eager"}
OBJECTIVES = {"pt": "sft", "sft": "sft", "rm": "reward", "ppo": "ppo", "dpo": "dpo", "kto": "kto"}
UNMODELLED = {
    "a low-memory optimizer": ("use_galore", "use_apollo", "use_badam", "use_adam_mini", "use_muon"),
    "Unsloth": ("use_unsloth", "use_unsloth_gc"),
    "KTransformers": ("use_kt",),
    "Megatron-LM": ("use_mca", "use_megatron_bridge"),
    "fp8": ("fp8",),
}


def launch(command: Program, context: Context) -> Launch | None:
    env, gpus = context.environ.variables, context.visible_gpus()
    if command.arguments[0] != "train" and not _enabled(env, "USE_V1"):
        return None
    if not _enabled(env, "FORCE_TORCHRUN", "USE_MCA", "USE_MEGATRON_BRIDGE"):
        if _enabled(env, "USE_RAY"):
            return launching.launch_on_ray(command, context, NAME)
        if _enabled(env, "USE_KT") or gpus in (0, 1):
            return launching.launch_alone(command, context, LAUNCHER)
    if gpus == 0 and env.get("NPROC_PER_NODE", "gpu") == "gpu":
        raise Refused(
            "LLaMA-Factory is sent through torchrun, but no GPU is visible",
            cause="It starts a rank for each GPU, and torchrun refuses to start none.",
            fix="Check CUDA_VISIBLE_DEVICES and the container's --gpus, or give a number:\n  export NPROC_PER_NODE=1",
        )
    variables = {"nnodes": "NNODES", "nproc_per_node": "NPROC_PER_NODE"}
    line = ["torchrun", f"--nproc_per_node={gpus or 'gpu'}"]
    if "RDZV_ID" in env:
        line += launching.torchrun_flags(env, variables | {"rdzv_id": "RDZV_ID"})
        line += _elastic_flags(env)
    else:
        node_rank = "NODE_RANK" if versions.LLAMAFACTORY_READS_NODE_RANK.holds_for(context.python) else "RANK"
        variables |= {"master_addr": "MASTER_ADDR", "master_port": "MASTER_PORT", "node_rank": node_rank}
        line += ["--master_port=29500", *launching.torchrun_flags(env, variables)]
    sources = {field: name for field, name in variables.items() if name in env}
    read = launching.launch_through(line, command, context, LAUNCHER, sources=sources)
    if read.job is None or "MASTER_PORT" in env:
        return read
    launching.require_port(env, read.job.min_nodes)
    return read._replace(job=replace(read.job, master_port=None))


def _elastic_flags(env: Mapping[str, str]) -> list[str]:
    endpoint = f"{env.get('MASTER_ADDR', '127.0.0.1')}:{env.get('MASTER_PORT', 0)}"
    flags = ["--rdzv_backend=c10d", f"--rdzv_endpoint={endpoint}"]
    if "MIN_NNODES" in env and "MAX_NNODES" in env:
        flags.append(f"--nnodes={env['MIN_NNODES']}:{env['MAX_NNODES']}")
    return flags


def recipe(task: str, arguments: list[str], job: Job, context: Context) -> Recipe:
    settings = Settings(context)
    if arguments and arguments[0].endswith(CONFIG_SUFFIXES):
        unique_keys = versions.LLAMAFACTORY_LOADS_WITH_OMEGACONF.surely_holds_for(context.python)
        settings.read_file(arguments[0], unique_keys=unique_keys)
        settings.read_overrides(arguments[1:])
        settings.resolve()
        made = Translation(NAME, settings, form="override")
        made.problems += _override_problems(arguments, job, context)
    else:
        _refuse_other_file(arguments, job)
        settings.read_flags(arguments)
        made = Translation(NAME, settings)
    if _enabled(job.env, "USE_MODELSCOPE_HUB"):
        made.put("model_hub", "ModelScope")
    elif _enabled(job.env, "USE_OPENMIND_HUB"):
        made.put("model_hub", "openMind")
    if _enabled(job.env, "USE_V1"):
        _read_v1(task, made)
    else:
        _read_trainer(made, job)
        made.inputs = inputs.of_llamafactory(made)
    made.leave_out({"Ray": _enabled(job.env, "USE_RAY"), "Megatron-LM": _enabled(job.env, "USE_MCA")})
    return made.recipe()._replace(tests_versions=_tests_versions(job, context))


def _tests_versions(job: Job, context: Context) -> bool:
    """Say whether the installed release runs check_dependencies(). A script may turn that off, or bring its own."""
    if _enabled(job.env, NO_VERSION_TEST, "USE_V1"):
        return False
    if job.program.kind != "file" or not job.program.script:
        return True
    script = context.environ.path(job.program.script)
    beside = script.parent / "llamafactory" / "__init__.py"
    installed = find_installed("llamafactory/__init__.py", context)
    if os.path.exists(beside) and os.path.realpath(beside) != os.path.realpath(installed or ""):
        return False
    return NO_VERSION_TEST not in read_if_possible(script)


def _refuse_other_file(argv: list[str], job: Job) -> None:
    starts_with_a_name = bool(argv) and not argv[0].startswith("-")
    if starts_with_a_name and job.framework and "--model_name_or_path" not in argv:
        cause = "LLaMA-Factory takes a first word for a file only by that ending."
        raise Refused(f"{argv[0]} doesn't end in .yaml, .yml or .json", cause=cause, fix="Rename the file.")


def _read_trainer(made: Translation, job: Job) -> None:
    settings = made.settings
    made.use_trainer()
    made.take(FIELDS)
    if not versions.LLAMAFACTORY_HAS_LONGER_CUTOFF.holds_for(settings.context.python):
        made.take({"seq_len": ("cutoff_len", 1024)})
    stage = settings.word("stage", default="sft")
    made.take({"packed": (("packing", "neat_packing"), stage == "pt")})
    referenceless = stage == "dpo" and settings.word("pref_loss") in ("orpo", "simpo")
    made.put("objective", "orpo" if referenceless else OBJECTIVES.get(stage, "other"), "stage")

    method = settings.word("finetuning_type", default="lora")
    made.tune(method, "finetuning_type", bits=vocabulary.positive(settings.get("quantization_bit")))
    made.offer("tuning", "lora", {"finetuning_type": "lora"})
    made.offer("tuning", "qlora", {"finetuning_type": "lora", "quantization_bit": 4})
    made.put("attention", ATTENTION.get(settings.word("flash_attn")), "flash_attn")
    made.spell("attention", "flash_attn", words=(("flash", "fa2"), ("eager", "disabled")))
    key = "disable_gradient_checkpointing"
    made.put("gradient_checkpointing", not settings.on(key), key)
    made.spell("gradient_checkpointing", key, words=OPPOSITES)

    made.hand_on("pure_bf16", settings.get("pure_bf16"))
    made.hand_on("hf_hub_token", settings.get("hf_hub_token"))
    made.put("weights_dtype", _weights_dtype(settings, method, job), "bf16", "fp16", "pure_bf16")
    made.load_on_device(job)
    made.leave_out({feature: settings.on(*keys) for feature, keys in UNMODELLED.items()})
    made.leave_out({"a run without training": settings.on("do_predict", "do_eval") and not settings.on("do_train")})
    made.problems += _deepspeed_problems(settings, job)
    if not _enabled(job.env, "USE_MCA", "USE_MEGATRON_BRIDGE"):  # those bring arguments of their own
        _declare(made, job)
        made.problems += _evaluation_problems(made)


def _declare(made: Translation, job: Job) -> None:
    takes_any_key = _enabled(job.env, "ALLOW_EXTRA_ARGS", "ALLOW_EXTRA_KEYS")
    made.declare(
        "LLaMA-Factory",
        ("llamafactory.hparams.parser._TRAIN_ARGS",),
        ignored=frozenset(made.settings.found if takes_any_key else ()),
        registries=(TEMPLATES,) if job.framework else (),  # a script may register its own
    )


def _evaluation_problems(made: Translation) -> list[Problem]:
    settings = made.settings
    strategy = settings.word("eval_strategy")
    has_data = settings.on("eval_dataset", "val_size", "tokenized_path")
    if strategy not in ("steps", "epoch") or has_data or settings.partial:
        return []
    share = SpelledEdit("val_size", 0.1, made.spelling("val_size"))
    return [
        Problem(
            summary=f"eval_strategy is {strategy}, but there is no eval_dataset or val_size",
            cause="LLaMA-Factory would stop for lack of data to evaluate on.",
            fix=["Name an eval_dataset, or set a share aside:", share],
        )
    ]


def _weights_dtype(settings: Settings, method: str, job: Job) -> str:
    by_accelerate = job.accelerate is not None and job.accelerate.distributed_type == "DEEPSPEED"
    keeps_half = settings.on("pure_bf16", "use_badam", "deepspeed") or by_accelerate
    if method == "full" and not keeps_half:
        return "fp32"
    if settings.on("bf16", "pure_bf16"):
        return "bf16"
    return "fp16" if settings.on("fp16") else "auto"


def _read_v1(task: str, made: Translation) -> None:
    settings = made.settings
    made.take(V1_FIELDS)
    bits = vocabulary.positive(settings.get("quant_config.quantization_bit"))
    made.tune(settings.word("peft_config.name", default="full"), "peft_config.name", bits=bits)
    made.put("objective", OBJECTIVES.get(task, "sft"))
    made.put("precision", "bf16" if settings.get("bf16", default=True) else "fp32", "bf16")
    made.hand_on("deepspeed", settings.get("dist_config.config_file"), "dist_config.config_file")
    if settings.word("dist_config.name").startswith("fsdp"):
        made.put("strategy", "fsdp", "dist_config.name")
        made.put("fsdp", Fsdp(version=2), "dist_config.name")
    made.leave_out({"LLaMA-Factory's v1 trainer": True})


def _deepspeed_problems(settings: Settings, job: Job) -> list[Problem]:
    alone = job.launcher.is_framework and job.rendezvous == "none" and "LOCAL_RANK" not in job.env
    if not alone or not settings.on("deepspeed") or settings.on("use_kt"):
        return []
    return [
        Problem(
            summary="DeepSpeed is set, but torchrun won't be used",
            cause="With one GPU, LLaMA-Factory starts no launcher, and then refuses DeepSpeed.",
            fix=["Make it start one:", Variable("FORCE_TORCHRUN", 1)],
        )
    ]


def _override_problems(arguments: list[str], job: Job, context: Context) -> list[Problem]:
    file, *overrides = arguments
    change = versions.LLAMAFACTORY_TAKES_OVERRIDES
    if overrides and not change.holds_for(context.python):
        version = versions.seen_version(change.package, context.python)
        return [
            Problem(
                summary=f"LLaMA-Factory {version} takes nothing after its file",
                cause="It would not read the file at all.",
                fix=f"Move those settings into {quote(file)}, or upgrade to {change.since} or later.",
            )
        ]
    flags = [word.partition("=")[0] for word in overrides if word.startswith("--")]
    if not flags:
        return []
    return [
        Problem(
            summary=f"{flags[0]} is not an override",
            cause='After a file, LLaMA-Factory reads only key=value, and stops with "Some keys are not used".',
            fix=f"Write it as:\n  {quote(flags[0].removeprefix('--'))}=VALUE",
            certain=not _enabled(job.env, "ALLOW_EXTRA_ARGS", "USE_V1"),
        )
    ]


def _enabled(env: Mapping[str, str], *names: str) -> bool:
    """Say whether any of these variables is on, as LLaMA-Factory reads one."""
    return any(env.get(name, "").lower() in ("true", "y", "1") for name in names)
