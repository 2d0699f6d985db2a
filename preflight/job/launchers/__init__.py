"""The launchers: one descriptor each, and the way from a command line to its reader."""

import importlib
import os
import re
from collections.abc import Sequence

from preflight.core.plugins import Unavailable
from preflight.facts.job import Job, Launch, Launcher, Program
from preflight.job.context import Context
from preflight.job.launchers.descriptors import LAUNCHERS, UNKNOWN
from preflight.job.launchers.flags import UnknownFlag
from preflight.job.launchers.python import PYTHON, python_job, python_program

SHELLS = ("bash", "sh", "zsh", "dash", "ksh")
BY_COMMAND = {name: launcher for launcher in LAUNCHERS.values() for name in launcher.commands}
BY_MODULE = {name: launcher for launcher in LAUNCHERS.values() for name in launcher.modules}
# Without the aliases, which are too short to tell from the name of a host or an image.
MAIN_COMMANDS = tuple(name for name, launcher in BY_COMMAND.items() if name == launcher.name)


def launch_commands() -> dict[str, list[str]]:
    """Each launcher's console scripts and modules, with the subcommands that launch. None stands for any."""
    names: dict[str, list[str]] = {}
    for launcher in LAUNCHERS.values():
        for name, subcommand in {**launcher.commands, **launcher.modules}.items():
            names[name] = subcommand.split()
    return names


def read_launch(argv: Sequence[str], context: Context) -> Launch:
    """Read a launcher's line. Raises `Refused` where it would not start."""
    name = os.path.basename(argv[0])
    if name in BY_COMMAND:
        launcher = BY_COMMAND[name]
        return _read_with(launcher, launcher.commands[name], argv, context)
    if name.endswith(".py"):
        return Launch(job=python_job(python_program(argv), context))
    if not PYTHON.match(name):
        return Launch(job=unknown_job(argv, context))

    program = python_program(argv[1:])
    script = program.script or ""
    inner = [script, *program.arguments]
    if program.kind == "module" and script in BY_MODULE:
        launcher = BY_MODULE[script]
        return _read_with(launcher, launcher.modules[script], inner, context)
    if os.path.basename(script) in MAIN_COMMANDS:
        return read_launch(inner, context)
    return Launch(job=python_job(program, context))


def _read_with(launcher: Launcher, subcommand: str, argv: Sequence[str], context: Context) -> Launch:
    arguments = list(argv[1:])
    if subcommand:
        if arguments[:1] != [subcommand]:
            return Launch(job=unknown_job(argv, context))
        arguments = arguments[1:]
    module, _, function = launcher.reader.partition(":")
    reader = getattr(importlib.import_module(f"{__name__}.{module}"), function)
    try:
        launch: Launch = reader(arguments, context)
    except UnknownFlag as refusal:
        if _declares(context.installed_source(refusal.source), refusal.flag):
            reason = f"this {refusal.tool}'s flag {refusal.flag} is not known to us"
            raise Unavailable(reason, "pass --nproc-per-node") from None
        raise
    return launch


def _declares(source: str, flag: str) -> bool:
    """Whether a parser's source gives this flag to `add_argument`."""
    other_spellings = r"""(?:["'][\w-]+["'],\s*)*"""
    return bool(re.search(rf"""add_argument\(\s*{other_spellings}["']{re.escape(flag)}["']""", source))


def is_shell_script(argv: Sequence[str]) -> bool:
    if not argv:
        return False
    run_by_shell = os.path.basename(argv[0]) in (*SHELLS, "source", ".")
    return run_by_shell or argv[0].endswith((".sh", ".bash", ".sbatch"))


def unknown_job(argv: Sequence[str], context: Context) -> Job:
    """What can be told without knowing the launcher: the script, if one is named, and the environment."""
    if is_shell_script(argv):
        program, doubt = Program(), "the shell script may choose other GPUs, variables or packages"
    else:
        program, doubt = _first_script(argv), ""
    return Job(
        launcher=UNKNOWN,
        program=program,
        nproc_per_node=None,
        node_rank=None,
        rendezvous="unknown",
        if_port_taken="unknown",
        doubt=doubt,
        env=context.environ.variables,
    )


def _first_script(argv: Sequence[str]) -> Program:
    for index, word in enumerate(argv):
        if word.endswith(".py"):
            return Program(script=word, arguments=tuple(argv[index + 1 :]))
    return Program()
