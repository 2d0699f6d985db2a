"""LitGPT, whose ranks Lightning Fabric starts [0.5: finetune/ and utils.py; Fabric's LightningEnvironment]."""

import os
from typing import Any

from preflight.facts.declarations import Handover
from preflight.facts.job import Job, Launch, LauncherOption, Program
from preflight.facts.recipe import Recipe
from preflight.facts.training import Fsdp, Setting, Source
from preflight.job import vocabulary
from preflight.job.arguments import key_of
from preflight.job.context import Context, Refused
from preflight.job.frameworks import launching
from preflight.job.frameworks.settings import Settings, flags_as_typed, split_flags
from preflight.job.frameworks.translation import FieldTable, Translation
from preflight.job.launchers.descriptors import TORCH_VARIABLES

NAME = "litgpt"
LAUNCHER = launching.framework_launcher(
    NAME, {**TORCH_VARIABLES, "nproc_per_node": LauncherOption("--devices"), "nnodes": LauncherOption("--num_nodes")}
)
METHODS = ("lora", "full", "adapter", "adapter_v2")  # before 0.4, a word of its own after `finetune`
FIELDS: FieldTable = {
    "model": (("checkpoint_dir", "initial_checkpoint_dir"), None),
    "micro_batch": ("train.micro_batch_size", 1),
    "seq_len": ("train.max_seq_length", None),
    "lora_rank": ("lora_r", 8),
}
TARGETS = {  # by switch: the modules that it adapts, and its default
    "lora_query": (("q_proj",), True),
    "lora_key": (("k_proj",), False),
    "lora_value": (("v_proj",), True),
    "lora_projection": (("o_proj",), False),
    "lora_mlp": (("gate_proj", "up_proj", "down_proj"), False),
}
VARIABLES = {"master_addr": "MASTER_ADDR", "master_port": "MASTER_PORT", "node_rank": "NODE_RANK"}


def launch(command: Program, context: Context) -> Launch:
    task, *argv = command.arguments
    method, settings = _read(task, argv, context)
    env = context.environ.variables
    ranks = _ranks(method, settings)
    nodes = vocabulary.positive(settings.get("num_nodes")) or 1
    if settings.on("quantize") and (ranks or 1) * nodes > 1:
        cause = "LitGPT stops at once: it quantizes only on a single GPU."
        raise Refused("--quantize with several GPUs", cause=cause, fix="Drop --quantize, or use:\n  --devices 1")
    started_by_another = "LOCAL_RANK" in env or "SLURM_NTASKS" in env
    if started_by_another or (ranks == 1 and nodes == 1):  # then Fabric starts no ranks
        return launching.launch_alone(command, context, LAUNCHER, nproc_per_node=ranks, nnodes=nodes, min_nodes=nodes)
    launching.require_port(env, nodes)
    # Fabric's ranks meet as torchrun's static ones do, but no agent runs them.
    line = ["torchrun", f"--nnodes={nodes}", "--master_port=29500", *launching.torchrun_flags(env, VARIABLES)]
    changes: dict[str, Any] = {"launcher": LAUNCHER, "dies_of_hangup": False}
    if "MASTER_PORT" not in env:
        changes["master_port"] = None
    sources = {"nproc_per_node": "--devices", "master_port": "MASTER_PORT"}
    return launching.launch_through(line, command, context, LAUNCHER, nproc_per_node=ranks, sources=sources, **changes)


def _ranks(method: str, settings: Settings) -> int | None:
    """Return the ranks on this node; None where that depends on what was not seen."""
    visible = settings.context.visible_gpus()
    devices = settings.get("devices")
    if devices is None and method != "pretrain":
        return None if settings.partial else 1
    if devices in (None, "auto", -1):
        return 1 if visible == 0 else visible
    ranks = vocabulary.positive(devices)
    if ranks is None:
        raise Refused(f"--devices can't be {devices}", fix=f"Give a number, or auto:\n  --devices {visible or 1}")
    return ranks


