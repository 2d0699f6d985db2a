"""cuda-stack: the driver, torch and the GPUs must fit each other."""

from collections.abc import Iterator, Sequence

from preflight.core.findings import Finding, flagged, passed, skipped
from preflight.core.plugins import check
from preflight.core.text import count, listing, quote
from preflight.facts.cuda import CudaDriver, TorchKernels
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.job import Job
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.knowledge.versions import OLDEST_DRIVER, spell

from .._gpus import judged_gpus, named, not_read, served_cuda, uses_gpus

TURING = (7, 5)  # the oldest that CUDA 13 has code for
BLACKWELL = (10, 0)
WRONG_LIBCUDA = {  # cuda.h
    34: "is the toolkit's stub",
    35: "is too old",
    803: "doesn't match the kernel's driver",
    804: "is a forward-compatible one, which this GPU doesn't support",
}


@check("cuda-stack")
def right_libcuda(
    gpus: Gpus, cuda: CudaDriver, torch: Torch | None, job: Job | None, script: Script | None
) -> Iterator[Finding]:
    """The driver, torch's CUDA and its compiled code fit the GPUs, and DeepSpeed can compile."""
    torch_has_no_cuda = job is not None and torch is not None and not torch.cuda
    if not gpus.devices or not uses_gpus(job, script) or torch_has_no_cuda:
        return
    same_search_path = not (job and "$LD_LIBRARY_PATH" in job.sources)  # a launcher's file may give the ranks another
    if cuda.version is None:
        yield flagged(
            "libcuda.so.1 is not installed here",
            certain=same_search_path,
            cause="The job would find no GPU, though nvidia-smi works.",
            fix="On a bare host, an admin installs the driver's CUDA libraries. Start a container with:\n"
            "  docker run -e NVIDIA_DRIVER_CAPABILITIES=compute,utility ...",
            fault="environment",
        )
    elif cuda.error in WRONG_LIBCUDA:
        folder = quote((cuda.path or "").rpartition("/")[0] or "its folder")
        yield flagged(
            f"the wrong libcuda is loaded: CUDA error {cuda.error}",
            certain=same_search_path,
            cause=f"{cuda.path or 'libcuda.so.1'} {WRONG_LIBCUDA[cuda.error]}, so torch would find no GPU.",
            fix=f"Take {folder} out of LD_LIBRARY_PATH and /etc/ld.so.conf.d, so that the library of driver "
            f"{gpus.driver} is found. The candidates:\n  echo $LD_LIBRARY_PATH; ldconfig -p | grep libcuda.so",
            fault="environment",
            data={"error": cuda.error, "libcuda": cuda.path},
        )


@check("cuda-stack")
def driver_serves_torch(
    torch: Torch, gpus: Gpus, python: PythonEnv, cuda: CudaDriver | None, job: Job | None, script: Script | None
) -> Iterator[Finding]:
    """Compare the major CUDA versions of torch and the driver. Within one, an older driver runs a newer CUDA."""
    served = served_cuda(gpus, cuda)
    if not torch.cuda or not served or not gpus.devices or not uses_gpus(job, script):
        return
    data = {"driver": gpus.driver, "driver_cuda": spell(served), "torch_cuda": spell(torch.cuda)}
    if served[0] >= torch.cuda[0]:
        notes: tuple[str, ...] = ()
        if cuda and gpus.cuda and served > gpus.cuda:
            notes = (f"Through forward compatibility: {cuda.path}",)
        summary = f"torch {torch.version} on driver {gpus.driver} (CUDA {spell(served)})"
        yield passed(summary, data=data, notes=notes)
        return
    needed = OLDEST_DRIVER.get(torch.cuda[0], f"for CUDA {torch.cuda[0]}")
    yield flagged(
        f"torch needs driver {needed} or newer, not {gpus.driver}",
        certain=cuda is not None and not python.may_change,  # a libcuda that we didn't hear may be a newer one
        cause=f"The job's torch {torch.version} is built for CUDA {spell(torch.cuda)}, and this driver serves up to "
        f'{spell(served)}. It would say "The NVIDIA driver on your system is too old" and find no GPU.',
        fix=f"{_reinstall(python, gpus.devices, served)}\nOr an admin upgrades the driver. On data-centre GPUs, "
        f"the package cuda-compat-{torch.cuda[0]}-{torch.cuda[1]} on LD_LIBRARY_PATH works too.",
        fault="environment",
        data=data,
    )


