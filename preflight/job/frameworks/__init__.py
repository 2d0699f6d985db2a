"""Finetuning frameworks: which one a command belongs to, and the module that reads it.

A reader is a module with `NAME`, `recipe(task, arguments, job, context)` and, if the framework has a command of its
own, `launch(command, context)`. Every run comes through here, so a reader is imported only for a job that is its own.
"""

import importlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from types import ModuleType

from preflight.core.plugins import Unavailable
from preflight.facts.job import Job, Launch, Program
from preflight.facts.recipe import Recipe
from preflight.job.command import FRAMEWORKS
from preflight.job.context import Context, Refused
from preflight.job.launchers import MAIN_COMMANDS
from preflight.job.launchers.python import PYTHON, python_program
from preflight.system.files import BadFile, read_bytes
from preflight.system.installed import entry_points

GROUP = "preflight.frameworks"  # an entry point's name is a command, or a module that the ranks run
LAUNCHERS = ("torch", *MAIN_COMMANDS)  # never a plugin's, so no plugin is looked for

# What the ranks run: how the module's name, or the script's path with dots for slashes, ends.
PROGRAMS = {
    "llamafactory": ("llamafactory.launcher",),
    "axolotl": ("axolotl.cli.train",),
    "trl": tuple(f"trl.scripts.{task}" for task in ("sft", "dpo", "grpo", "kto", "reward", "rloo")),
    "swift": ("swift.cli.sft", "swift.cli.pt", "swift.cli.rlhf"),
    "openrlhf": tuple(
        f"openrlhf.cli.train_{task}" for task in ("sft", "dpo", "rm", "kto", "kd", "prm", "ppo", "ppo_ray")
    ),
    "cookbook": ("llama_cookbook.finetuning", "llama_recipes.finetuning"),
}

# Scripts whose names say nothing: words that such a script holds, and a pattern for its line where it isn't here.
SCRIPTS = {
    "llamafactory": ((b"run_exp()",), r"\bsrc/train(_bash\.py|\.py \S+\.(ya?ml|json)\b)| --finetuning_type\b"),
    "swift": ((b"swift", b"sft_main()"), r" --(tuner|train|sft)_type\b"),
    "openrlhf": ((b"openrlhf", b"get_strategy(args)"), r" --micro_train_batch_size\b"),
    "cookbook": ((b"llama_", b"finetuning import main"), r" --(enable_fsdp|batch_size_training)\b"),
    "torchtune": ((b"torchtune", b"@config.parse"), r"_(distributed|single_device)\.py .*--config "),
}


def read_framework_launch(words: Sequence[str], context: Context) -> Launch | None:
    """The launch that a framework's own command makes; None for any other line. Raises `Refused`."""
    command = Program(script=words[0], kind="executable", arguments=tuple(words[1:]))
    if PYTHON.match(PurePath(words[0]).name):
        command = python_program(words[1:])
    reader = None if {"-h", "--help"} & set(words) else _reader_of_command(command)
    if reader is None or not hasattr(reader, "launch"):
        return None
    launch: Launch | None = reader.launch(command, context)
    return replace(launch, job=replace(launch.job, framework=reader.NAME)) if launch and launch.job else launch


def read_recipe(job: Job, context: Context) -> Recipe | None:
    """What a framework's job trains; None where the job is no framework's."""
    program, arguments = job.program, list(job.program.arguments)
    if program.script is None:
        return None
    if reader := _reader_of_command(program):
        task = arguments.pop(0) if reader.__name__.startswith(__name__) else ""
    elif reader := _reader_of_program(program, context):
        task = _dotted(program).rpartition(".")[2]
    else:
        return None
    try:
        recipe: Recipe | None = reader.recipe(task, arguments, job, context)
    except Refused as refusal:
        return Recipe(framework=reader.NAME, problems=(refusal.problem,))
    return recipe


def training_commands() -> dict[str, list[str]]:
    """Each framework's commands and modules, with the subcommands that train. For a plugin's, any does."""
    plugins: dict[str, list[str]] = {name: [] for name in entry_points(GROUP)}
    return plugins | {name: verbs.split() for names, verbs in FRAMEWORKS.values() for name in names.split()}


def _reader_of_command(command: Program) -> ModuleType | None:
    name = PurePath(command.script or "").name
    for reader, (names, verbs) in FRAMEWORKS.items():
        if name in names.split():
            return _builtin(reader) if set(command.arguments[:1]) & set(verbs.split()) else None
    if command.kind == "file" or name.partition(".")[0] in LAUNCHERS:
        return None
    return importlib.import_module(target) if (target := entry_points(GROUP).get(name)) else None


def _reader_of_program(program: Program, context: Context) -> ModuleType | None:
    dotted = "." + _dotted(program)
    for reader, endings in PROGRAMS.items():
        if dotted.endswith(tuple("." + ending for ending in endings)):
            return _builtin(reader)
    if program.kind != "file":
        return None
    try:
        source = read_bytes(context.environ.path(str(program.script)))
        found = (name for name, (marks, _) in SCRIPTS.items() if all(mark in source for mark in marks))
    except BadFile:
        line = " ".join((str(program.script), *program.arguments))
        found = (name for name, (_, pattern) in SCRIPTS.items() if re.search(pattern, line))
    except Unavailable:
        return None
    return next(map(_builtin, found), None)


def _dotted(program: Program) -> str:
    script = str(program.script)
    return script if program.kind == "module" else script.removesuffix(".py").replace("/", ".")


def _builtin(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")
