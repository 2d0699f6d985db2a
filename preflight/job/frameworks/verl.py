"""verl: PPO and its kin on Ray, and SFT under torchrun. Hydra reads the settings of both [0.3 to 0.9: trainer/]."""

import os
import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from preflight.facts.command import Problem
from preflight.facts.job import VISIBLE_DEVICES, Job, Launch, LauncherOption, Program
from preflight.facts.recipe import Recipe
from preflight.facts.training import Fsdp
from preflight.job import hydra, vocabulary
from preflight.job.context import Context
from preflight.job.frameworks import launching
from preflight.job.frameworks.settings import Settings
from preflight.job.frameworks.translation import FieldTable, Translation
from preflight.job.hydra import tree
from preflight.job.hydra.repository import ConfigRepository
from preflight.system.files import BadFile, read_if_possible, read_text

NAME = "verl"
GPUS, NODES = "trainer.n_gpus_per_node", "trainer.nnodes"
LAUNCHER = launching.framework_launcher(
    NAME,
    {
        "nproc_per_node": LauncherOption(GPUS, is_override=True),
        "nnodes": LauncherOption(NODES, is_override=True),
        "devices": VISIBLE_DEVICES,
    },
)
MAIN = re.compile(r"""@hydra\.main\(\s*config_path=["']([^"']+)["'],\s*config_name=["']([^"']+)["']""")
PPO_FIELDS: FieldTable = {
    "model": ("actor_rollout_ref.model.path", None),
    "micro_batch": ("actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu", None),
    "gradient_checkpointing": ("actor_rollout_ref.model.enable_gradient_checkpointing", None),
    "lora_rank": ("actor_rollout_ref.model.lora_rank", None),
    "remote_code": ("actor_rollout_ref.model.trust_remote_code", None),
    "output_dir": ("trainer.default_local_dir", None),
}
SFT_FIELDS: FieldTable = {
    "model": (("model.partial_pretrain", "model.path"), None),
    "micro_batch": ("data.micro_batch_size_per_gpu", None),
    "seq_len": ("data.max_length", None),
    "gradient_checkpointing": ("model.enable_gradient_checkpointing", None),
    "lora_rank": ("model.lora_rank", None),
    "lora_targets": ("model.target_modules", None),
    "remote_code": ("model.trust_remote_code", None),
    "fused_loss": ("model.use_liger", None),
    "output_dir": ("trainer.default_local_dir", None),
}


def launch(command: Program, context: Context) -> Launch | None:
    """Ray starts a worker for each GPU that the settings ask for: here, unless a cluster is running."""
    settings, _ = _read(command, context)
    gpus, nodes = vocabulary.positive(settings.get(GPUS)), vocabulary.positive(settings.get(NODES)) or 1
    on_ray = launching.launch_on_ray(command, context, NAME)
    if on_ray.job is None or gpus is None:
        return on_ray
    sources = {"nproc_per_node": GPUS, "nnodes": NODES}
    job = replace(on_ray.job, launcher=LAUNCHER, nproc_per_node=gpus, nnodes=nodes, min_nodes=nodes, sources=sources)
    job = replace(job, fans_out=nodes > 1, rendezvous="none")
    if address := _cluster_address(settings, context):
        return Launch(job=job, ray_address=address)
    if nodes == 1:
        return Launch(job=replace(job, doubt="", node_rank=0))
    no_cluster = Problem(
        summary=f"{NODES}={nodes}, but no Ray cluster was seen",
        cause=f"Ray would start on this node alone, and verl would stop for lack of {gpus * nodes} GPUs.",
        fix="Start it with `ray start --head` here, and `ray start --address` on the others. Or use one node:\n"
        f"  {NODES}=1",
        certain=False,
    )
    return Launch(job=job, problems=(no_cluster,))


def _cluster_address(settings: Settings, context: Context) -> str:
    """Return the address that ray.init() joins; nothing where it starts a cluster of its own.

    It takes its argument, then RAY_ADDRESS, then what `ray start` has left [ray/_private/services.py].
    """
    variables = context.environ.variables
    given = [str(each) for each in (settings.raw("ray_kwargs.ray_init.address"), variables.get("RAY_ADDRESS")) if each]
    for address in given:
        if address == "local":
            return ""
        if address != "auto":
            return address
    for folder in (variables.get("RAY_TMPDIR"), variables.get("TMPDIR"), "/tmp"):
        left = Path(f"{folder}/ray/ray_current_cluster")
        if folder and os.path.exists(left):
            return read_if_possible(left).strip() or "auto"
    return "auto" if given else ""


