"""Finetuning frameworks: which one a command belongs to, and the module that reads it.

A reader is a module with `NAME`, `recipe(task, arguments, job, context)` and, if the framework has a command of its
own, `launch(words, context)`. Every run comes through here, so a reader is imported only for a job that is its own.
"""

import importlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from types import ModuleType

from preflight.facts.job import Job, Launch, Program
from preflight.facts.recipe import Recipe
from preflight.files import BadFile, read_bytes
from preflight.job.context import Context, Refused
from preflight.plugins import Unavailable

GROUP = "preflight.frameworks"  # an entry point's name is a command, or a module that the ranks run
LAUNCHERS = ("torchrun", "deepspeed", "accelerate")

# Console scripts, and the modules that are the same under `python -m`.
COMMANDS = {
    "llamafactory-cli": "llamafactory",
    "lmf": "llamafactory",
    "llamafactory.cli": "llamafactory",
    "axolotl": "axolotl",
    "axolotl.cli.main": "axolotl",
    "trl": "trl",
    "trl.cli": "trl",
    "trl.cli.main": "trl",
    "tune": "torchtune",
    "torchtune._cli.tune": "torchtune",
    "swift": "swift",
    "swift.cli.main": "swift",
    "megatron": "swift",
    "litgpt": "litgpt",
}

# What the ranks run: how the module's name, or the script's path with dots for slashes, ends.
PROGRAMS = {
    "llamafactory": ("llamafactory.launcher",),
    "axolotl": ("axolotl.cli.train",),
    "trl": tuple(f"trl.scripts.{task}" for task in ("sft", "dpo", "grpo", "kto", "reward", "rloo")),
    "swift": ("swift.cli.sft", "swift.cli.pt", "swift.cli.rlhf"),
    "openrlhf": tuple(f"openrlhf.cli.train_{task}" for task in ("sft", "dpo", "rm", "kto", "kd", "prm", "ppo", "ppo_ray")),
    "cookbook": ("llama_cookbook.finetuning", "llama_recipes.finetuning"),
}  # fmt: skip

# Scripts whose names say nothing: words that such a script holds, and a pattern for its line where it isn't here.
SCRIPTS = {
    "llamafactory": ((b"run_exp()",), r"(^|/)src/train(_bash)?\.py \S+\.(ya?ml|json)\b| --finetuning_type\b"),
    "swift": ((b"swift", b"sft_main()"), r" --(tuner|train|sft)_type\b"),
    "openrlhf": ((b"openrlhf", b"get_strategy(args)"), r" --micro_train_batch_size\b"),
    "cookbook": ((b"llama_", b"finetuning import main"), r" --(enable_fsdp|batch_size_training)\b"),
    "torchtune": ((b"torchtune", b"@config.parse"), r"_(distributed|single_device)\.py .*--config "),
}


def read_framework_launch(words: Sequence[str], context: Context) -> Launch | None:
    """The launch that a framework's own command makes; None for any other line. Raises `Refused`."""
    command, arguments = Program(script=words[0], kind="executable"), words[1:]
    if PurePath(words[0]).name.startswith("python"):
        at = next((at for at, word in enumerate(words) if at and (word == "-m" or word[:1] != "-")), 0)
        if words[at] != "-m" or at + 1 == len(words):
            return None
        command, arguments = Program(script=words[at + 1], kind="module"), words[at + 2 :]
    reader = _reader_of_command(command)
    if not hasattr(reader, "launch") or reader is None or not arguments or {"-h", "--help"} & set(arguments):
        return None
    launch: Launch | None = reader.launch(list(arguments), context)
    if launch is None or launch.job is None:
        return launch
    program = replace(command, arguments=launch.job.program.arguments)
    return replace(launch, job=replace(launch.job, program=program, framework=reader.NAME))


def read_recipe(job: Job, context: Context) -> Recipe | None:
    """What a framework's job trains; None where the job is no framework's."""
    program = job.program
    if program.script is None:
        return None
    arguments = list(program.arguments)
    if job.framework and (reader := _reader_of_command(program)) and arguments:
        task = arguments.pop(0)
    else:
        reader, task = _reader_of_program(program, context), _dotted(program).rpartition(".")[2]
    if reader is None:
        return None
    try:
        recipe: Recipe = reader.recipe(task, arguments, job, context)
    except Refused as refusal:
        return Recipe(framework=reader.NAME, problems=(refusal.problem,))
    return recipe


def command_names() -> set[str]:
    """The frameworks' commands and their modules, those of plugins included."""
    from importlib.metadata import entry_points

    return {*COMMANDS, *entry_points(group=GROUP).names}


def _reader_of_command(command: Program) -> ModuleType | None:
    name = PurePath(command.script or "").name
    if name in COMMANDS:
        return _builtin(COMMANDS[name])
    return None if name in LAUNCHERS or name.partition(".")[0] in ("torch", *LAUNCHERS) else _plugin(name)


def _reader_of_program(program: Program, context: Context) -> ModuleType | None:
    dotted = "." + _dotted(program)
    for reader, endings in PROGRAMS.items():
        if dotted.endswith(tuple("." + ending for ending in endings)):
            return _builtin(reader)
    if program.kind != "file":
        return _plugin(dotted[1:]) if program.kind == "module" else None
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


def _plugin(name: str) -> ModuleType | None:
    from importlib.metadata import entry_points

    return next((point.load() for point in entry_points(group=GROUP, name=name)), None)
