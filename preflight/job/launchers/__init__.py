"""One reader per launcher, each by that launcher's own rules."""

import os
import re
from collections.abc import Sequence

from preflight.core.plugins import Unavailable
from preflight.facts.job import Job, Launch, Launcher, Program
from preflight.job.command import PYTHON, SHELLS
from preflight.job.context import Context
from preflight.job.launchers.flags import UnknownFlag
from preflight.job.launchers.python import python_job, python_program

MODULES = {
    "torch.distributed.run": ("torchrun",),
    "torch.distributed.launch": ("torch.distributed.launch",),
    "deepspeed.launcher.runner": ("deepspeed",),
    "accelerate.commands.launch": ("accelerate", "launch"),
    "accelerate.commands.accelerate_cli": ("accelerate",),
}
ALIASES = {"ds": ("deepspeed",), "accelerate-launch": ("accelerate", "launch")}
UNKNOWN = Launcher(name="unknown", ranks="", port="MASTER_PORT={}")


def read_launch(words: Sequence[str], context: Context) -> Launch:
    """Read a launcher's line. Raises `Refused` where it would not start."""
    try:
        return _read_by_name(words, context)
    except UnknownFlag as refusal:
        if _declares(context.installed_source(refusal.source), refusal.flag):
            reason = f"this {refusal.tool}'s flag {refusal.flag} is not known to us"
            raise Unavailable(reason, "pass --nproc-per-node") from None
        raise


def _declares(source: str, flag: str) -> bool:
    """Whether a parser's source gives this flag to `add_argument`."""
    other_spellings = r"""(?:["'][\w-]+["'],\s*)*"""
    return bool(re.search(rf"""add_argument\(\s*{other_spellings}["']{re.escape(flag)}["']""", source))


def _read_by_name(words: Sequence[str], context: Context) -> Launch:
    name, rest = os.path.basename(words[0]), words[1:]
    if name in ALIASES:
        return read_launch([*ALIASES[name], *rest], context)
    if name in ("torchrun", "torch.distributed.launch"):
        from preflight.job.launchers.torchrun import read_torchrun

        return read_torchrun(rest, context, legacy=name != "torchrun")
    if name == "deepspeed":
        from preflight.job.launchers.deepspeed import read_deepspeed

        return read_deepspeed(rest, context)
    if name == "accelerate" and list(rest[:1]) == ["launch"]:
        from preflight.job.launchers.accelerate import read_accelerate

        return read_accelerate(rest[1:], context)
    if PYTHON.match(name) or name.endswith(".py"):
        program = python_program(words if name.endswith(".py") else rest)
        if program.kind == "module" and program.script in MODULES:
            return read_launch([*MODULES[program.script], *program.arguments], context)
        if program.script and os.path.basename(program.script) in ("torchrun", "deepspeed", "accelerate"):
            return read_launch([program.script, *program.arguments], context)
        return Launch(job=python_job(program, context))
    return Launch(job=unknown_job(words, context))


def is_shell_script(words: Sequence[str]) -> bool:
    if not words:
        return False
    return os.path.basename(words[0]) in (*SHELLS, "source", ".") or words[0].endswith((".sh", ".bash", ".sbatch"))


def unknown_job(words: Sequence[str], context: Context) -> Job:
    """What can be told without knowing the launcher: the script, if one is named, and the environment."""
    script = is_shell_script(words)
    at = None if script else next((index for index, word in enumerate(words) if word.endswith(".py")), None)
    return Job(
        launcher=UNKNOWN,
        program=Program() if at is None else Program(script=words[at], arguments=tuple(words[at + 1 :])),
        nproc_per_node=None,
        node_rank=None,
        rendezvous="unknown",
        if_port_taken="unknown",
        doubt="the shell script may choose other GPUs, variables or packages" if script else "",
        env=context.environ.variables,
    )