def recipe(task: str, arguments: list[str], job: Job, context: Context) -> Recipe:
    settings, problems = _read(job.program, context)
    made = Translation(NAME, settings, form="override")
    made.problems += problems
    is_sft = "sft" in task
    made.take(SFT_FIELDS if is_sft else PPO_FIELDS)
    _read_model(made)
    made.tune("lora" if made.value("lora_rank") else "full")
    made.use_wandb("wandb" in (vocabulary.names(settings.get("trainer.logger")) or ()), "trainer.logger")
    made.put("saves_checkpoints", vocabulary.positive(settings.get("trainer.save_freq")) is not None)
    made.put("precision", "bf16", sure=False)
    made.put("strategy", "fsdp", sure=False)
    made.put("fsdp", Fsdp(cpu_ram_efficient_loading=True), sure=False)
    if is_sft:
        _read_sft(made)
    else:
        _read_ppo(made)
    return made.recipe()


def _read_model(made: Translation) -> None:
    """verl copies a model from HDFS, and its defaults begin with a ~ that no shell has expanded."""
    if str(made.value("model")).startswith(("hdfs://", "~")):
        del made.fields["model"]


def _read_sft(made: Translation) -> None:
    settings = made.settings
    made.put("objective", "sft")
    dtype = "model.fsdp_config.model_dtype", "engine.model_dtype"
    made.put("weights_dtype", vocabulary.dtype(settings.get(*dtype, default="fp32")), *dtype)
    made.leave_out(
        {
            "sequence parallelism": settings.several("ulysses_sequence_parallel_size"),
            "batches by their number of tokens": settings.on("data.use_dynamic_bsz"),
            "offloading by verl": settings.on("model.fsdp_config.cpu_offload", "engine.param_offload"),
            "another engine than FSDP": not settings.word("engine.strategy", default="fsdp").startswith("fsdp"),
        }
    )


def _read_ppo(made: Translation) -> None:
    settings = made.settings
    made.put("objective", "ppo" if settings.word("algorithm.adv_estimator", default="gae") == "gae" else "grpo")
    keys = "data.max_prompt_length", "data.max_response_length"
    prompt, response = (vocabulary.positive(settings.get(key)) for key in keys)
    if prompt and response:
        made.put("seq_len", prompt + response, *keys)
    made.leave_out({"Ray": True, "generation by vLLM or SGLang": True})


def _read(program: Program, context: Context) -> tuple[Settings, tuple[Problem, ...]]:
    """The settings as Hydra composes them. Where verl's own files are not found, only those of the line."""
    settings = Settings(context)
    pythonpath = context.environ.variables.get("PYTHONPATH", "").split(":")
    added = [context.environ.path(folder) for folder in pythonpath if folder]
    search = (context.environ.cwd, *added, *(context.python.paths if context.python else ()))
    application = _application(program, search)
    if application is None:
        settings.partial = True
        settings.read_overrides([word.lstrip("+") for word in program.arguments])
        return settings, ()
    composed = _compose(application, program.arguments, search, tuple(context.environ.variables.items()))
    settings.partial = composed.config.is_open
    settings.found = tree.flatten(composed.config)
    return settings, composed.problems


@lru_cache(maxsize=1)  # both the launch and the recipe need it, and verl has dozens of files
def _compose(
    application: hydra.Application,
    argv: tuple[str, ...],
    search: tuple[Path, ...],
    variables: tuple[tuple[str, str], ...],
) -> hydra.Composed:
    return hydra.compose(application, argv, ConfigRepository(search[0], search), dict(variables))


def _application(program: Program, search: tuple[Path, ...]) -> hydra.Application | None:
    """Find the module that runs, and what its @hydra.main is given."""
    name = str(program.script)
    if program.kind == "module":
        name = name.replace(".", "/") + ".py"
    for folder in search:
        try:
            main = MAIN.search(read_text(folder / name))
        except BadFile:
            continue
        return hydra.Application((folder / name).parent, main[1], main[2]) if main else None
    return None
