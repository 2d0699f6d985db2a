"""What the checks of GPUs, NCCL and the node share: whether they apply, and how sure they may be."""

from collections.abc import Iterable
from dataclasses import replace

from preflight.facts.cuda import CudaDriver
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.job import Job
from preflight.facts.rehearsal import Rehearsal
from preflight.facts.script import Script
from preflight.findings import Finding, Status
from preflight.text import listing

NO_DEVICE = 100  # cuInit under a CUDA_VISIBLE_DEVICES that shows none


def uses_gpus(job: Job | None, script: Script | None) -> bool:
    """A spot check stands for any job that may come."""
    if job is None:
        return True
    hidden = job.env.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not (job.on_cpu or hidden or (script and script.cpu_only))


def uses_nccl(job: Job | None, script: Script | None) -> bool:
    without = script and (script.backend == "gloo" or script.distributed is False)
    return job is None or (uses_gpus(job, script) and job.distributed and not without)


def may_set(script: Script | None, *prefixes: str) -> bool:
    """Whether the script changes such a variable itself, after we have looked."""
    return script is not None and any(name.startswith(prefixes) for name in script.environment)


def judged_gpus(gpus: Gpus, job: Job | None, script: Script | None) -> tuple[tuple[Gpu, ...], bool]:
    """The GPUs that matter, and whether it is sure that each of them does."""
    if job is None:
        return gpus.devices, True
    if job.per_task or job.nproc_per_node is None:
        visible = gpus.visible_to(job)
        return visible, len(visible) == 1
    used = gpus.used_by(job)
    settled = gpus.order_known(job.env) or len(used) == len(gpus.devices)
    return used, settled and not may_set(script, "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


def served_cuda(gpus: Gpus, cuda: CudaDriver | None) -> tuple[int, int] | None:
    """The newest CUDA that a rank can use. A libcuda that fails to start says nothing of it."""
    return cuda.version if cuda and cuda.version and cuda.error in (None, 0, NO_DEVICE) else gpus.cuda


def named(gpus: Iterable[Gpu]) -> str:
    """As in "GPU 5" and "GPUs 0, 1 and 2"."""
    indices = sorted({gpu.index for gpu in gpus})
    return f"GPU{'s' * (len(indices) > 1)} {listing(indices, 8)}"


def proven(rehearsal: Rehearsal | None, *, between_nodes: bool = False) -> bool:
    return rehearsal is not None and rehearsal.proves(between_nodes=between_nodes)


def overruled(finding: Finding, proof: bool) -> Finding:
    """A prediction of trouble gives way to ranks that really talked."""
    if not proof or finding.status.severity <= Status.PASS.severity:
        return finding
    summary, notes = "the rehearsal passed", (f"Predicted without it: {finding.summary}",)
    return replace(finding, status=Status.PASS, summary=summary, notes=notes, cause="", fix="", fault=None)
