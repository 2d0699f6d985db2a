"""The launch: the command, resolved against this machine and the launcher's version."""

import os
import shutil
from dataclasses import replace

from preflight.core.plugins import NotApplicable, Unavailable, probe
from preflight.core.text import closest
from preflight.facts.accelerators import other_accelerator
from preflight.facts.command import Command, Executable
from preflight.facts.gpus import Gpus
from preflight.facts.host import Host
from preflight.facts.job import Job, Launch, LauncherOption, ScriptFile, Spawn
from preflight.facts.network import Interfaces
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.request import Environ, Options
from preflight.job.arguments import truth
from preflight.job.context import Context, Refused
from preflight.job.frameworks import read_framework_launch
from preflight.job.launchers import read_launch, unknown_job
from preflight.job.launchers.descriptors import DESCRIBED

OVERRIDES = ("nnodes", "nproc_per_node", "master_addr", "master_port")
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
    if (job := read.job) is None:
        return read
    if max(job.nproc_per_node or 0, job.nnodes) > 10**9:
        raise Unavailable("the number of ranks is beyond any cluster", "mend the command")
    no_gpu = bool(command.words and gpus and not gpus.devices and (torch is None or torch.cpu_only))
    on_cpu = job.on_cpu or (no_gpu and not accelerator) or _asks_for_cpu(job.program.arguments)
    job = replace(job, on_cpu=on_cpu, accelerator=None if on_cpu else accelerator)
    return replace(read, job=_with_options(job, options))


def _read(command: Command, options: Options, context: Context) -> Launch:
    if not command.words:
        launcher = DESCRIBED
        return Launch(
            job=Job(launcher=launcher, nproc_per_node=context.visible_gpus() or None, env=context.environ.variables)
        )
    if not command.inner:
        return Launch(job=unknown_job((), context))
    try:
        return read_framework_launch(command.inner, context) or read_launch(command.inner, context)
    except Unavailable:
        if "nproc_per_node" not in options.job:
            raise
        return Launch(job=unknown_job(command.inner, context))


def _asks_for_cpu(arguments: tuple[str, ...]) -> bool:
    words = [part for word in arguments for part in word.split("=", 1)]
    pairs = zip(words, [*words[1:], ""], strict=False)
    return any(word in CPU_FLAGS and truth(value) is not False for word, value in pairs)


def _with_options(job: Job, options: Options) -> Job:
    unread = [name for name in OVERRIDES if not job.launcher.known and name not in job.sources]
    defaults = {name: options.job_defaults[name] for name in unread if name in options.job_defaults}
    given = {name: options.job[name] for name in OVERRIDES if name in options.job}
    sources = dict.fromkeys(defaults, "settings") | {name: f"our --{name.replace('_', '-')}" for name in given}
    job = replace(job, **(defaults | given), sources={**job.sources, **sources})
    if "nnodes" in sources:
        job = replace(job, min_nodes=job.nnodes)
    if "master_port" in given and job.rendezvous in ("none", "unknown"):
        job = replace(
            job, rendezvous="static", if_port_taken="fatal", node_rank=0 if job.nnodes == 1 else job.node_rank
        )
    return job


@probe(portable=True, essential=True)
def job(launch: Launch, spawn: Spawn | None) -> Job:
    if launch.job is None:
        raise Unavailable("the launcher would not start", "mend the command")
    return _with_spawn(launch.job, spawn) if spawn else launch.job


def _with_spawn(job: Job, spawn: Spawn) -> Job:
    job = replace(job, spawned_at=spawn.where)
    if spawn.flag:
        job = replace(job, launcher=job.launcher.with_options(nproc_per_node=LauncherOption(spawn.flag)))
    if "nproc_per_node" in job.sources:  # our own option
        return job
    return replace(job, nproc_per_node=spawn.ranks, sources={**job.sources, "nproc_per_node": spawn.where})


@probe
def executable(command: Command, environ: Environ, python: PythonEnv | None, job: Job | None) -> Executable:
    if not command.inner:
        raise NotApplicable("no command was given")
    name, path = command.inner[0], environ.variables.get("PATH", os.defpath)
    if command.runner and python:
        path = f"{python.prefix}/bin:{path}"
    found = shutil.which(str(environ.path(name)) if "/" in name else name, path=path)
    return Executable(
        name=name,
        path=found,
        exists=bool(found) or ("/" in name and os.path.exists(environ.path(name))),
        lacks=tuple(each for each in (job.programs if job else ()) if not shutil.which(each, path=path)),
    )


@probe(portable=True)
def script_file(job: Job, environ: Environ) -> ScriptFile:
    name = job.program.script
    if name is None or job.program.kind == "module" or (job.program.kind == "executable" and "/" not in name):
        raise NotApplicable("no script is named by its path")
    path = environ.path(name)
    if os.path.exists(path):
        usable = not os.path.isdir(path) or os.path.exists(path / "__main__.py")
        return ScriptFile(name=name, folder=str(environ.cwd), exists=True, usable=usable and os.access(path, os.R_OK))
    beside = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and os.path.isdir(path.parent) else []
    close = closest(path.name, [each for each in beside if each.endswith(".py")][:2000])
    similar = os.path.join(os.path.dirname(name), close) if close else None
    return ScriptFile(name=name, folder=str(environ.cwd), exists=False, usable=False, similar=similar)
