"""What the check expected of the job, for the account to set beside what was measured."""

from typing import NamedTuple

from preflight.facts.gpus import Gpus
from preflight.facts.job import Job
from preflight.facts.workload import Workload
from preflight.inspection import Inspection
from preflight.memory.estimate import gpu_need, host_need


class Predicted(NamedTuple):
    host: float | None = None
    gpu: float | None = None
    gpus: tuple[int, ...] = ()  # the job's, by NVML's index; empty if not known


def predict(inspection: Inspection) -> Predicted:
    """Take the expected peaks from the facts that the check has already read."""
    job = inspection.engine.known(Job)
    gpus = inspection.engine.known(Gpus)
    workload = inspection.engine.known(Workload)
    used: tuple[int, ...] = ()
    if job and gpus:
        used = tuple(gpu.index for gpu in gpus.used_by(job))
    if not workload:
        return Predicted(gpus=used)
    host = max(phase.expected for phase in host_need(workload))
    if workload.on_cpu:
        return Predicted(host=host, gpus=used)
    return Predicted(host=host, gpu=gpu_need(workload, with_low=False).free.expected, gpus=used)
