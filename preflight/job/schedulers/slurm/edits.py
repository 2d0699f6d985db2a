"""Writes a change of the request in the spelling and the place that the job already uses."""

import math
import re
from collections.abc import Mapping
from typing import Any

from preflight.core.edits import Line
from preflight.facts.batch import Allocation, Asked
from preflight.job.schedulers.slurm.options import MEMORY_OPTIONS, number

INSIDE_A_JOB = Allocation(options={}, command="sbatch", nodes=1, tasks=1, gpus=None, cpus=None, memory=None)


def write_edit(name: str, value: int, allocation: Allocation | None) -> list[Line]:
    """Give the lines for one of `schedulers.SETTINGS`. Without an allocation they are for the unseen batch script."""
    allocation = allocation or INSIDE_A_JOB
    return [_line(option, text, allocation) for option, text in WRITERS[name](value, allocation).items()]


def _line(option: str, value: Any, allocation: Allocation) -> Line:
    """A flag overrules a variable, and that a directive, so the change goes where the value now comes from."""
    origin = allocation.options[option].origin if option in allocation.options else allocation.command
    is_new = option not in allocation.options
    if origin == "directive" or (is_new and origin == "sbatch" and "wrap" not in allocation.options):
        return Line("directive", f"--{option}", value, where="#SBATCH")
    if origin.startswith("SBATCH_"):
        return Line("variable", origin, value)
    command = "srun" if origin.startswith("SLURM_") else origin
    return Line("scheduler flag", f"--{option}", value, where=command)


def _nodes(nodes: int, allocation: Allocation) -> dict[str, Any]:
    changes = {"nodes": nodes}
    if "ntasks" in allocation.options:
        changes["ntasks"] = nodes * allocation.tasks_per_node
    return changes


def _tasks(tasks: int, allocation: Allocation) -> dict[str, Any]:
    """Change the tasks of each node, and what is counted by the task with them, so that the node's share stays."""
    options = allocation.options
    changes: dict[str, Any] = {"ntasks-per-node": tasks}
    if "ntasks" in options:
        changes["ntasks"] = tasks * (allocation.nodes or 1)
    if "ntasks-per-gpu" in options:
        changes["ntasks-per-gpu"] = None
    if per_task := number(options, "cpus-per-task"):
        changes["cpus-per-task"] = per_task * allocation.tasks_per_node // tasks
    if "gpus-per-task" in options and allocation.gpus:
        changes["gpus-per-task"] = _with_count(options["gpus-per-task"], allocation.gpus // tasks)
    return changes


def _gpus(gpus: int, allocation: Allocation) -> dict[str, Any]:
    options = allocation.options
    counts = {
        "gpus-per-node": gpus,
        "gpus-per-task": math.ceil(gpus / allocation.tasks_per_node),
        "gpus": gpus * (allocation.nodes or 1),
    }
    changes = {name: _with_count(options[name], count) for name, count in counts.items() if name in options}
    if _names_a_gpu(options):
        changes["gres"] = _with_gpus(options["gres"].value, gpus)
    return changes or {"gpus-per-node": gpus}


def _names_a_gpu(options: Mapping[str, Asked]) -> bool:
    return "gres" in options and "gpu" in options["gres"].value


def _with_count(asked: Asked, count: int) -> str:
    """Keep the type in a value such as "a100:4"."""
    kind, colon, _ = asked.value.split(",")[0].rpartition(":")
    return f"{kind}{colon}{count}"


def _with_gpus(gres: str, count: int) -> str:
    entries = gres.split(",")
    first = next(entry for entry in entries if "gpu" in entry)
    others = [entry for entry in entries if "gpu" not in entry]
    return ",".join([f"{re.sub(':[0-9]+$', '', first)}:{count}", *others])


def _cpus(cpus: int, allocation: Allocation) -> dict[str, Any]:
    if "cpus-per-gpu" in allocation.options and allocation.gpus:
        return {"cpus-per-gpu": max(cpus // allocation.gpus, 1)}
    return {"cpus-per-task": max(cpus // allocation.tasks_per_node, 1)}


def _memory(gibibytes: int, allocation: Allocation) -> dict[str, Any]:
    """The three ways to ask exclude each other, so the job's own is kept."""
    for name, count in zip(MEMORY_OPTIONS, (1, allocation.cpus, allocation.gpus), strict=True):
        if name in allocation.options and count and name != "mem":
            return {name: f"{math.ceil(gibibytes * 1024 / count)}M"}
    return {"mem": f"{gibibytes}G"}


WRITERS = {
    "allocated_nodes": _nodes,
    "tasks_per_node": _tasks,
    "gpus_per_node": _gpus,
    "cpus_per_node": _cpus,
    "memory_per_node": _memory,
}
