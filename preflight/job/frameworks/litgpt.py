"""LitGPT, whose ranks Lightning Fabric starts [0.5: finetune/ and utils.py; Fabric's LightningEnvironment]."""

import os
from typing import Any

from preflight.facts.job import Job, Launch, LauncherOption, Program
from preflight.facts.recipe import Recipe
from preflight.facts.training import Fsdp, Source
from preflight.job import vocabulary
from preflight.job.context import Context, Refused
from preflight.job.frameworks import launching
from preflight.job.frameworks.settings import Settings, key_of, split_flags
from preflight.job.frameworks.translation import Translation
from preflight.job.launchers.descriptors import TORCH_VARIABLES

NAME = "litgpt"
LAUNCHER = launching.framework_launcher(
    NAME, {**TORCH_VARIABLES, "nproc_per_node": LauncherOption("--devices"), "nnodes": LauncherOption("--num_nodes")}
)
METHODS = ("lora", "full", "adapter", "adapter_v2")  # before 0.4, a word of its own after `finetune`
MODEL = "checkpoint_dir initial_checkpoint_dir"
FIELDS = {
    "model": (MODEL, None),
    "micro_batch": ("train.micro_batch_size", 1),
    "seq_len": ("train.max_seq_length", None),
    "lora_rank": ("lora_r", 8),
}
TARGETS = {
    "lora_query": ("q_proj", True),
    "lora_key": ("k_proj", False),
    "lora_value": ("v_proj", True),
    "lora_projection": ("o_proj", False),
    "lora_mlp": ("gate_proj up_proj down_proj", False),
}


def launch(command: Program, context: Context) -> Launch:
    task, *words = command.arguments
    method, settings = _read(task, words, context)
    env, visible = context.environ.variables, context.visible_gpus()
    devices = settings.get("devices", "auto" if method == "pretrain" else None if settings.partial else 1)
    ranks = (visible if visible != 0 else 1) if devices in ("auto", -1) else vocabulary.positive(devices)
    nodes = vocabulary.positive(settings.get("num_nodes")) or 1
    if ranks is None and devices not in ("auto", -1, None):
        raise Refused(f"--devices can't be {devices}", fix=f"Give a number, or auto:\n  --devices {visible or 1}")
    if settings.on("quantize") and (ranks or 1) * nodes > 1:
        cause = "LitGPT stops at once: it quantizes only on a single GPU."
        raise Refused("--quantize with several GPUs", cause=cause, fix="Drop --quantize, or use:\n  --devices 1")
    if (ranks == 1 and nodes == 1) or "LOCAL_RANK" in env or "SLURM_NTASKS" in env:  # then Fabric starts no ranks
        return launching.launch_alone(command, context, LAUNCHER, nproc_per_node=ranks, nnodes=nodes, min_nodes=nodes)
    launching.require_port(env, nodes)
    variables = {"master_addr": "MASTER_ADDR", "master_port": "MASTER_PORT", "node_rank": "NODE_RANK"}
    line = ["torchrun", f"--nnodes={nodes}", "--master_port=29500", *launching.torchrun_flags(env, variables)]
    # Fabric's ranks meet as torchrun's static ones do, but no agent runs them.
    changes: dict[str, Any] = {"launcher": LAUNCHER, "dies_of_hangup": False}
    if "MASTER_PORT" not in env:
        changes["master_port"] = None
    sources = {"nproc_per_node": "--devices", "master_port": "MASTER_PORT"}
    return launching.launch_through(line, command, context, LAUNCHER, nproc_per_node=ranks, sources=sources, **changes)


def recipe(task: str, arguments: list[str], job: Job, context: Context) -> Recipe:
    method, settings = _read(task, arguments, context)
    made = Translation(NAME, settings)
    pretraining = method == "pretrain"
    made.take(FIELDS | {"output_dir": ("out_dir", "out/pretrain" if pretraining else f"out/finetune/{method}")})
    made.take({"micro_batch": ("train.micro_batch_size", 4)} if pretraining else {})
    if (model := made.values.get("model")) and not os.path.isdir(context.environ.path(model)):
        downloaded = os.path.join("checkpoints", model)
        made.values["model"] = downloaded if os.path.isdir(context.environ.path(downloaded)) else model
    quantize = settings.word("quantize")
    made.tune("full" if pretraining else method, "", (8 if "int8" in quantize else 4) if quantize else None)
    made.put("double_quantization", quantize.endswith("-dq"), "quantize")
    chosen = [names for key, (names, default) in TARGETS.items() if settings.get(key, default)]
    made.put("lora_targets", tuple(" ".join(chosen).split()))
    mode = settings.word("precision", "bf16-mixed")  # 16-mixed where the GPU has no bf16
    precision, pure = vocabulary.dtype(mode), mode.endswith("-true") and not mode.startswith("32")
    made.put("precision", precision, "precision", sure=settings.on("precision"))
    made.put("pure", pure, "precision")
    made.put("weights_dtype", precision if pure else "fp32", "precision")
    made.put("attention", "sdpa")
    made.put("low_cpu_mem_usage", True)
    made.put("report_to", ("wandb",) if settings.word("logger_name") == "wandb" else (), "logger_name")
    made.put("gradient_checkpointing", job.distributed and not pretraining, sure=job.world_size is not None)
    if job.distributed:
        made.put("strategy", "fsdp", sure=job.world_size is not None)
        made.put("fsdp", Fsdp(sharding="hybrid" if pretraining else "full", cpu_ram_efficient_loading=True))
    optimizer = settings.word("optimizer.class_path optimizer", "adamw").rpartition(".")[2]
    made.put("optimizer", "adamw_torch_fused" if optimizer == "adamw" else None, "optimizer")
    made.leave_out({"another optimizer than AdamW": optimizer != "adamw"})
    return made.recipe()


def _read(task: str, words: list[str], context: Context) -> tuple[str, Settings]:
    """jsonargparse takes files and flags in the order typed. Each flag has one value, and the model stands alone."""
    method = task.removeprefix("finetune_").replace("finetune", "lora")
    if words[:1] and words[0] in METHODS:
        method, *words = words
    settings = Settings(context)
    for flag, values in split_flags(words):
        if key_of(flag) == "config" and values:
            settings.read_file(values[0])
        else:
            settings.read_flags([flag, *values[:1]])
    alone = (word for before, word in zip(["", *words], words, strict=False) if before[:2] != "--" or "=" in before)
    if (model := next((word for word in alone if word[:1] != "-"), None)) and method != "pretrain":
        settings.set("checkpoint_dir", model, Source("flag", "--checkpoint_dir"))
    return method, settings
