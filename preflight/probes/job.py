"""The launch: the command, resolved against this machine and the launcher's version."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from preflight.core.plugins import NotApplicable, Unavailable, probe
from preflight.core.text import closest
from preflight.facts.accelerators import other_accelerator
from preflight.facts.batch import Allocation
from preflight.facts.command import Command, Executable
from preflight.facts.gpus import Gpus
from preflight.facts.host import Host
from preflight.facts.job import Job, Launch, LauncherOption, ScriptFile, Spawn
from preflight.facts.network import Interfaces
from preflight.facts.observed import Observed
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.request import Deadline, Environ, Options
from preflight.job.arguments import truth
from preflight.job.context import Context, Refused
from preflight.job.frameworks import read_framework_launch
from preflight.job.launchers import read_launch, unknown_job
from preflight.job.launchers.descriptors import DESCRIBED

OVERRIDES = ("nnodes", "nproc_per_node", "master_addr", "master_port")
MOST_RANKS = 10**9
MOST_COMPARED = 2000  # file names, in looking for a mistyped one
CPU_FLAGS = ("--use_cpu", "--use-cpu", "--no_cuda", "--no-cuda")


@probe(portable=True, essential=True)
def launch(
    command: Command,
    environ: Environ,
    options: Options,
    python: PythonEnv | None,
    torch: Torch | None,
    gpus: Gpus | None,
    host: Host | None,
    interfaces: Interfaces | None,
    allocation: Allocation | None,
    deadline: Deadline,
) -> Launch:
    if not command.words and not options.job:
        raise NotApplicable("no command was given")
    accelerator = other_accelerator(python, torch, gpus)
    context = Context(
        environ=environ,
        python=python,
        gpus=None if accelerator else gpus,
        hostname=host.name if host else None,
        addresses=interfaces.addresses if interfaces else (),
    )
    try:
        read = _read(command, options, context)
    except Refused as refusal:
        return Launch(job=None, problems=(refusal.problem,))
    job = read.job
    if job is None:
        return read
    if max(job.nproc_per_node or 0, job.nnodes) > MOST_RANKS:
        raise Unavailable("the number of ranks is beyond any cluster", "mend the command")
    if read.ray_address:
        read = _with_ray_cluster(read, context, options, deadline)
    no_device = gpus is not None and not gpus.devices and not accelerator
    torch_wants_none = torch is None or torch.cpu_only
    only_cpu_is_left = bool(command.words) and no_device and torch_wants_none
    on_cpu = job.on_cpu or only_cpu_is_left or _asks_for_cpu(job.program.arguments)
    job = replace(job, on_cpu=on_cpu, accelerator=None if on_cpu else accelerator, allocation=allocation)
    return read._replace(job=_with_options(job, options))


def _read(command: Command, options: Options, context: Context) -> Launch:
    if not command.words:
        ranks = context.visible_gpus() or None
        return Launch(job=Job(launcher=DESCRIBED, nproc_per_node=ranks, env=context.environ.variables))
    if not command.inner:
        return Launch(job=unknown_job((), context))
    try:
        return read_framework_launch(command.inner, context) or read_launch(command.inner, context)
    except Unavailable:
        if "nproc_per_node" not in options.job:
            raise
        return Launch(job=unknown_job(command.inner, context))


def _with_ray_cluster(read: Launch, context: Context, options: Options, deadline: Deadline) -> Launch:
    from preflight.job.ray_cluster import gpus_by_node

    try:
        gpus = gpus_by_node(read.ray_address, context.addresses, deadline, offline=options.offline)
    except Unavailable as unseen:
        return read._replace(ray_unseen=(unseen.reason, unseen.fix))
    return read._replace(ray_gpus=gpus)


def _asks_for_cpu(arguments: tuple[str, ...]) -> bool:
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, equals, attached = word.partition("=")
        value = attached if equals else following
        if flag in CPU_FLAGS and truth(value) is not False:
            return True
    return False


def _with_options(job: Job, options: Options) -> Job:
    """The job as our own options correct it. A settings file only fills in what an unknown launcher hides."""
    values, sources = {}, {}
    for name in OVERRIDES:
        unread = not job.launcher.known and name not in job.sources
        if name in options.job:
            values[name] = options.job[name]
            sources[name] = f"our --{name.replace('_', '-')}"
        elif unread and name in options.job_defaults:
            values[name] = options.job_defaults[name]
            sources[name] = "settings"
    job = replace(job, **values, sources={**job.sources, **sources})
    if "nnodes" in values:
        job = replace(job, min_nodes=job.nnodes)
    if "master_port" in options.job and job.rendezvous in ("none", "unknown"):
        node_rank = 0 if job.nnodes == 1 else job.node_rank
        job = replace(job, rendezvous="static", if_port_taken="fatal", node_rank=node_rank)
    return job


@probe(portable=True, essential=True)
def job(launch: Launch, spawn: Spawn | None, observed: Observed | None = None) -> Job:
    if launch.job is None:
        raise Unavailable("the launcher would not start", "mend the command")
    read = _with_spawn(launch.job, spawn) if spawn else launch.job
    if observed and observed.ranks and not launch.job.launcher.starts_ranks:
        return _with_observed_ranks(read, observed.ranks, is_option="nproc_per_node" in launch.job.sources)
    return read


def _with_observed_ranks(job: Job, ranks: int, is_option: bool) -> Job:
    """Take the number of ranks that a script started by itself."""
    if is_option or job.per_task or job.nnodes > 1 or ranks in (1, job.nproc_per_node):
        return job
    sources = {**job.sources, "nproc_per_node": "observed"}
    return replace(job, nproc_per_node=ranks, spawned_at=job.spawned_at or "the smoke run", sources=sources)


def _with_spawn(job: Job, spawn: Spawn) -> Job:
    job = replace(job, spawned_at=spawn.where)
    if spawn.flag:
        option = LauncherOption(spawn.flag, is_override=not spawn.flag.startswith("-"))
        job = replace(job, launcher=job.launcher.with_options(nproc_per_node=option))
    if "nproc_per_node" in job.sources:  # our own option
        return job
    return replace(job, nproc_per_node=spawn.ranks, sources={**job.sources, "nproc_per_node": spawn.where})


@probe
def executable(command: Command, environ: Environ, python: PythonEnv | None, job: Job | None) -> Executable:
    if not command.inner:
        raise NotApplicable("no command was given")
    name = command.inner[0]
    search = environ.variables.get("PATH", os.defpath)
    if command.runner and python:
        search = f"{python.prefix}/bin:{search}"
    if "/" in name:
        found = shutil.which(str(environ.path(name)))
        exists = os.path.exists(environ.path(name))
    else:
        found = shutil.which(name, path=search)
        exists = found is not None
    needed = job.programs if job else ()
    lacks = tuple(program for program in needed if not shutil.which(program, path=search))
    return Executable(name=name, path=found, exists=exists, lacks=lacks)


@probe(portable=True)
def script_file(job: Job, environ: Environ) -> ScriptFile:
    name, kind = job.program.script, job.program.kind
    if name is None or kind == "module" or (kind == "executable" and "/" not in name):
        raise NotApplicable("no script is named by its path")
    path, folder = environ.path(name), str(environ.cwd)
    if not os.path.exists(path):
        return ScriptFile(name=name, folder=folder, exists=False, usable=False, similar=_similar_script(name, path))
    runnable = not os.path.isdir(path) or os.path.exists(path / "__main__.py")
    return ScriptFile(name=name, folder=folder, exists=True, usable=runnable and os.access(path, os.R_OK))


def _similar_script(name: str, path: Path) -> str | None:
    """A script in the same folder with nearly that name, as the user would type it."""
    try:
        scripts = [each for each in os.listdir(path.parent) if each.endswith(".py")]
    except (OSError, ValueError):
        return None
    close = closest(path.name, scripts[:MOST_COMPARED])
    return os.path.join(os.path.dirname(name), close) if close else None
