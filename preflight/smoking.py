"""Makes an inspection's smoke run. That comes before its checks, so that they see none of its processes."""

import time
from typing import TYPE_CHECKING

from preflight.cluster.progress import Progress
from preflight.core.plugins import NotApplicable, Unavailable
from preflight.engine import Engine
from preflight.facts.batch import Allocation
from preflight.facts.command import Command
from preflight.facts.gpus import Gpus
from preflight.facts.job import Job
from preflight.facts.model import ModelFiles
from preflight.facts.observed import Observed
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.request import SMOKE_TIMEOUT, TIMEOUT, Environ, Options
from preflight.facts.script import Script
from preflight.facts.smoke import Smoke
from preflight.facts.training import Training
from preflight.model.settings import HubSettings
from preflight.smoke.launch import SmokeSubject
from preflight.smoke.run import SmokeRunner
from preflight.verdict import SHARES_OUR_FILES

if TYPE_CHECKING:
    from preflight.inspection import Inspection

LEFT_FOR_CHECKS = 0.1  # of the whole deadline, but no more than TIMEOUT
NO_GPU_HERE = Unavailable("the job wants GPUs, and this machine has none", "pass --machine")


def smoke_first(inspection: "Inspection") -> None:
    """Try the job, and give the inspection the facts `Smoke` and `Observed`."""
    whole = inspection.options.timeout or SMOKE_TIMEOUT
    end = inspection.started + whole - min(whole * LEFT_FOR_CHECKS, TIMEOUT)
    engine = inspection.engine
    engine.allow(whole)
    try:
        smoke, observed = _try_job(inspection, end)
        engine.give(Smoke, smoke)
        engine.give(Observed, observed)
        engine.forget(Training)  # a replay has read it already
        job = engine.known(Job)
        if job and not job.launcher.starts_ranks:
            engine.forget(Job)
    except Unavailable as reason:
        engine.give(Smoke, reason)
    except Exception as error:  # a bug of ours never stops a launch
        engine.give(Smoke, Unavailable(f"the smoke run crashed: {type(error).__name__}: {error}"))


def _try_job(inspection: "Inspection", end: float) -> tuple[Smoke, Observed]:
    command, options = inspection.command, inspection.options
    if not command.words:
        raise NotApplicable("no command was given")
    if command.elsewhere and command.elsewhere not in SHARES_OUR_FILES:
        raise Unavailable(f"the job runs behind {command.elsewhere}, with other files", "run preflight there")

    gpus = _gpus(_engine_here(inspection))
    has_accelerators = gpus is None or bool(gpus.devices or gpus.other)
    # Without GPUs, the job is read as it would run with some.
    here = _engine_here(inspection, None if has_accelerators else NO_GPU_HERE)
    here.gather(Job, Script, Training, PythonEnv, Torch, ModelFiles, HubSettings)
    job = here.get(Job)
    wants_gpus = _wants_gpus(job, here.known(Script), here.known(Training))
    is_for_another_node = inspection.is_replay or bool(command.elsewhere or inspection.engine.known(Allocation))
    inspection.login_node = wants_gpus and not has_accelerators and not is_for_another_node and not options.launching
    if inspection.login_node:
        inspection.engine.give(Gpus, NO_GPU_HERE)

    subject = SmokeSubject(
        command=command,
        environ=inspection.environ,
        job=job,
        script=here.known(Script),
        python=here.known(PythonEnv),
        torch=here.known(Torch),
        gpus=gpus,
        wants_gpus=wants_gpus,
        runs_here=not (inspection.login_node or is_for_another_node),
    )
    hub = here.known(HubSettings)
    may_fetch = hub is not None and not (hub.forbids("", options) or hub.other_hub)
    inspection.engine.allow(end - time.monotonic() + TIMEOUT)
    with Progress() as progress:
        runner = SmokeRunner(subject, end, lambda stage: progress.show(f"smoke run: {stage}"), may_fetch=may_fetch)
        return runner.run(here.known(ModelFiles))


def _engine_here(inspection: "Inspection", gpus: Unavailable | None = None) -> Engine:
    """Make an engine that reads this machine, whichever the inspection is about."""
    given: dict[type, object] = {
        Command: inspection.command,
        Environ: inspection.environ,
        Options: inspection.options,
        Observed: NotApplicable("the job has not been tried yet"),
    }
    given[Allocation] = inspection.engine.known(Allocation) or NotApplicable("no scheduler is asked")
    if gpus:
        given[Gpus] = gpus
    return Engine(inspection.catalog, given, timeout=max(TIMEOUT, (inspection.options.timeout or SMOKE_TIMEOUT) / 6))


def _gpus(engine: Engine) -> Gpus | None:
    engine.gather(Gpus)
    return engine.known(Gpus)


def _wants_gpus(job: Job, script: Script | None, training: Training | None) -> bool:
    if job.on_cpu or (script and script.cpu_only):
        return False
    arguments = training.arguments if training else {}
    return not any(arguments.get(name) is True for name in ("use_cpu", "no_cuda"))