@check("cuda-stack")
def torch_has_code(
    kernels: TorchKernels, torch: Torch, gpus: Gpus, python: PythonEnv, job: Job | None, script: Script | None
) -> Iterator[Finding]:
    """Report the job's GPUs that torch holds no kernels for."""
    if not uses_gpus(job, script):
        return
    own, settled = judged_gpus(gpus, job, script)
    unserved = [gpu for gpu in gpus.devices if gpu.capability and not kernels.native(gpu.capability, torch.cuda)]
    without = [gpu for gpu in own if gpu in unserved]
    if not without or without[0].capability is None:
        return
    major, minor = without[0].capability
    compilable = kernels.compilable((major, minor))
    if compilable:
        effect = "The driver must first compile every kernel from PTX, which takes minutes and may fail."
    else:
        effect = 'The first operation would stop with "no kernel image is available for execution on the device".'
    serves_none = len(unserved) == len(gpus.devices)
    surely_used = serves_none or (settled and job is not None)  # with no job, the next may take the other GPUs
    yield flagged(
        f"torch {torch.version} has no code for sm_{major}{minor}",
        certain=surely_used and not compilable and not python.may_change,
        cause=f"That is the {without[0].name} ({named(without)}); torch has {listing(kernels.architectures, 12)}. "
        + effect,
        fix=_reinstall(python, without, gpus.cuda),
        fault="environment",
        data={"architectures": kernels.architectures, "gpus": [gpu.index for gpu in without]},
    )


@check("cuda-stack")
def torch_sees_gpus(
    torch: Torch, gpus: Gpus, python: PythonEnv, job: Job | None, script: Script | None, training: Training | None
) -> Iterator[Finding]:
    """Report a CPU build of torch on a GPU machine, unless the job asks for the CPU."""
    if job and job.accelerator:
        yield not_read(job.accelerator)
        return
    if torch.cuda:
        return
    visible = gpus.visible_to(job) if job else gpus.devices
    if not torch.cpu_only or not visible or not uses_gpus(job, script):
        yield skipped(f"torch {torch.version} is not built for CUDA")
        return
    asks_for_nccl = script is not None and script.backend == "nccl"
    needs_gpu = asks_for_nccl or _surely_uses_fsdp_1(training)
    yield flagged(
        f"torch {torch.version} is a CPU build; {count(len(visible), 'GPU')} would idle",
        certain=needs_gpu and not python.may_change,
        cause='The job would stop with "Torch not compiled with CUDA enabled", or train on the CPU.',
        fix=_reinstall(python, visible, gpus.cuda) + '\nTo use the CPU on purpose, set CUDA_VISIBLE_DEVICES="".',
        fault="environment",
    )


def _surely_uses_fsdp_1(training: Training | None) -> bool:
    if training is None or not training.certain("strategy"):
        return False
    return training.strategy == "fsdp" and training.fsdp.version == 1


def _reinstall(python: PythonEnv, gpus: Sequence[Gpu], served: tuple[int, int] | None) -> str:
    return (
        f"Install a build that fits:\n  {python.pip()} --force-reinstall torch \\\n"
        f"    --index-url https://download.pytorch.org/whl/{_build_that_fits(gpus, served)}"
    )


def _build_that_fits(gpus: Sequence[Gpu], served: tuple[int, int] | None) -> str:
    """Choose one of torch's builds. cu126 has sm_50 to sm_90 [torch.cuda.PYTORCH_RELEASES_CODE_CC]."""
    capabilities = [gpu.capability for gpu in gpus if gpu.capability]
    major = served[0] if served else 12
    if major < 12:
        return "cu118"
    if major > 12 and all(capability >= TURING for capability in capabilities):
        return "cu130"
    if any(capability >= BLACKWELL for capability in capabilities):
        return "cu128"
    return "cu126"
