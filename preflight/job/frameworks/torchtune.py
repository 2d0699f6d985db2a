"""torchtune [0.3 to 0.6: _cli/run.py, config/_utils.py and recipes/]."""

import os

from preflight.core.edits import Spelling
from preflight.core.text import quote
from preflight.facts.declarations import Handover
from preflight.facts.job import VISIBLE_DEVICES, Job, Launch, LauncherOption, Program
from preflight.facts.recipe import Recipe
from preflight.facts.training import Fsdp, Setting, Source
from preflight.job import vocabulary
from preflight.job.arguments import file_key
from preflight.job.context import Context, Refused
from preflight.job.frameworks import launching
from preflight.job.frameworks.settings import Settings, find_installed
from preflight.job.frameworks.translation import FieldTable, Translation
from preflight.job.launchers.torchrun import GRAMMAR
from preflight.knowledge import versions

NAME = "torchtune"
# Without an endpoint it runs standalone, whatever --master_port says.
LAUNCHER = launching.framework_launcher(
    NAME,
    {
        "nproc_per_node": LauncherOption("--nproc_per_node"),
        "master_port": LauncherOption("--rdzv_endpoint", prefix="localhost:"),
        "local_addr": LauncherOption("--local_addr"),
        "devices": VISIBLE_DEVICES,
    },
)
NO_TRAINING = ("generate", "eleuther_eval", "quantize", "dev/generate_v2", "dev/generate_v2_distributed")
FIELDS: FieldTable = {
    "model": ("checkpointer.checkpoint_dir", None),
    "micro_batch": ("batch_size", None),
    "gradient_accumulation": ("gradient_accumulation_steps", None),
    "seq_len": (("tokenizer.max_seq_len", "dataset.max_seq_len"), None),
    "packed": ("dataset.packed", False),
    "gradient_checkpointing": ("enable_activation_checkpointing", False),
    "lora_rank": ("model.lora_rank", None),
    "weights_dtype": ("dtype", None),
    "output_dir": (("output_dir", "checkpointer.output_dir"), None),
}
OPTIMIZERS = {
    "AdamW": "adamw_torch",
    "PagedAdamW": "paged_adamw_32bit",
    "PagedAdamW8bit": "paged_adamw_8bit",
    "AdamW8bit": "adamw_bnb_8bit",
    "AdamW4bit": "adamw_torch_4bit",
    "SGD": "sgd",
    "Adafactor": "adafactor",
}
OBJECTIVES = {"dpo": "dpo", "ppo": "ppo", "grpo": "grpo", "distillation": "distill"}


def launch(command: Program, context: Context) -> Launch | None:
    options, name, _ = _split(list(command.arguments[1:]), context)
    if name in NO_TRAINING:
        return None
    _refuse_mismatch(name, bool(options), context)
    after_flags = len(command.arguments) - 1 - len(options)
    if not options:
        return launching.launch_alone(command, context, LAUNCHER, after_flags=after_flags)
    given = GRAMMAR.parse([*options, name], None).values
    endpoint = given.get("rdzv_endpoint") or context.environ.variables.get("PET_RDZV_ENDPOINT")
    standalone = not endpoint and versions.TORCHTUNE_IS_STANDALONE.holds_for(context.python)
    nodes = given.get("nnodes", "1").partition(":")[0]
    if standalone and nodes.isdecimal() and int(nodes) > 1:
        raise Refused(
            f"{nodes} nodes, but no --rdzv_endpoint",
            cause="Without it, tune runs standalone whatever --master_addr says, and each node would wait alone.",
            fix=f"Add:\n  --rdzv_backend c10d --rdzv_endpoint {quote(given.get('master_addr', 'FIRST_NODE'))}:29400",
        )
    line = ["torchrun", *options]
    if standalone:
        return launching.launch_through([*line, "--standalone"], command, context, LAUNCHER, after_flags=after_flags)
    return launching.launch_through(line, command, context, NAME, after_flags=after_flags)


def recipe(task: str, arguments: list[str], job: Job, context: Context) -> Recipe | None:
    program = str(job.program.script)
    if task == "run":
        _, task, arguments = _split(arguments, context)
        program = task
    if task in NO_TRAINING or "--config" not in arguments[:-1]:
        return None
    at = arguments.index("--config")
    config = arguments[at + 1]
    settings = _read(config, arguments[:at] + arguments[at + 2 :], context)
    made = Translation(NAME, settings, form="override")
    made.take(FIELDS)
    objectives = [OBJECTIVES[word] for word in task.split("_") if word in OBJECTIVES]
    made.put("objective", objectives[0] if objectives else "sft")
    made.put("attention", "sdpa")
    made.put("low_cpu_mem_usage", True)
    made.use_wandb("wandb" in settings.word("metric_logger._component_"))
    made.put("fused_loss", _component(settings, "loss").startswith(("LinearCross", "CEWithChunked")), "loss")
    _read_precision(made)
    _read_tuning(made, f"{task} {config}")
    _read_optimizer(made)
    if not task.endswith("single_device") and job.rendezvous != "none":
        _read_fsdp(made, sure="_distributed" in task)
    made.leave_out(
        {
            "an optimizer in the backward pass": settings.on("optimizer_in_bwd"),
            "activation offloading": settings.on("enable_activation_offloading"),
            "tensor parallelism": settings.several("tensor_parallel_dim"),
            "sequence parallelism": settings.several("context_parallel_dim"),
            "replicated shards": settings.several("data_parallel_replicate_dim"),
        }
    )
    _declare(made, program)
    return made.recipe()