def recipe(task: str, arguments: list[str], job: Job, context: Context) -> Recipe:
    method, settings = _read(task, arguments, context)
    pretraining = method == "pretrain"
    made = Translation(NAME, settings)
    made.take(FIELDS)
    if pretraining:
        made.take({"output_dir": ("out_dir", "out/pretrain"), "micro_batch": ("train.micro_batch_size", 4)})
    else:
        made.take({"output_dir": ("out_dir", f"out/finetune/{method}")})
    _find_download(made)
    _read_tuning(made, "full" if pretraining else method)
    _read_precision(made)
    made.put("attention", "sdpa")
    made.put("low_cpu_mem_usage", True)
    made.use_wandb(settings.word("logger_name") == "wandb", "logger_name")
    made.put("gradient_checkpointing", job.distributed and not pretraining, sure=job.world_size is not None)
    if job.distributed:
        made.put("strategy", "fsdp", sure=job.world_size is not None)
        made.put("fsdp", Fsdp(sharding="hybrid" if pretraining else "full", cpu_ram_efficient_loading=True))
    optimizer = settings.word("optimizer.class_path", "optimizer", default="adamw").rpartition(".")[2]
    if optimizer == "adamw":
        made.put("optimizer", "adamw_torch_fused", "optimizer")
    made.leave_out({"another optimizer than AdamW": optimizer != "adamw"})
    if not arguments or arguments[0] not in METHODS:
        _declare(made, task, arguments)
    return made.recipe()


def _declare(made: Translation, task: str, argv: list[str]) -> None:
    """Hand over the files' keys and the flags, each under the name that was typed."""
    context = made.settings.context
    given: dict[str, Setting] = {}
    for flag, values in split_flags(argv):
        if key_of(flag) == "config" and values:
            file = Settings(context)
            file.read_file(values[0])
            read = {key: each for key, each in file.found.items() if each.spelling}
            replaces_data = file.partial or "data" in read
        else:
            read = flags_as_typed([flag, *values[:1]])
            replaces_data = flag in ("--data", "--data.class_path")
        if replaces_data:  # a new class drops those of the former's arguments that it lacks
            given = {key: each for key, each in given.items() if key.partition(".")[0] != "data"}
        given |= read
    if "data" in given and os.path.isfile(context.environ.path(str(given["data"].value))):
        del given["data"]  # a file that names the class
    made.handover = Handover(f"litgpt {task}", (f"litgpt.__main__.{task}",), given, route="jsonargparse")


def _find_download(made: Translation) -> None:
    """Look for the model where `litgpt download` puts it."""
    model, environ = made.value("model"), made.settings.context.environ
    if model is None or os.path.isdir(environ.path(model)):
        return
    downloaded = os.path.join("checkpoints", model)
    if os.path.isdir(environ.path(downloaded)):
        made.fields["model"] = made.fields["model"]._replace(value=downloaded)


def _read_tuning(made: Translation, method: str) -> None:
    settings = made.settings
    quantize = settings.word("quantize")
    bits = None
    if quantize:
        bits = 8 if "int8" in quantize else 4
    made.tune(method, bits=bits)
    made.put("double_quantization", quantize.endswith("-dq"), "quantize")
    targets: list[str] = []
    for key, (modules, default) in TARGETS.items():
        if settings.get(key, default=default):
            targets += modules
    made.put("lora_targets", tuple(targets))


def _read_precision(made: Translation) -> None:
    mode = made.settings.word("precision", default="bf16-mixed")  # 16-mixed where the GPU has no bf16
    precision = vocabulary.dtype(mode)
    pure = mode.endswith("-true") and not mode.startswith("32")
    made.put("precision", precision, "precision", sure=made.settings.on("precision"))
    made.put("pure", pure, "precision")
    made.put("weights_dtype", precision if pure else "fp32", "precision")
    made.offer("precision", "fp16", {"precision": "16-mixed"})
    made.offer("precision", "bf16", {"precision": "bf16-mixed"})


def _read(task: str, argv: list[str], context: Context) -> tuple[str, Settings]:
    """Return the method and the settings. jsonargparse takes files and flags in the order typed."""
    method = task.removeprefix("finetune_").replace("finetune", "lora")
    if argv and argv[0] in METHODS:
        method, *argv = argv
    settings = Settings(context)
    for flag, values in split_flags(argv):
        if key_of(flag) == "config" and values:
            settings.read_file(values[0])
        else:
            settings.read_flags([flag, *values[:1]])
    model = _positional(argv)
    if model and method != "pretrain":
        settings.set("checkpoint_dir", Setting(model, Source("flag", "--checkpoint_dir")))
    return method, settings


def _positional(argv: list[str]) -> str | None:
    """Find the first word that is neither a flag nor its value. Each flag has one value."""
    is_value = False
    for word in argv:
        if not is_value and not word.startswith("-"):
            return word
        is_value = word.startswith("--") and "=" not in word
    return None
