"""A framework's command starts a launcher of its own: this reads that launcher's line as the framework's launch."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from preflight.core.text import quote
from preflight.facts.job import Launch, Launcher, LauncherOption, Program
from preflight.job.context import Context, Refused
from preflight.job.launchers import read_launch, unknown_job
from preflight.job.launchers.descriptors import AGENT_VARIABLES, TORCH_VARIABLES

PROGRAM = "framework.py"  # stands for the script that the framework hands to its launcher
# For a framework that makes torchrun's flags out of variables.
TORCHRUN_BY_VARIABLES = {
    **TORCH_VARIABLES,
    **AGENT_VARIABLES,
    "nproc_per_node": LauncherOption("NPROC_PER_NODE"),
    "nnodes": LauncherOption("NNODES"),
}


def framework_launcher(name: str, options: Mapping[str, LauncherOption]) -> Launcher:
    """How a framework's command takes the ranks, port and so on. Its flags may stand at the end of the line."""
    return Launcher(name=name, options=options, is_framework=True)


def launch_through(
    line: Sequence[str], command: Program, context: Context, spelt_as: Launcher | str, /, **changes: Any
) -> Launch:
    """Read the launcher's `line` that a framework's `command` would run. `changes` are fields of `Job`.

    The launcher's traits hold behind the framework, and `spelt_as` says how the user gives it settings. Where they
    type the launcher's own flags, that is only the framework's name.
    """
    launch = read_launch([*line, PROGRAM], context)
    if launch.job is None:
        return launch
    launcher = launch.job.launcher._replace(is_framework=True, variables_are_known=False)
    if isinstance(spelt_as, str):
        launcher, after_flags = launcher._replace(name=spelt_as), None
    else:
        launcher, after_flags = launcher._replace(name=spelt_as.name, options=spelt_as.options), 0
    fields = {"launcher": launcher, "program": command, "after_flags": after_flags, **changes}
    return launch._replace(job=replace(launch.job, **fields))


def launch_alone(command: Program, context: Context, launcher: Launcher | str, **changes: Any) -> Launch:
    return launch_through(["python"], command, context, launcher, **changes)


def launch_on_ray(command: Program, context: Context, name: str) -> Launch:
    job = unknown_job(["ray"], context)
    doubt = "Ray may place the workers on other nodes"
    launcher = job.launcher._replace(name=name, known=True, is_framework=True)
    return Launch(job=replace(job, launcher=launcher, program=command, doubt=doubt))


def torchrun_flags(env: Mapping[str, str], variables: Mapping[str, str]) -> list[str]:
    """Return torchrun's flags from those of these variables that are set."""
    for flag, name in variables.items():
        if name in env and not _is_valid(flag, env[name]):
            fix = f"Give it a value, or remove it:\n  unset {name}"
            raise Refused(f"{name} can't be {quote(env[name])}", cause=f"It becomes torchrun's --{flag}.", fix=fix)
    return [f"--{flag}={env[name]}" for flag, name in variables.items() if name in env]


def require_port(env: Mapping[str, str], nodes: int) -> None:
    """Refuse several nodes without a port, for a framework that picks a free one unless it is given one."""
    if nodes > 1 and "MASTER_PORT" not in env:
        raise Refused(
            f"{nodes} nodes, but no MASTER_PORT",
            cause="Each node would pick a port of its own, and they would never meet.",
            fix="Set the same one on every node:\n  export MASTER_PORT=29500",
        )


def _is_valid(flag: str, value: str) -> bool:
    if flag in ("master_port", "node_rank"):
        return value.strip().isdecimal()
    if flag == "nproc_per_node":
        return bool(re.fullmatch(r"\s*(0*[1-9][0-9]*|[a-z]pu|auto)\s*", value))
    return bool(value.strip())
