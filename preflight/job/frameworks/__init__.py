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
from typing import NamedTuple

from preflight.core.plugins import Unavailable
from preflight.facts.job import Job, Launch, Program
from preflight.facts.recipe import Recipe
from preflight.job.context import Context, Refused
from preflight.job.frameworks.descriptors import FRAMEWORK_COMMANDS, FRAMEWORKS, Framework
from preflight.job.launchers import MAIN_COMMANDS
from preflight.job.launchers.python import PYTHON, python_program
from preflight.system.files import BadFile, read_bytes
from preflight.system.installed import entry_points

GROUP = "preflight.frameworks"  # an entry point's name is a command, or a module that the ranks run
NEVER_A_PLUGIN = ("torch", *MAIN_COMMANDS)  # so none is looked for


class FrameworkReader(NamedTuple):
    module: ModuleType
    descriptor: Framework | None  # None for a plugin's


def read_framework_launch(argv: Sequence[str], context: Context) -> Launch | None:
    """Return the launch that a framework's own command makes; None for any other line. Raises `Refused`."""
    if PYTHON.match(PurePath(argv[0]).name):
        command = python_program(argv[1:])
    else:
        command = Program(script=argv[0], kind="executable", arguments=tuple(argv[1:]))
    if "-h" in argv or "--help" in argv:
        return None
    reader = _reader_of_command(command)
    if reader is None or not hasattr(reader.module, "launch"):
        return None
    launch: Launch | None = reader.module.launch(command, context)
    if launch is None or launch.job is None:
        return launch
    return launch._replace(job=replace(launch.job, framework=reader.module.NAME))


def read_recipe(job: Job, context: Context) -> Recipe | None:
    """Return what a framework's job trains; None where the job is no framework's."""
    program, arguments = job.program, list(job.program.arguments)
    if program.script is None:
        return None
    if reader := _reader_of_command(program):
        task = arguments.pop(0) if reader.descriptor and reader.descriptor.training_verbs else ""
    elif reader := _reader_of_program(program, context):
        task = _dotted(program).rpartition(".")[2]
    else:
        return None
    try:
        recipe: Recipe | None = reader.module.recipe(task, arguments, job, context)
    except Refused as refusal:
        recipe = Recipe(framework=reader.module.NAME, problems=(refusal.problem,))
    if recipe and reader.descriptor:
        return recipe._replace(own_layout=reader.descriptor.own_layout, weights_file=reader.descriptor.weights_file)
    return recipe


def training_commands() -> dict[str, list[str]]:
    """Return each framework's commands and modules, with the subcommands that train. For a plugin's, any does."""
    plugins: dict[str, list[str]] = {name: [] for name in entry_points(GROUP)}
    return plugins | {name: list(framework.training_verbs) for name, framework in FRAMEWORK_COMMANDS.items()}


def _reader_of_command(command: Program) -> FrameworkReader | None:
    name = PurePath(command.script or "").name
    for key, framework in FRAMEWORKS.items():
        if name in framework.commands:
            trains = bool(command.arguments) and command.arguments[0] in framework.training_verbs
            return _builtin(key) if trains or not framework.training_verbs else None
    if command.kind == "file" or name.partition(".")[0] in NEVER_A_PLUGIN:
        return None
    target = entry_points(GROUP).get(name)
    if target is None:
        return None
    return FrameworkReader(importlib.import_module(target), None)


def _reader_of_program(program: Program, context: Context) -> FrameworkReader | None:
    dotted = "." + _dotted(program)
    for key, framework in FRAMEWORKS.items():
        if any(dotted.endswith("." + ending) for ending in framework.programs):
            return _builtin(key)
    if program.kind != "file":
        return None
    try:
        source = read_bytes(context.environ.path(str(program.script)))
    except BadFile:
        return _reader_of_line(" ".join((str(program.script), *program.arguments)))
    except Unavailable:
        return None
    for key, framework in FRAMEWORKS.items():
        if framework.script_marks and all(mark in source for mark in framework.script_marks):
            return _builtin(key)
    return None


def _reader_of_line(line: str) -> FrameworkReader | None:
    for key, framework in FRAMEWORKS.items():
        if framework.script_line and re.search(framework.script_line, line):
            return _builtin(key)
    return None


def _dotted(program: Program) -> str:
    if program.kind == "module":
        return str(program.script)
    return str(program.script).removesuffix(".py").replace("/", ".")


def _builtin(key: str) -> FrameworkReader:
    return FrameworkReader(importlib.import_module(f"{__name__}.{key}"), FRAMEWORKS[key])
