"""A framework's command starts a launcher of its own: this reads that launcher's line as the framework's launch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from preflight.core.text import quote
from preflight.facts.job import Launch, Launcher, Program
from preflight.job.context import Context, Refused
from preflight.job.launchers import read_launch, unknown_job

PROGRAM = "framework.py"  # stands for the script that the framework hands to its launcher


def launch_through(
    line: Sequence[str], command: Program, context: Context, launcher: Launcher | str, **changes: Any
) -> Launch:
    """`line` is the launcher with its flags, and `changes` are fields of `Job`.

    Where the user types the launcher's own flags, its words for a change hold too, and `launcher` is only a name.
    """
    launch = read_launch([*line, PROGRAM], context)
    if launch.job is None:
        return launch
    if isinstance(launcher, str):
        launcher = replace(launch.job.launcher, name=launcher)
    changes.setdefault("inner_launcher", launch.job.launcher.name)
    return replace(launch, job=replace(launch.job, launcher=launcher, program=command, **changes))


def launch_alone(command: Program, context: Context, launcher: Launcher | str, **changes: Any) -> Launch:
    return launch_through(["python"], command, context, launcher, **changes)


def launch_on_ray(command: Program, context: Context, name: str) -> Launch:
    job = unknown_job(["ray"], context)
    doubt = "Ray may place the workers on other nodes"
    return Launch(job=replace(job, launcher=replace(job.launcher, name=name), program=command, doubt=doubt))


def torchrun_flags(env: Mapping[str, str], variables: Mapping[str, str]) -> list[str]:
    """torchrun's flags from those of these variables that are set."""
    for flag, name in variables.items():
        if name in env and (not env[name].strip() or (flag in ("master_port", "node_rank") and not _whole(env[name]))):
            fix = f"Give it a value, or remove it:\n  unset {name}"
            raise Refused(f"{name} can't be {quote(env[name])}", cause=f"It becomes torchrun's --{flag}.", fix=fix)
    return [f"--{flag}={env[name]}" for flag, name in variables.items() if name in env]


def require_port(env: Mapping[str, str], nodes: int) -> None:
    """For a framework that picks a free port unless it is given one."""
    if nodes > 1 and "MASTER_PORT" not in env:
        raise Refused(
            f"{nodes} nodes, but no MASTER_PORT",
            cause="Each node would pick a port of its own, and they would never meet.",
            fix="Set the same one on every node:\n  export MASTER_PORT=29500",
        )


def _whole(text: str) -> bool:
    return text.strip().isdecimal()