def _declare(made: Translation, program: str) -> None:
    """Hand over every key, with its dots, and name the recipe that builds the components."""
    settings = made.settings
    if settings.partial:
        return
    given = {}
    for key, setting in settings.found.items():
        if setting.spelling:
            given[key] = setting
        elif setting.source.kind == "file" and settings.file:
            given[key] = setting._replace(spelling=file_key(key, settings.file))
        elif setting.source.kind == "file":  # of a shipped config, which only an override can change
            given[key] = setting._replace(spelling=Spelling("override", key))
    recipe_file = find_installed(f"recipes/{program}.py", settings.context) or program
    made.handover = Handover(NAME, (), given, route="torchtune", where=str(recipe_file))


def _refuse_mismatch(name: str, distributed: bool, context: Context) -> None:
    """Refuse a shipped recipe whose name says that it needs torchrun and has none, or the reverse."""
    if "." in name or "/" in name or os.path.exists(context.environ.path(f"{name}.py")):
        return
    if distributed and name.endswith("_single_device"):
        fix = f"Drop the flags before it, or use:\n  {quote(name.removesuffix('_single_device'))}_distributed"
        raise Refused(f"{name} takes no torchrun flags", cause="It is a recipe for one GPU.", fix=fix)
    if not distributed and name.endswith("_distributed") and "RANK" not in context.environ.variables:
        cause = "Without one of torchrun's flags, tune starts no ranks, and the recipe stops as RANK is not set."
        fix = f"Add before the recipe:\n  --nproc_per_node {context.visible_gpus() or 1}"
        raise Refused(f"{name} is given no number of ranks", cause=cause, fix=fix)


def _split(words: list[str], context: Context) -> tuple[list[str], str, list[str]]:
    """Return torchrun's flags, the recipe, and the recipe's own words."""
    if "--config" not in words[:-1]:
        raise Refused("tune run is given no --config", fix="Add after the recipe, as two words:\n  --config FILE")
    parsed = GRAMMAR.parse(words, context.python)
    return words[: words.index(parsed.script)], parsed.script, list(parsed.arguments)


def _read(config: str, overrides: list[str], context: Context) -> Settings:
    """Read the config and its overrides. A name such as llama3_1/8B_lora is one of the files that torchtune ships."""
    settings = Settings(context)
    if shipped := find_installed(f"recipes/configs/{config}.yaml", context):
        settings.read_file(str(shipped), unique_keys=True, shipped=True)
    elif config.endswith((".yaml", ".yml")) or os.path.isfile(context.environ.path(config)):
        settings.read_file(config, unique_keys=True)
    else:
        settings.partial = True
    for word in overrides:
        _read_override(settings, word)
    settings.resolve()
    return settings


def _read_override(settings: Settings, word: str) -> None:
    key, equals, value = word.partition("=")
    if key.startswith("~"):
        removed = key.removeprefix("~")
        settings.set(removed, Setting(None, Source("flag", f"{removed}=")))
    elif not equals or "=" in value:
        fix = "Write each as key=value, with one equals sign."
        raise Refused(f"{word} is not an override", cause="The recipe would stop at once.", fix=fix)
    elif settings.find(f"{key}._component_"):
        settings.read_overrides([f"{key}._component_={value}"])
    else:
        settings.read_overrides([word])


def _component(settings: Settings, key: str) -> str:
    """Return the name of the class or function that builds a part, without its module."""
    return str(settings.get(f"{key}._component_", default="")).rpartition(".")[2]


def _read_precision(made: Translation) -> None:
    """Read `dtype`, which is both the weights' and the arithmetic's, and can't be fp16."""
    settings = made.settings
    precision = vocabulary.dtype(settings.get("dtype", default="bf16" if settings.partial else None))
    made.put("precision", precision, "dtype")
    made.put("pure", precision == "bf16", "dtype")
    for dtype in ("bf16", "fp32"):
        made.offer("precision", dtype, {"dtype": dtype})
        made.offer("weights_dtype", dtype, {"dtype": dtype})


def _read_tuning(made: Translation, names: str) -> None:
    settings = made.settings
    builder = _component(settings, "model") or names
    quantized = "qlora" in builder or "qdora" in builder or settings.on("model.quantize_base")
    adapted = "lora" in builder or settings.on("model.lora_rank")
    made.tune("lora" if adapted else "full", "model._component_", bits=4 if quantized else None)
    attention = vocabulary.names(settings.get("model.lora_attn_modules")) or ()
    targets = [name.replace("output_", "o_") for name in attention]
    if settings.on("model.apply_lora_to_mlp"):
        targets += ["gate_proj", "up_proj", "down_proj"]
    made.put("lora_targets", tuple(targets) or None, "model.lora_attn_modules")


def _read_optimizer(made: Translation) -> None:
    name = _component(made.settings, "optimizer")
    optimizer = OPTIMIZERS.get(name)
    if name == "AdamW" and made.settings.on("optimizer.fused"):
        optimizer = "adamw_torch_fused"
    made.put("optimizer", optimizer, "optimizer._component_")
    made.leave_out({"another optimizer than AdamW": name and not optimizer})


def _read_fsdp(made: Translation, sure: bool) -> None:
    settings = made.settings
    keeps_weights = settings.get("fsdp_reshard_after_forward") is False
    made.put("strategy", "fsdp", sure=sure)
    made.put("fsdp", Fsdp(version=2, sharding="grad_op" if keeps_weights else "full", cpu_ram_efficient_loading=True))
    made.put("offload", "all" if settings.on("fsdp_cpu_offload") else "none", "fsdp_cpu_offload")
    made.offer("strategy", "fsdp", {"fsdp_reshard_after_forward": True})
    made.offer("fsdp_offload", True, {"fsdp_cpu_offload": True})
    made.offer("fsdp_offload", False, {"fsdp_cpu_offload": False})
