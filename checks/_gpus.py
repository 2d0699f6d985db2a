"""What the checks of GPUs, NCCL and the node share: whether they apply, and how sure they may be."""

from collections.abc import Iterable

from preflight.core.findings import Finding, unknown
from preflight.core.text import listing
from preflight.facts.cuda import CudaDriver
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.job import Job
from preflight.facts.network import uses_gloo
from preflight.facts.script import Script

DEVICES = "CUDA_VISIBLE_DEVICES"
DEVICE_ORDER = "CUDA_DEVICE_ORDER"
NO_DEVICE = 100  # cuInit under a CUDA_VISIBLE_DEVICES that shows none


def uses_gpus(job: Job | None, script: Script | None) -> bool:
    """Whether the job may use NVIDIA GPUs. A spot check stands for any job that may come."""
    if job is None:
        return True
    if job.on_cpu or job.accelerator:
        return False
    if script and script.cpu_only:
        return False
    devices = job.env.get(DEVICES)
    if script:
        devices = script.environment.get(DEVICES, devices)
    return devices not in ("", "-1")


def uses_nccl(job: Job | None, script: Script | None) -> bool:
    """Whether the job's ranks may talk through NCCL. A spot check stands for any job that may come."""
    if job is None:
        return True
    if script and (script.backend == "gloo" or script.distributed is False):
        return False
    return uses_gpus(job, script) and job.distributed


def surely_uses_nccl(job: Job | None, script: Script | None) -> bool:
    """Whether a fault of NCCL's must stop the job. A flag such as `--backend gloo` may turn it away from NCCL."""
    return job is not None and uses_nccl(job, script) and not uses_gloo(job, None)


def not_read(accelerator: str) -> Finding:
    return unknown(f"{accelerator} are not checked", data={"accelerator": accelerator})


def may_set(script: Script | None, *prefixes: str) -> bool:
    """Whether the script changes such a variable itself, after we have looked."""
    if script is None:
        return False
    return script.sets_any_variable or any(name.startswith(prefixes) for name in script.environment)


def may_choose_gpus(job: Job, script: Script | None) -> bool:
    """Whether the script may take other GPUs than the first visible ones."""
    lone_loop = job.nproc_per_node == 1 and script is not None and not script.uses_accelerate  # as with "cuda:3"
    return lone_loop or may_set(script, DEVICES, DEVICE_ORDER)


def judged_gpus(gpus: Gpus, job: Job | None, script: Script | None) -> tuple[tuple[Gpu, ...], bool]:
    """Give the GPUs that matter, and whether it is sure that each of them does."""
    if job is None:
        return gpus.devices, True
    if job.per_task or job.nproc_per_node is None:
        visible = gpus.visible_to(job)
        return visible, len(visible) == 1 and not may_set(script, DEVICES)
    used = gpus.used_by(job)
    if len(used) == len(gpus.devices):
        return used, True
    no_choice = len(used) == len(gpus.visible_to(job)) and not may_set(script, DEVICES, DEVICE_ORDER)
    takes_the_first = no_choice or not may_choose_gpus(job, script)
    return used, gpus.order_known(job.env) and takes_the_first


def served_cuda(gpus: Gpus, cuda: CudaDriver | None) -> tuple[int, int] | None:
    """Find the newest CUDA that a rank can use. A libcuda that fails to start says nothing of it."""
    if cuda and cuda.version and cuda.error in (None, 0, NO_DEVICE):
        return cuda.version
    return gpus.cuda


def named(gpus: Iterable[Gpu]) -> str:
    """Name GPUs, as in "GPU 5" and "GPUs 0, 1 and 2"."""
    indices = sorted({gpu.index for gpu in gpus})
    noun = "GPUs" if len(indices) > 1 else "GPU"
    return f"{noun} {listing(indices, 8)}"
