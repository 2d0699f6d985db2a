"""How the ranks will talk, for --live and --peers."""

import re
from dataclasses import replace

from preflight.core.plugins import probe
from preflight.facts.gpus import Gpus
from preflight.facts.job import Job
from preflight.facts.nccl import NcclLibrary, NcclSettings
from preflight.facts.network import Interface, Interfaces, Master
from preflight.facts.python import Torch
from preflight.facts.rehearsal import Transport
from preflight.facts.request import Environ
from preflight.facts.script import Script

STEERING = r"(?:NCCL|GLOO)_(?!DEBUG|ASYNC_ERROR|BLOCKING_WAIT|TIMEOUT)|CUDA_VISIBLE_DEVICES$"


@probe
def transport(
    torch: Torch,
    environ: Environ,
    settings: NcclSettings,
    job: Job | None,
    gpus: Gpus | None,
    script: Script | None,
    library: NcclLibrary | None,
    interfaces: Interfaces | None,
    master: Master | None,
) -> Transport:
    scripted = {
        name: value for name, value in (script.environment if script else {}).items() if re.match(STEERING, name)
    }
    known = {name: value for name, value in scripted.items() if value is not None and not name.startswith("CUDA")}
    env = {**(job.env if job else environ.variables), **known}
    visible = gpus.visible(env) if gpus and not torch.hip else None
    on_cpu = not (torch.cuda or torch.hip) or visible == () or bool(job and job.on_cpu)
    by_choice = bool(script and (script.backend == "gloo" or script.cpu_only))
    doubt = ""
    if scripted:
        doubt = f"The script may set {min(scripted)} itself, so the job may fare otherwise."
    elif script and script.sets_any_variable:
        doubt = "The script sets variables that were not seen, so the job may fare otherwise."
    elif job and job.accelerator:
        doubt = f"The job's {job.accelerator} talk through a library of their own, so it may fare otherwise."
    elif job and job.nproc_per_node is None:
        doubt = "The job's own ranks were not seen, so it may fare otherwise."
    return Transport(
        backend="gloo" if on_cpu or by_choice else "nccl",
        env=env,
        settings=replace(settings, values={**settings.values, **known}),
        nccl=library.version if library else None,
        gpus=visible,
        towards_master=_towards(master, interfaces) if interfaces else None,
        scripted=tuple(scripted),
        doubt=doubt,
    )


def _towards(master: Master | None, interfaces: Interfaces) -> Interface | None:
    """The master may know itself only by loopback, so there its default route stands in."""
    likeliest = (
        interfaces.holding(master.source if master else None),
        interfaces.named(interfaces.default_route),
        *interfaces.all,
    )
    return next((each for each in likeliest if each and each.running and each.address and not each.loopback), None)
