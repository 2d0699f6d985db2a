"""The variables that Slurm gives a job and each task of a step: read inside a real job, written for a stood-in one."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from preflight.core.text import MiB
from preflight.facts.batch import Allocation
from preflight.job.schedulers.records import Task, address_of
from preflight.job.schedulers.slurm.options import SRUN_VARIABLES, size_in_bytes
from preflight.system.files import read_if_possible, read_kernel

JOB_ID = "1000"
FIRST_SPECIAL_STEP = 2**32 - 16  # the batch, extern and interactive steps have numbers above it
NO_PROCESS = 2**22  # every id that Linux gives is below this, so a stand-in names nobody's process
BINDS_GPUS = ("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_NTASKS_PER_GPU", "SLURM_GPU_BIND")
# Options that reach the job as they were given.
ECHOED = (
    "gpus",
    "gpus-per-node",
    "gpus-per-task",
    "cpus-per-gpu",
    "cpus-per-task",
    "ntasks-per-node",
    "ntasks-per-gpu",
)
NODE_NAME = "node{}"
# Another script, or anything in the background, may start the other nodes too.
MAY_REACH_NODES = re.compile(r"(?m)srun|ssh|pdsh|clush|mpi|sh\b|source|^\s*\.|(?<![&>])&(?![&>])")


def read_task(env: Mapping[str, str]) -> Task | None:
    """Read a process's place in its job. None where the variables may not tell of all of the job."""
    job_nodes = _count(env, "SLURM_JOB_NUM_NODES") or _count(env, "SLURM_NNODES")
    if not job_nodes or "SLURM_HET_SIZE" in env or "SLURM_SCRIPT_CONTEXT" in env:
        return None
    step = _count(env, "SLURM_STEP_ID")
    in_step = step is not None and step < FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in env
    node = _count(env, "SLURM_NODEID") or 0
    return Task(
        job_nodes=job_nodes,
        in_step=in_step,
        nodes=_count(env, "SLURM_STEP_NUM_NODES") or _count(env, "SLURM_NNODES") or job_nodes,
        tasks=_count(env, "SLURM_STEP_NUM_TASKS") or 1,
        tasks_here=_tasks_on(node, env.get("SLURM_STEP_TASKS_PER_NODE", "")),
        node=node,
        local=_count(env, "SLURM_LOCALID") or 0,
        node_name=env.get("SLURMD_NODENAME", ""),
        gpus=_count(env, "SLURM_GPUS_ON_NODE"),
        binds_gpus=any(name in env for name in BINDS_GPUS),
        script_starts_nothing=not in_step and _script_starts_nothing(env),
    )


def _script_starts_nothing(env: Mapping[str, str]) -> bool:
    """Read the running batch script, which is the process that SLURM_TASK_PID names."""
    words = (read_kernel(f"/proc/{_count(env, 'SLURM_TASK_PID')}/cmdline") or "").split("\0")
    scripts = [word for word in words if word.endswith("/slurm_script")]
    text = read_if_possible(Path(scripts[0])) if scripts else ""
    commands = re.sub(r"(?m)^\s*#.*|.*(/activate|/conda\.sh|bashrc)\b.*", "", text)
    return "preflight" in commands and not MAY_REACH_NODES.search(commands)


def without_job(env: Mapping[str, str]) -> dict[str, str]:
    """Drop what a new job or step would set anew."""
    kept = {name: value for name, value in env.items() if name == "SLURM_CONF" or not name.startswith("SLURM")}
    kept.pop("CUDA_VISIBLE_DEVICES", None)
    return kept


def _count(env: Mapping[str, str], name: str) -> int | None:
    text = env.get(name, "")
    return int(text) if re.fullmatch("[0-9]{1,10}", text) else None


def _tasks_on(node: int, layout: str) -> int:
    """Read one node's entry in a list such as "8(x2),4"."""
    for tasks, repeats in re.findall(r"([0-9]{1,6})(?:\(x([0-9]{1,6})\))?", layout):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return 1


def node_list(nodes: int) -> str:
    """Name the nodes of a stood-in job."""
    return NODE_NAME.format(f"[1-{nodes}]" if nodes > 1 else 1)


def _for_each_node(count: int, nodes: int) -> str:
    return f"{count}(x{nodes})" if nodes > 1 else str(count)


