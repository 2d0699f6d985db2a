"""How the ranks will talk, for --live and --peers."""

import re

from preflight.core.plugins import probe
from preflight.facts.gpus import Gpus
from preflight.facts.job import Job
from preflight.facts.nccl import NcclLibrary, NcclSettings
from preflight.facts.network import Interfaces, Master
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
    set_by_script = script.environment if script else {}
    scripted = {name: value for name, value in set_by_script.items() if re.match(STEERING, name)}
    known = {name: value for name, value in scripted.items() if value is not None and not name.startswith("CUDA")}
    env = {**(job.env if job else environ.variables), **known}
    visible = gpus.visible(env) if gpus and not torch.hip else None

    has_no_gpu = not (torch.cuda or torch.hip) or visible == ()
    job_asks_for_cpu = job is not None and job.on_cpu
    script_asks_for_gloo = script is not None and (script.backend == "gloo" or script.cpu_only)
    return Transport(
        backend="gloo" if has_no_gpu or job_asks_for_cpu or script_asks_for_gloo else "nccl",
        env=env,
        settings=settings._replace(values={**settings.values, **known}),
        nccl=library.version if library else None,
        gpus=visible,
        towards_master=interfaces.towards(master, otherwise=interfaces.all) if interfaces else None,
        scripted=tuple(scripted),
        doubt=_doubt(job, script, tuple(scripted)),
    )


def _doubt(job: Job | None, script: Script | None, scripted: tuple[str, ...]) -> str:
    """Why a rehearsal may not show how the job itself will fare. Empty if it will."""
    if scripted:
        return f"The script may set {min(scripted)} itself, so the job may fare otherwise."
    if script and script.sets_any_variable:
        return "The script sets variables that were not seen, so the job may fare otherwise."
    if job and job.accelerator:
        return f"The job's {job.accelerator} talk through a library of their own, so it may fare otherwise."
    if job and job.nproc_per_node is None:
        return "The job's own ranks were not seen, so it may fare otherwise."
    return ""
