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
    job, gpus = inspection.engine.known(Job), inspection.engine.known(Gpus)
    used = tuple(gpu.index for gpu in gpus.used_by(job)) if job and gpus else ()
    if not (workload := inspection.engine.known(Workload)):
        return Predicted(gpus=used)
    host = max(phase.expected for phase in host_need(workload))
    return Predicted(host, None if workload.on_cpu else gpu_need(workload, with_low=False).free.expected, used)
