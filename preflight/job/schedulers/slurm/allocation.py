"""Works out what a request gets on each node."""

import math
import re
from collections.abc import Mapping

from preflight.facts.batch import Allocation, Asked
from preflight.job.schedulers.records import PartitionNode
from preflight.job.schedulers.slurm.options import (
    GPU_OPTIONS,
    MEMORY_OPTIONS,
    for_step,
    gpus_in_gres,
    number,
    size_in_bytes,
)

Options = Mapping[str, Asked]


def allocate(options: Options, command: str, node: PartitionNode) -> Allocation:
    """Give the share of its fullest node that this request gets."""
    nodes = _nodes(options, node)
    tasks = _tasks(options, nodes or 1)
    tasks_per_node = math.ceil(tasks / (nodes or 1))
    whole = node.whole or ("exclusive" in options and options["exclusive"].value in ("", "exclusive"))
    gpus = _gpus(options, nodes, tasks_per_node)
    cpus = _cpus(options, tasks_per_node, gpus, node)
    if whole:
        cpus = _at_least(cpus, node.cpus)
        gpus = _at_least(gpus, node.gpus)
    if nodes is None:
        cpus = None
    memory, source = _memory(options, cpus, gpus, node)
    if whole and "mem" not in options and not node.name:
        memory = None
    return Allocation(
        options=options,
        command=command,
        nodes=nodes,
        tasks=tasks,
        gpus=gpus,
        cpus=cpus,
        memory=memory,
        memory_source=source,
        node_seen=bool(node.name),
        most_gpus=node.gpus,
        may_get_more_gpus=whole and not node.name,
        gets_no_gpu=node.schedules_gpus and not whole and gpus is None and not _may_name_gpus(options),
    )


def allocate_step(job: Allocation, own: Options, node: PartitionNode) -> Allocation:
    """Give the share that an srun with these options of its own gets inside a job."""
    options = for_step(job.options, own)
    step = allocate(options, job.command, node)
    if job.nodes and not step.nodes:
        step = step._replace(nodes=min(job.nodes, step.tasks))
    if not own.keys() & set(MEMORY_OPTIONS):
        step = step._replace(memory=job.memory, memory_source=job.memory_source)
    if job.gpus and step.gpus:
        step = step._replace(gpus=min(job.gpus, step.gpus))
    # In 22.05 a step gets only the GPUs that were asked for, though its job has the whole node.
    asked = allocate(options, job.command, PartitionNode()).gpus
    if asked and step.gpus and asked < step.gpus:
        step = step._replace(gpus=asked, may_get_more_gpus=True)
    return step._replace(cpus=job.cpus, gets_no_gpu=job.gets_no_gpu)


def _may_name_gpus(options: Options) -> bool:
    return any(name in options for name in GPU_OPTIONS)


def _at_least(asked: int | None, on_node: int | None) -> int | None:
    if on_node is None:
        return asked
    return max(asked or 0, on_node)


def typed_count(options: Options, name: str) -> int | None:
    """Read a count of GPUs that may name their type, as in "a100:4"."""
    if name not in options:
        return None
    counts = [entry.rpartition(":")[2] for entry in options[name].value.split(",")]
    if not all(re.fullmatch("[0-9]{1,5}", count) for count in counts):
        return None
    return sum(map(int, counts))


def _gpus_per_task(options: Options) -> int | None:
    if "tres-per-task" in options:
        return gpus_in_gres(options["tres-per-task"].value)
    return typed_count(options, "gpus-per-task")


def _gpus_per_node(options: Options) -> int | None:
    if "gpus-per-node" in options:
        return typed_count(options, "gpus-per-node")
    if "gres" in options:
        return gpus_in_gres(options["gres"].value)
    return None


def _nodes(options: Options, node: PartitionNode) -> int | None:
    """Count the nodes. None where Slurm is free to spread the tasks or the GPUs."""
    nodes, tasks = number(options, "nodes"), number(options, "ntasks")
    if nodes:
        return min(nodes, tasks or nodes)
    tasks_per_node = number(options, "ntasks-per-node")
    if tasks and tasks_per_node:
        return math.ceil(tasks / tasks_per_node)
    gpus, gpus_per_node = typed_count(options, "gpus"), _gpus_per_node(options)
    if gpus and gpus_per_node:
        return math.ceil(gpus / gpus_per_node)
    names_several = "nodelist" in options and re.search(r"[,\[/]", options["nodelist"].value)
    if names_several or "nodefile" in options or (tasks or 1) > 1:
        return None
    if gpus and node.gpus and tasks is None:
        return math.ceil(gpus / node.gpus)
    return None if (gpus or 1) > 1 else 1


def _tasks(options: Options, nodes: int) -> int:
    if tasks := number(options, "ntasks"):
        return tasks
    if tasks_per_node := number(options, "ntasks-per-node"):
        return nodes * tasks_per_node
    gpus = typed_count(options, "gpus") or nodes * (_gpus_per_node(options) or 0)
    tasks_per_gpu, gpus_per_task = number(options, "ntasks-per-gpu"), _gpus_per_task(options)
    if gpus and tasks_per_gpu:
        return gpus * tasks_per_gpu
    if gpus_per_task and "gpus" in options:
        return max(gpus // gpus_per_task, nodes)
    return nodes


def _gpus(options: Options, nodes: int | None, tasks_per_node: int) -> int | None:
    per_node = _gpus_per_node(options)
    if per_node is not None:
        return per_node
    if per_task := _gpus_per_task(options):
        return per_task * tasks_per_node
    if total := typed_count(options, "gpus"):
        return math.ceil(total / (nodes or 1))
    per_socket, sockets = typed_count(options, "gpus-per-socket"), number(options, "sockets-per-node")
    if per_socket and sockets:
        return per_socket * sockets
    if tasks_per_gpu := number(options, "ntasks-per-gpu"):
        return math.ceil(tasks_per_node / tasks_per_gpu)
    return None


def _cpus(options: Options, tasks_per_node: int, gpus: int | None, node: PartitionNode) -> int | None:
    per_task = number(options, "cpus-per-task")
    per_gpu = number(options, "cpus-per-gpu") or node.defaults.get("cpus-per-gpu")
    if per_task:
        cpus = per_task * tasks_per_node
    elif per_gpu and gpus:
        cpus = per_gpu * gpus
    elif node.defaults and not options.keys() & {"cores-per-socket", "extra-node-info", "tres-per-task"}:
        cpus = tasks_per_node
    else:
        return number(options, "mincpus")
    cpus = max(cpus, number(options, "mincpus") or 0)
    return math.ceil(cpus / node.threads_per_core) * node.threads_per_core  # Slurm gives whole cores


def _memory(options: Options, cpus: int | None, gpus: int | None, node: PartitionNode) -> tuple[int | None, str]:
    """Give the job's memory on a node, and where that figure comes from."""
    units = {"mem-per-gpu": gpus, "mem": 1, "mem-per-cpu": cpus}
    for name, count in units.items():
        if name in options:
            each = size_in_bytes(options[name].value)
            if not each or not count:  # 0 asks for all that there is
                return None, ""
            return each * count, f"--{name}={options[name].value}"
    for name, count in units.items():
        if node.defaults.get(name) and count:
            return node.defaults[name] * count, "the partition's default"
    return None, ""
