"""Puts what a scheduler's request would get in the place of the node's own facts. It loads only for such a job."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from preflight.core.plugins import NotApplicable
from preflight.facts.batch import Allocation, Submission
from preflight.facts.command import Command
from preflight.facts.gpus import Driver, Gpu, Gpus
from preflight.facts.host import Host, HostMemory, Login, MemoryLimit
from preflight.facts.node import Cpus
from preflight.facts.processes import GpuHolders, Processes
from preflight.facts.request import TIMEOUT, Environ, Options
from preflight.job.command import is_launcher, read_command
from preflight.job.schedulers import BY_COMMAND
from preflight.job.schedulers.records import PartitionNode, Request

Facts = Mapping[type, object]
SHARE_FOR_ASKING = 0.25  # of the timeout
ANY_MEMORY = 1 << 50  # what a node is taken to hold where nothing is known of it
MOST_GPUS = 1024


def request_of(argv: tuple[str, ...], environ: Environ, options: Options, machine: Facts | None) -> Request:
    """Read a line that begins with a scheduler's command, and ask the scheduler about it."""
    seconds = (options.timeout or TIMEOUT) * SHARE_FOR_ASKING
    read_request = BY_COMMAND[os.path.basename(argv[0])].load_submission().read_request
    request: Request = read_request(argv, environ, snapshot=_node_of(machine), offline=options.offline, seconds=seconds)
    return request


def scheduler_line(command: Command) -> tuple[str, ...]:
    """Drop the wrappers that stand before the scheduler's command."""
    names = [os.path.basename(word) for word in command.words]
    return command.words[names.index(command.elsewhere or "") :]


def facts_of_request(request: Request, environ: Environ, machine: Facts | None) -> dict[type, object]:
    """Give the facts for a typed line of sbatch or srun. Behind srun, the job is judged as its last task."""
    scheduler = BY_COMMAND[request.command]
    facts: dict[type, object] = {Submission: scheduler.load_submission().judge_request(request)}
    allocation = request.allocation
    if request.submits:
        return facts | {Allocation: allocation}
    if not request.understood:
        return facts
    package = scheduler.load()
    variables = package.without_job(environ.variables)
    if job_nodes := environ.variables.get(scheduler.nodes_variable):
        variables[scheduler.nodes_variable] = job_nodes
    if allocation.nodes and _starts_the_launcher(request):
        variables |= package.task_variables(allocation, *package.sample_tasks(allocation)[-1])
    facts[Environ] = replace(environ, variables=variables, cwd=request.folder(environ))
    return facts | facts_of_allocation(allocation, request.node, machine)


def _starts_the_launcher(request: Request) -> bool:
    """Whether srun's command is the launch itself. A program in between may give each task other variables."""
    command, _ = read_command(request.argv, {}, Path())
    return not command.elsewhere and bool(command.inner) and is_launcher(command.inner[0])


def facts_of_allocation(allocation: Allocation, node: PartitionNode, machine: Facts | None) -> dict[type, object]:
    """Cut the node down to the job's share. A queued job starts only once that share is free."""
    facts: dict[type, object] = {Allocation: allocation}
    facts |= dict.fromkeys((Processes, GpuHolders), NotApplicable("the job will wait until its share is free"))
    facts[Login] = NotApplicable("a queued job outlives its terminal")
    driver = (machine or {}).get(Driver)
    gpus = allocation.gpus or node.gpus
    if isinstance(driver, Driver):
        idle = tuple(_idle(gpu) for gpu in driver.gpus.devices[:gpus])
        facts[Driver] = driver._replace(gpus=replace(driver.gpus, devices=idle))
    elif gpus and gpus <= MOST_GPUS:
        facts[Gpus] = Gpus(devices=tuple(Gpu(index=index) for index in range(gpus)))

    total = node.memory or ANY_MEMORY
    if allocation.memory:
        limit = MemoryLimit(path=allocation.memory_source, limit=allocation.memory, used=0)
        facts[HostMemory] = HostMemory(total=total, available=total, limits=(limit,))
    elif node.memory:
        facts[HostMemory] = HostMemory(total=total, available=total)

    if node.cpus:
        facts[Cpus] = Cpus(total=node.cpus, allowed=min(allocation.cpus or node.cpus, node.cpus))
    return facts


def _idle(gpu: Gpu) -> Gpu:
    if not gpu.users:
        return gpu
    return replace(gpu, users=(), free=gpu.total)


def _node_of(machine: Facts | None) -> PartitionNode | None:
    """Describe the node of a snapshot."""
    if machine is None:
        return None
    node = PartitionNode(name="the snapshot's node")
    driver, memory, cpus, host = (machine.get(fact) for fact in (Driver, HostMemory, Cpus, Host))
    saw_only_a_share = isinstance(host, Host) and host.gpu_share is not None
    if isinstance(driver, Driver) and not saw_only_a_share:
        node = node._replace(gpus=sum(len(gpu.instances) or 1 for gpu in driver.gpus.devices) or None)
    if isinstance(memory, HostMemory):
        node = node._replace(memory=memory.total)
    if isinstance(cpus, Cpus):
        node = node._replace(cpus=cpus.total)
    return node
