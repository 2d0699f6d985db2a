"""TRL's command and the scripts that it runs [0.13 to 1.9: cli/, scripts/utils.py and trainer/*_config.py]."""

import os

from preflight.facts.job import VISIBLE_DEVICES, Job, Launch, Program
from preflight.facts.recipe import Recipe
from preflight.job import vocabulary
from preflight.job.context import Context, Refused
from preflight.job.frameworks import launching
from preflight.job.frameworks.settings import Settings, find_installed
from preflight.job.frameworks.translation import Translation
from preflight.job.launchers.accelerate import GRAMMAR
from preflight.job.launchers.descriptors import ACCELERATE

NAME = "trl"
LAUNCHER = launching.framework_launcher(NAME, {**ACCELERATE.options, "devices": VISIBLE_DEVICES})
# What the script declares doesn't reach accelerate, though accelerate has a flag of that name.
THE_SCRIPTS = ("gradient_accumulation_steps", "debug", "fp16", "env", "tp_size")
_FSDP = "--use_fsdp --fsdp_auto_wrap_policy=TRANSFORMER_BASED_WRAP --fsdp_state_dict_type=FULL_STATE_DICT"
# The files of trl/accelerate_configs as flags, for where TRL's own copy is not seen.
PRESETS = {
    "single_gpu": "--num_processes=1",
    "multi_gpu": "--multi_gpu",
    "fsdp1": f"{_FSDP} --fsdp_version=1",
    "fsdp2": f"{_FSDP} --fsdp_version=2",
    **{f"zero{stage}": f"--use_deepspeed --zero_stage={stage}" for stage in (1, 2, 3)},
}
FIELDS = {
    "model": ("model_name_or_path", None),
    "model_revision": ("model_revision", None),
    "packed": ("packing", False),
    "attention": ("attn_implementation", None),
    "lora_rank": ("lora_r", 16),
    "lora_targets": ("lora_target_modules", None),
    "double_quantization": ("use_bnb_nested_quant", False),
}
OBJECTIVES = {"rloo": "grpo"}


def launch(command: Program, context: Context) -> Launch:
    settings = _read(list(command.arguments[1:]), context)
    if isinstance(env := settings.get("env"), dict):
        variables = {str(name): str(value) for name, value in env.items()}
        context = context.with_variables({**context.environ.variables, **variables})
    line = ["accelerate", "launch", *_config_flags(settings)]
    for flag in GRAMMAR.flags:
        if flag.name not in THE_SCRIPTS and (settings.find if flag.kind else settings.on)(flag.name):
            line += [f"--{flag.name}={settings.get(flag.name)}" if flag.kind else f"--{flag.name}"]
    return launching.launch_through(line, command, context, LAUNCHER)


def recipe(task: str, arguments: list[str], job: Job, context: Context) -> Recipe:
    settings = _read(arguments, context)
    made = Translation(NAME, settings)
    version = context.version("trl")
    defaults = {name: value for since, name, value in vocabulary.TRL_DEFAULTS if (version or since) >= since}
    if settings.on("fp16"):
        defaults["bf16"] = False
    made.use_trainer(defaults | {"learning_rate": None})
    made.take(FIELDS)
    made.take({"seq_len": ("max_length max_seq_length", None if task in ("grpo", "rloo") else defaults["max_length"])})
    fp32 = (version or vocabulary.TRL_LOADS_FP32) >= vocabulary.TRL_LOADS_FP32
    made.take({"weights_dtype": ("dtype torch_dtype", "fp32" if fp32 else None)})
    chunked = task == "sft" and settings.get("loss_type", defaults.get("loss_type")) == "chunked_nll"
    newer = version is None or version >= vocabulary.TRL_FUSES_LOSSES
    always_fused = newer and task.upper() in vocabulary.TRL_FUSING_TRAINERS
    fused = always_fused or chunked or settings.on("use_liger_kernel use_liger")
    made.put("fused_loss", fused, "use_liger_kernel use_liger loss_type")
    made.spell("fused_loss", "use_liger_kernel")
    bits = 4 if settings.on("load_in_4bit") else 8 if settings.on("load_in_8bit") else None
    made.tune("lora" if settings.on("use_peft") or bits else "full", "use_peft", bits)
    made.put("objective", OBJECTIVES.get(task, task))
    made.leave_out({"vLLM": settings.on("use_vllm"), "activation offloading": settings.on("activation_offloading")})
    if version is None:  # these defaults depend on it
        for name in ("bf16", "gradient_checkpointing", "weights_dtype", "fused_loss"):
            if name in made.sources and made.sources[name].kind == "default":
                made.sources[name] = made.guess()
    return made.recipe()


def _read(words: list[str], context: Context) -> Settings:
    typed, settings = Settings(context), Settings(context)
    typed.read_flags(words)
    if config := vocabulary.text(typed.get("config")):
        settings.read_file(config)
    settings.read_flags(words)
    return settings


def _config_flags(settings: Settings) -> list[str]:
    name = vocabulary.text(settings.get("accelerate_config"))
    if name is None:
        return []
    path = settings.context.environ.path(name)
    found = path if os.path.isfile(path) else find_installed(f"trl/accelerate_configs/{name}.yaml", settings.context)
    if found:
        return [f"--config_file={found}", *["--num_processes=1"] * (name == "single_gpu")]  # its file says 8
    if name in PRESETS:
        return ["--num_processes=8", "--mixed_precision=bf16", *PRESETS[name].split()]
    raise Refused(
        f"{name} is neither a file nor one of TRL's presets",
        fix=f"Give --accelerate_config a file's path, or one of {', '.join(PRESETS)}.",
    )
