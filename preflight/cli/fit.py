"""preflight fit"""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from preflight.cli.exits import exit_code
from preflight.cli.options import Call, command
from preflight.core.plugins import NotApplicable
from preflight.engine import Engine
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.host import HostMemory
from preflight.facts.job import Job
from preflight.facts.processes import GpuHolders, Processes
from preflight.facts.workload import Workload
from preflight.memory.breakdown import Breakdown, breakdown
from preflight.memory.budget import whole_budget
from preflight.memory.hardware import parse_gpus, parse_size
from preflight.memory.room import least_free
from preflight.report import fit
from preflight.settings import Misuse
from preflight.settings.table import HARDWARE, JOB, MACHINE, REPORT

CHECKS = ("gpu-memory", "host-memory", "checkpoint-save")
Value = TypeVar("Value")


@command(REPORT, MACHINE, HARDWARE, JOB, only=("fail_on", "timeout", "python", "offline"))
def app(call: Call) -> int:
    """Show where a job's memory goes, and the smallest changes that would fit.

    It judges this machine, or the one that --gpus and --ram describe. Exits as `check` does.

    \b
    Examples:
      preflight fit -- torchrun --nproc_per_node=8 train.py --bf16
      preflight fit --model 7B --gpus 2x24GiB --tuning lora --seq-len 2048
    """
    names_a_model = "model" in call.options.job or "model" in call.options.job_defaults
    if not call.argv and not names_a_model:
        raise Misuse("fit needs a launch command after --, or --model.")
    gpus, ram = call.values.get("gpus"), call.values.get("ram")
    call = call._replace(options=replace(call.options, only=CHECKS))
    inspection = call.prepare(_named_hardware(gpus, ram))
    engine = inspection.engine
    engine.gather(Gpus)
    found = engine.known(Gpus)
    has_gpus = found is not None and bool(found.devices)
    if not call.argv and not has_gpus:  # asked on a laptop, about some GPU
        engine.give(Gpus, Gpus(devices=(Gpu(index=0),)))
        if ram is None:
            engine.give(HostMemory, NotApplicable("pass --ram"))
    report = inspection.report()
    if call.format not in ("table", "json"):
        return call.conclude(report)
    code = call.decide(exit_code(report, call.format))
    answer = _breakdown(engine)
    if call.format == "json":
        call.emit(fit.as_json(report, answer))
    else:
        call.emit(fit.as_table(report, answer, call.verbose))
    return code


def _named_hardware(gpus: str | None, ram: str | None) -> dict[type, object]:
    """Make the facts that --gpus and --ram stand in for."""
    given: dict[type, object] = {}
    if gpus is not None:  # another machine: nothing of this one's counts
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        given = {Gpus: _parsed(parse_gpus, gpus, "--gpus"), GpuHolders: GpuHolders(), Processes: Processes()}
        given[HostMemory] = NotApplicable("pass --ram")
    if ram is not None:
        amount = _parsed(parse_size, ram, "--ram")
        given[HostMemory] = HostMemory(total=amount, available=amount)
    return given


def _parsed(parse: Callable[[str], Value], text: str, option: str) -> Value:
    try:
        return parse(text)
    except ValueError as wanted:
        raise Misuse(f"{option} must be {wanted}, not {text!r}") from None


def _breakdown(engine: Engine) -> Breakdown | None:
    workload, job, memory = engine.known(Workload), engine.known(Job), engine.known(HostMemory)
    if not workload or not job:
        return None
    free = least_free(job, workload, engine.known(Gpus), memory, engine.known(GpuHolders))
    ram = memory.headroom if memory else None
    return breakdown(workload, job, whole_budget(free, ram))
