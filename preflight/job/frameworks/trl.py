"""TRL's command and the scripts that it runs [0.13 to 1.9: cli/, scripts/utils.py and trainer/*_config.py]."""

import os
import re

from preflight.core.edits import Line, Spelling
from preflight.facts.job import VISIBLE_DEVICES, Job, Launch, Program
from preflight.facts.recipe import Recipe
from preflight.job import vocabulary
from preflight.job.arguments import key_of
from preflight.job.context import Context, Refused
from preflight.job.frameworks import inputs, launching
from preflight.job.frameworks.settings import Settings, find_installed
from preflight.job.frameworks.translation import FieldTable, Translation
from preflight.job.launchers import torchrun
from preflight.job.launchers.accelerate_flags import GRAMMAR
from preflight.job.launchers.descriptors import ACCELERATE, TORCHRUN
from preflight.job.launchers.flags import Grammar
from preflight.knowledge import versions

NAME = "trl"
LAUNCHER = launching.framework_launcher(NAME, {**ACCELERATE.options, "devices": VISIBLE_DEVICES})
BY_TORCHRUN = launching.framework_launcher(NAME, TORCHRUN.options)
COMMAND_SOURCE = "trl/cli/commands/training.py"
# What the script declares doesn't reach accelerate, though accelerate has a flag of that name.
THE_SCRIPTS = ("gradient_accumulation_steps", "debug", "fp16", "env", "tp_size")
_FSDP = ("--use_fsdp", "--fsdp_auto_wrap_policy=TRANSFORMER_BASED_WRAP", "--fsdp_state_dict_type=FULL_STATE_DICT")
# The files of trl/accelerate_configs as flags, for where TRL's own copy is not seen.
PRESET_RANKS = 8
EVERY_PRESET = (f"--num_processes={PRESET_RANKS}", "--mixed_precision=bf16")
PRESETS = {
    "single_gpu": ("--num_processes=1",),
    "multi_gpu": ("--multi_gpu",),
    "fsdp1": (*_FSDP, "--fsdp_version=1"),
    "fsdp2": (*_FSDP, "--fsdp_version=2"),
    **{f"zero{stage}": ("--use_deepspeed", f"--zero_stage={stage}") for stage in (1, 2, 3)},
}
FIELDS: FieldTable = {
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
    from_file = settings.get("env")
    if isinstance(from_file, dict):
        variables = {str(name): str(value) for name, value in from_file.items()}
        context = context.with_variables({**context.environ.variables, **variables})
    for_accelerate = [*_config_flags(settings), *_flags_for(GRAMMAR, settings)]
    for_torchrun = _flags_for(torchrun.GRAMMAR, settings)
    if for_torchrun and set(for_accelerate) < set(for_torchrun) and _can_use_torchrun(context):
        ranks = f"--nproc_per_node={context.visible_gpus() or 1}"
        return launching.launch_through(["torchrun", ranks, *for_torchrun], command, context, BY_TORCHRUN)
    return launching.launch_through(["accelerate", "launch", *for_accelerate], command, context, LAUNCHER)


def _flags_for(grammar: Grammar, settings: Settings) -> list[str]:
    """Return the settings that are this launcher's, as its flags."""
    flags = []
    for flag in grammar.flags:
        if flag.name in THE_SCRIPTS:
            continue
        if flag.kind and settings.find(flag.name):
            flags.append(f"--{flag.name}={settings.get(flag.name)}")
        elif settings.on(flag.name):
            flags.append(f"--{flag.name}")
    return flags


def _can_use_torchrun(context: Context) -> bool:
    """Say whether the installed command starts torchrun when it gets torchrun's flags, as 1.20 does."""
    return "torch.distributed.run" in context.installed_source(COMMAND_SOURCE)


def recipe(task: str, arguments: list[str], job: Job, context: Context) -> Recipe:
    settings = _read(arguments, context)
    defaults = vocabulary.trl_defaults(context.python)
    if settings.on("fp16"):
        defaults["bf16"] = False
    if task in ("grpo", "rloo"):
        defaults["max_length"] = None
    made = Translation(NAME, settings)
    made.use_trainer(defaults | {"learning_rate": None})
    made.take(FIELDS)
    made.take({"seq_len": (("max_length", "max_seq_length"), defaults["max_length"])})
    usual_dtype = "fp32" if versions.TRL_LOADS_FP32.holds_for(context.python) else None
    dtype_keys = ("dtype", "torch_dtype") if usual_dtype else ("torch_dtype", "dtype")
    made.take({"weights_dtype": (dtype_keys, usual_dtype)})
    made.put("objective", OBJECTIVES.get(task, task))
    _read_loss(made, task, defaults.get("loss_type"))
    _read_tuning(made)
    made.leave_out({"vLLM": settings.on("use_vllm"), "activation offloading": settings.on("activation_offloading")})
    if versions.seen_version("trl", context.python) is None:
        made.doubt_defaults("bf16", "gradient_checkpointing", "weights_dtype", "fused_loss")
    if job.framework and versions.TRL_HAS_PRESETS.holds_for(context.python):
        _offer_presets(made, job)
    if job.framework or job.program.kind == "module":  # a copy of its script may have other arguments
        _declare(made, task, by_command=bool(job.framework))
        script = context.installed_source(f"trl/scripts/{task}.py")
        script = script or context.installed_source(f"trl/commands/scripts/{task}.py")  # before 0.13
        made.inputs = inputs.of_trl(made, task, script)
    return made.recipe()


def _declare(made: Translation, task: str, *, by_command: bool) -> None:
    """Name the classes that the task's script parses into, and what this release lets through."""
    context = made.settings.context
    script = context.installed_source(f"trl/scripts/{task}.py")
    classes = f"trl.scripts.{task}.dataclass_types"
    if not script:
        classes = f"trl.commands.scripts.{task}.parser"  # before 0.13
    others = {"config", "env"}
    if by_command:
        others |= {"accelerate_config", *_launcher_flags(made.settings)}

    launcher_gets_the_rest = by_command and _hands_the_rest_to_its_launcher(task, context)
    takes_any_flag = "return_remaining_strings=True" in script
    parser_refuses_keys = "Unknown arguments from config file" in context.installed_source("trl/scripts/utils.py")
    takes_any_key = takes_any_flag or "fail_with_unknown_args=False" in script or not parser_refuses_keys
    ignored = set()
    for key, setting in made.settings.found.items():
        is_let_through = takes_any_key if setting.source.kind == "file" else takes_any_flag
        if is_let_through and not launcher_gets_the_rest:
            ignored.add(key)
    made.declare(f"trl {task}", (classes,), others=frozenset(others), ignored=frozenset(ignored))


def _hands_the_rest_to_its_launcher(task: str, context: Context) -> bool:
    """Say whether the command gives what the script doesn't declare to a launcher, which refuses what it doesn't."""
    if "launch_args" in context.installed_source(COMMAND_SOURCE):
        return True
    branch = re.search(rf'command == "{task}":(.*?)launch_command\(', context.installed_source("trl/cli.py"), re.DOTALL)
    return branch is not None and "launch_args" in branch[1]


def _launcher_flags(settings: Settings) -> set[str]:
    """Return the names that accelerate or torchrun takes, by our tables or by their installed source."""
    names = {key for key in settings.found if key.startswith(GRAMMAR.open_prefixes)}
    grammars = [GRAMMAR]
    if _can_use_torchrun(settings.context):
        grammars.append(torchrun.GRAMMAR)
    for grammar in grammars:
        names |= {flag.name for flag in grammar.flags}
        declared = re.findall(r'"(--[\w-]+)"', settings.context.installed_source(grammar.source))
        names |= set(map(key_of, declared))
    return names | {name.replace("_", "-") for name in names}


def _read_loss(made: Translation, task: str, usual_loss: str | None) -> None:
    settings = made.settings
    chunked = task == "sft" and settings.get("loss_type", default=usual_loss) == "chunked_nll"
    fuses_all = versions.TRL_FUSES_LOSSES.holds_for(settings.context.python)
    always_fused = fuses_all and task.upper() in vocabulary.TRL_FUSING_TRAINERS
    fused = always_fused or chunked or settings.on("use_liger_kernel", "use_liger")
    made.put("fused_loss", fused, "use_liger_kernel", "use_liger", "loss_type")
    made.spell("fused_loss", "use_liger_kernel")


def _read_tuning(made: Translation) -> None:
    settings = made.settings
    bits = None
    if settings.on("load_in_4bit"):
        bits = 4
    elif settings.on("load_in_8bit"):
        bits = 8
    made.tune("lora" if bits or settings.on("use_peft") else "full", "use_peft", bits=bits)
    made.offer("tuning", "lora", {"use_peft": True})
    made.offer("tuning", "qlora", {"use_peft": True, "load_in_4bit": True})


def _offer_presets(made: Translation, job: Job) -> None:
    """Let a fix shard by a preset, unless that would undo the user's own file, sharding or precision."""
    settings = made.settings
    if settings.find("config_file") or settings.word("accelerate_config", default="multi_gpu") not in PRESETS:
        return
    made.accelerate = Spelling("flag")
    if settings.on("fsdp", "deepspeed", "use_fsdp", "use_deepspeed") or not made.argument("bf16"):
        return
    ranks: tuple[Line, ...] = ()
    if job.world_size not in (None, PRESET_RANKS) and not settings.find("num_processes"):
        ranks = (Line("launcher flag", "--num_processes", job.world_size),)
    preset = made.spelling("accelerate_config")
    if not settings.find("accelerate_config"):
        preset = Spelling("flag", "--accelerate_config")
    made.presets["strategy", "fsdp"] = (preset.line("fsdp2"), *ranks)
    made.presets["fsdp_offload", True] = (Line("flag", "--fsdp_offload_params", "true"),)
    made.presets["state_dict_type", "sharded"] = (Line("flag", "--fsdp_state_dict_type", "SHARDED_STATE_DICT"),)
    made.presets["cpu_ram_efficient_loading", True] = ()  # the preset has it
    for name in ("zero1", "zero2", "zero3"):
        made.presets["zero", (name, "none")] = (preset.line(name), *ranks)


def _read(argv: list[str], context: Context) -> Settings:
    """Read the file of --config, and the flags over it."""
    typed, settings = Settings(context), Settings(context)
    typed.read_flags(argv)
    if config := vocabulary.text(typed.get("config")):
        settings.read_file(config)
    settings.read_flags(argv)
    return settings


def _config_flags(settings: Settings) -> list[str]:
    """Return accelerate's flags for --accelerate_config, which is a file or a preset."""
    name = vocabulary.text(settings.get("accelerate_config"))
    if name is None:
        return []
    path = settings.context.environ.path(name)
    found = path if os.path.isfile(path) else find_installed(f"trl/accelerate_configs/{name}.yaml", settings.context)
    if found and name == "single_gpu":
        return [f"--config_file={found}", *PRESETS[name]]  # its file says 8
    if found:
        return [f"--config_file={found}"]
    if name in PRESETS:
        return [*EVERY_PRESET, *PRESETS[name]]
    raise Refused(
        f"{name} is neither a file nor one of TRL's presets",
        fix=f"Give --accelerate_config a file's path, or one of {', '.join(PRESETS)}.",
    )
