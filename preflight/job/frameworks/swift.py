"""ms-swift [2.6 to 4.5: cli/main.py, arguments/, config/ and utils/env.py]."""

import contextlib
from typing import Any

from preflight.core.edits import Edit, Fix, prose
from preflight.core.text import count
from preflight.facts.command import Problem
from preflight.facts.job import Job, Launch, Program
from preflight.facts.recipe import Recipe
from preflight.job import vocabulary
from preflight.job.arguments import CONFIG_SUFFIXES, truth
from preflight.job.context import Context
from preflight.job.frameworks import inputs, launching
from preflight.job.frameworks.settings import Settings
from preflight.job.frameworks.translation import FieldTable, Translation
from preflight.knowledge import versions
from preflight.system.files import BadFile, read_json

NAME = "ms-swift"
LAUNCHER = launching.framework_launcher(NAME, launching.TORCHRUN_BY_VARIABLES)
VARIABLES = {name: name.upper() for name in ("nproc_per_node", "master_port", "nnodes", "node_rank", "master_addr")}
FIELDS: FieldTable = {
    "model": (("model", "model_id_or_path"), None),
    "model_revision": ("model_revision", None),
    "micro_batch": (("per_device_train_batch_size", "batch_size", "micro_batch_size"), 1),
    "seq_len": ("max_length", None),
    "packed": ("packing", False),
    "attention": ("attn_impl", None),
    "fused_loss": (("use_liger_kernel", "use_liger"), False),
    "lora_rank": ("lora_rank", 8),
    "lora_targets": ("target_modules", "all-linear"),
    "double_quantization": ("bnb_4bit_use_double_quant", True),
    "weights_dtype": (("torch_dtype", "dtype"), "auto"),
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
REGISTRIES = {"template": "template.constant.TemplateType", "model_type": "model.constant.ModelType"}
ARGUMENT_CLASSES = {  # in versions 4 and 3
    "sft": ("swift.arguments.SftArguments", "swift.llm.TrainArguments"),
    "pt": ("swift.arguments.PretrainArguments", "swift.llm.TrainArguments"),
    "rlhf": ("swift.arguments.RLHFArguments", "swift.llm.RLHFArguments"),
}
TUNER = ("tuner_type", "train_type", "sft_type")
FREEZING = ("freeze_parameters", "freeze_parameters_ratio", "freeze_parameters_regex", "lisa_activated_layers")
# The DeepSpeed configs that it ships, each with its stage and what it offloads.
PRESETS = {
    "zero0": (0, "none"),
    "zero1": (1, "none"),
    "zero2": (2, "none"),
    "zero3": (3, "none"),
    "zero2_offload": (2, "optimizer"),
    "zero3_offload": (3, "all"),
}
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
    from_file = settings.get("ENV")
    if isinstance(from_file, dict):
        env = {str(name): str(value) for name, value in from_file.items()} | env
    context = context.with_variables(env)
    if "NPROC_PER_NODE" not in env and "NNODES" not in env:
        return launching.launch_alone(command, context, LAUNCHER)
    line = ["torchrun", *launching.torchrun_flags(env, VARIABLES)]
    sources = {field: name for field, name in VARIABLES.items() if name in env}
    return launching.launch_through(line, command, context, LAUNCHER, sources=sources)


def recipe(task: str, arguments: list[str], job: Job, context: Context) -> Recipe:
    settings = _read(arguments, context)
    megatron = str(job.program.script).endswith("megatron")
    made = Translation(NAME, settings)
    made.use_trainer(TRAINER_DEFAULTS)
    made.take(FIELDS)
    if megatron and settings.find("moe_grouped_gemm"):
        made.hand_on("moe_grouped_gemm", settings.get("moe_grouped_gemm"))
    if not (settings.on("use_hf") or truth(job.env.get("USE_HF"))):
        made.put("model_hub", "ModelScope")
    kind = settings.word("rlhf_type", default="dpo") if task == "rlhf" else "sft"
    made.put("objective", OBJECTIVES.get(kind, kind), "rlhf_type")
    _read_tuning(made, usual="full" if megatron else "lora")
    _read_precision(made)
    _read_deepspeed(made)
    _read_fsdp(made)
    made.load_on_device(job)
    made.leave_out(
        {
            "Megatron-LM": megatron,
            "Ray": settings.on("use_ray"),
            "vLLM": settings.on("use_vllm"),
            "Unsloth": settings.word("tuner_backend") == "unsloth",
            "a low-memory optimizer": settings.on("use_galore", "optimizer"),
            "frozen layers": settings.on(*FREEZING),
            "sequence parallelism": settings.several("sequence_parallel_size"),
            "tensor parallelism": settings.several("deepspeed_autotp_size"),
        }
    )
    if not megatron and (job.framework or job.program.kind == "module"):  # a script may bring its own arguments
        _declare(made, task)
    one_gpu_each = job.per_task or job.env.get("SWIFT_SINGLE_DEVICE_MODE") == "1"
    generates_on_spare_gpus = task == "rlhf" and settings.on("use_vllm", "use_lmdeploy")
    if not (one_gpu_each or megatron or generates_on_spare_gpus or settings.on("use_ray")):
        _read_placement(made, job, certain=task != "rlhf" and job.framework == NAME)
    made.inputs = inputs.of_swift(made)
    return made.recipe()


def _declare(made: Translation, task: str) -> None:
    """Name the class that this task's flags fill. Swift turns a file's keys into flags too."""
    settings = made.settings
    newer, older = ARGUMENT_CLASSES.get(task, ARGUMENT_CLASSES["sft"])
    has_newer = versions.SWIFT_SAYS_TUNER_TYPE.holds_for(settings.context.python)
    package = "swift" if has_newer else "swift.llm"
    registries = [(key, f"{package}.{registry}") for key, registry in REGISTRIES.items()]
    if settings.on("external_plugins", "custom_register_path"):  # these may register more
        registries = []
    made.declare(
        f"swift {task}",
        (newer if has_newer else older,),
        route="flags",
        others=frozenset(("ENV", "config")),
        ignored=frozenset(settings.found if settings.on("ignore_args_error", "use_ray") else ()),
        registries=tuple(registries),
        values_arrive=False,  # it settles them among themselves before the Trainer's arguments see them
    )


def _read(argv: list[str], context: Context) -> Settings:
    """Read the settings. Flags overrule a file that stands first; the file of version 3's --config overrules flags."""
    settings = Settings(context)
    if argv and argv[0].endswith(CONFIG_SUFFIXES) and not argv[0].startswith("-"):
        settings.read_file(argv[0])
    settings.read_flags(argv)
    if config := vocabulary.text(settings.get("config")):
        settings.read_file(config)
    return settings


def _read_tuning(made: Translation, usual: str) -> None:
    settings = made.settings
    bits = vocabulary.positive(settings.get("quant_bits", "quantization_bit"))
    made.tune(settings.word(*TUNER, default=usual), *TUNER, bits=bits)
    newest = "tuner_type" if versions.SWIFT_SAYS_TUNER_TYPE.holds_for(settings.context.python) else "train_type"
    key = next((key for key in TUNER if settings.find(key)), newest)
    made.offer("tuning", "lora", {key: "lora"})
    made.offer("tuning", "qlora", {key: "lora", "quant_method": "bnb", "quant_bits": 4})


def _read_precision(made: Translation) -> None:
    """Let an unset precision follow the weights. fp32 ones get fp16 autocast."""
    if made.settings.find("bf16", "fp16"):
        return
    weights = made.value("weights_dtype", "auto")
    precision = "bf16" if weights in ("bf16", "auto") else "fp16"
    made.put("precision", precision, "torch_dtype", "dtype", sure=weights != "auto")


def _read_deepspeed(made: Translation) -> None:
    """Read --deepspeed, which takes a path, JSON, or the name of a file that swift ships."""
    name = made.settings.word("deepspeed").removeprefix("default-").replace("-", "_")
    if name in PRESETS:
        made.hand_on("deepspeed", _preset_config(*PRESETS[name]))
    elif name.startswith("{") and isinstance(made.argument("deepspeed"), str):
        made.hand_on("deepspeed", True)  # swift repairs JSON that we can't read
    if (name in PRESETS or not name) and not made.settings.on("fsdp"):
        for preset, (stage, offload) in PRESETS.items():
            made.offer("zero", (f"zero{stage}", offload), {"deepspeed": preset})


def _preset_config(stage: int, offload: str) -> dict[str, Any]:
    device = {"device": "none" if offload == "none" else "cpu", "pin_memory": True}
    zero: dict[str, Any] = {"stage": stage, "offload_optimizer": device, "overlap_comm": False}
    if stage == 3:
        zero |= {"offload_param": device, "stage3_gather_16bit_weights_on_model_save": True}
        zero |= {"reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"}
    else:
        zero |= {"reduce_bucket_size": 2e8, "allgather_bucket_size": 2e8}
    precision = {"fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}}
    return {"zero_optimization": zero, **dict.fromkeys(BATCH_KEYS, "auto"), **precision}


def _read_fsdp(made: Translation) -> None:
    """Read --fsdp, which takes the same three forms. Its one preset is fsdp2."""
    if versions.SWIFT_HAS_FSDP_PRESET.holds_for(made.settings.context.python):
        made.offer("strategy", "fsdp", {"fsdp": "fsdp2"})
    else:
        made.presets["strategy", "fsdp"] = (prose(f"shard the model with FSDP, in {NAME}'s own way"),)
    given = made.argument("fsdp")
    if not given:
        return
    if isinstance(given, str):
        with contextlib.suppress(BadFile):
            given = read_json(made.settings.context.environ.path(given))
    content = given if isinstance(given, dict) else {"fsdp_config": FSDP2}
    made.hand_on("fsdp", content.get("fsdp", "full_shard auto_wrap"))
    made.hand_on("fsdp_config", content.get("fsdp_config"), "fsdp")


def _read_placement(made: Translation, job: Job, certain: bool) -> None:
    """Note spare GPUs. swift shares all the visible ones among the ranks, and splits the model over each share."""
    gpus, ranks = made.settings.context.visible_gpus(job.env), job.nproc_per_node
    if not gpus or not ranks or gpus <= ranks:
        return
    made.leave_out({"a model split across GPUs": True})
    if gpus % ranks:
        cause = "Swift gives each rank an equal share of the visible GPUs, and stops where it can't."
    elif made.settings.on("deepspeed", "fsdp"):
        cause = "Swift would split the model over the spare GPUs, which it refuses to do under DeepSpeed or FSDP."
    else:
        return
    visible = job.env.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))
    devices = ",".join(visible.split(",")[:ranks])
    fix: Fix = ["Show it one GPU for each rank:", Edit("devices", devices)]
    summary = f"{count(ranks, 'rank')} on {gpus} visible GPUs"
    made.problems.append(Problem(summary=summary, cause=cause, fix=fix, certain=certain))