def job_variables(allocation: Allocation, folder: Path, name: str = "job") -> dict[str, str]:
    """Give the variables that the batch script of this allocation would have."""
    options, nodes = allocation.options, allocation.nodes or 1
    cpus = allocation.cpus or allocation.tasks_per_node
    variables = {
        "SLURM_JOB_ID": JOB_ID,
        "SLURM_JOBID": JOB_ID,
        "SLURM_JOB_NAME": name,
        "SLURM_TASK_PID": str(NO_PROCESS),
        "SLURM_JOB_USER": os.environ.get("USER", "user"),
        "SLURM_JOB_UID": str(os.getuid()),
        "SLURM_JOB_GID": str(os.getgid()),
        "SLURM_JOB_PARTITION": "default",
        "SLURM_CLUSTER_NAME": "cluster",
        "SLURM_SUBMIT_DIR": str(folder),
        "SLURM_SUBMIT_HOST": "login",
        "SLURM_JOB_NUM_NODES": str(nodes),
        "SLURM_NNODES": str(nodes),
        "SLURM_JOB_NODELIST": node_list(nodes),
        "SLURM_NODELIST": node_list(nodes),
        "SLURM_TASKS_PER_NODE": _for_each_node(allocation.tasks_per_node, nodes),
        "SLURM_CPUS_ON_NODE": str(cpus),
        "SLURM_JOB_CPUS_PER_NODE": _for_each_node(cpus, nodes),
        **_position(node=0, local=0, rank=0),
    }
    for option in ("job-name", "partition", "account", "qos"):
        if option in options:
            variables["SLURM_JOB_" + option.removeprefix("job-").upper()] = options[option].value
    if options.keys() & {"ntasks", "ntasks-per-node", "ntasks-per-gpu"}:
        variables |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), str(allocation.tasks))
    if "array" in options:
        variables |= _array_variables(options["array"].value)
    if allocation.gpus:
        variables["SLURM_JOB_GPUS"] = _devices(allocation.gpus)
    return variables | _resources(allocation)


def _array_variables(indices: str) -> dict[str, str]:
    """Give the variables of the first task of an array such as "0-15:4,20%2"."""
    parts = re.findall(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([0-9]{1,9}))?)?", indices.partition("%")[0])
    ranges = [range(int(first), int(last or first) + 1, int(step or 1) or 1) for first, last, step in parts]
    ranges = [each for each in ranges if each] or [range(1)]
    lowest = min(each[0] for each in ranges)
    return {
        "SLURM_ARRAY_JOB_ID": JOB_ID,
        "SLURM_ARRAY_TASK_ID": str(lowest),
        "SLURM_ARRAY_TASK_MIN": str(lowest),
        "SLURM_ARRAY_TASK_MAX": str(max(each[-1] for each in ranges)),
        "SLURM_ARRAY_TASK_STEP": str(ranges[0].step),
        "SLURM_ARRAY_TASK_COUNT": str(sum(map(len, ranges))),
    }


def task_variables(step: Allocation, node: int, local: int) -> dict[str, str]:
    """Give the variables that srun adds for one of its tasks."""
    nodes = step.nodes or 1
    layout = _for_each_node(step.tasks_per_node, nodes)
    return {
        **dict.fromkeys(("SLURM_STEP_ID", "SLURM_STEPID"), "0"),
        **dict.fromkeys(("SLURM_NNODES", "SLURM_STEP_NUM_NODES"), str(nodes)),
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), str(step.tasks)),
        **dict.fromkeys(("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"), layout),
        "SLURM_JOB_ID": JOB_ID,
        "SLURM_STEP_NODELIST": node_list(nodes),
        "SLURM_LAUNCH_NODE_IPADDR": address_of(0),
        **_position(node, local, rank=min(node * step.tasks_per_node + local, step.tasks - 1)),
        **_resources(step),
    }


def sample_tasks(step: Allocation) -> list[tuple[int, int]]:
    """Choose the tasks that stand for all, by node and number there: the first, the last node's, and its second."""
    last = (step.nodes or 1) - 1
    tasks = [(0, 0), (last, 0)]
    if step.nodes and step.tasks_per_node > 1:
        tasks.append((last, 1))
    return list(dict.fromkeys(tasks))


def _position(node: int, local: int, rank: int) -> dict[str, str]:
    return {
        "SLURM_NODEID": str(node),
        "SLURM_LOCALID": str(local),
        "SLURM_PROCID": str(rank),
        "SLURM_TASK_PID": str(NO_PROCESS + 1 + rank),
        "SLURMD_NODENAME": NODE_NAME.format(node + 1),
        "HOSTNAME": NODE_NAME.format(node + 1),
    }


def _devices(count: int) -> str:
    return ",".join(map(str, range(count)))


def _resources(allocation: Allocation) -> dict[str, str]:
    options = allocation.options
    variables = {"SLURM_" + SRUN_VARIABLES[name]: options[name].value for name in ECHOED if name in options}
    for name in ("mem", "mem-per-cpu", "mem-per-gpu"):
        if name in options:
            variables["SLURM_" + SRUN_VARIABLES[name]] = str((size_in_bytes(options[name].value) or 0) // MiB)
    gpus = allocation.gpus or allocation.most_gpus
    if gpus:
        variables |= {"SLURM_GPUS_ON_NODE": str(gpus), "CUDA_VISIBLE_DEVICES": _devices(gpus)}
    return variables
