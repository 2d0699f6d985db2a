"""The driver, torch and the GPUs must fit each other."""

from collections.abc import Iterator, Sequence

from preflight.core.findings import Finding, flagged, passed, skipped
from preflight.core.plugins import check
from preflight.core.text import count, dotted, listing, quote
from preflight.facts.cuda import CudaDriver, TorchKernels
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.job import Job
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.script import Script
from preflight.facts.training import Training

from .._gpus import judged_gpus, named, not_read, served_cuda, uses_gpus

OLDEST_DRIVER = {11: "450.80.02", 12: "525.60.13", 13: "580"}  # by CUDA major [NVIDIA, CUDA Compatibility]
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
    if not gpus.devices or not uses_gpus(job, script) or (job and torch and not torch.cuda):
        return
    same_search_path = not (job and "$LD_LIBRARY_PATH" in job.sources)  # a launcher's file may give the ranks another
    if cuda.version is None:
        yield flagged(
            "libcuda.so.1 is not installed here",
            certain=same_search_path,
            cause="The job would find no GPU, though nvidia-smi works.",
            fix="On a bare host, an admin installs the driver's CUDA libraries. Start a container with:\n"
            "  -e NVIDIA_DRIVER_CAPABILITIES=compute,utility",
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
    """Only the major version counts: within one, an older driver runs a newer CUDA."""
    served = served_cuda(gpus, cuda)
    if not torch.cuda or not served or not gpus.devices or not uses_gpus(job, script):
        return
    data = {"driver": gpus.driver, "driver_cuda": dotted(served), "torch_cuda": dotted(torch.cuda)}
    if served[0] >= torch.cuda[0]:
        notes = (f"Through forward compatibility: {cuda.path}",) if cuda and served > (gpus.cuda or served) else ()
        summary = f"torch {torch.version} on driver {gpus.driver} (CUDA {dotted(served)})"
        yield passed(summary, data=data, notes=notes)
        return
    needed = OLDEST_DRIVER.get(torch.cuda[0], f"for CUDA {torch.cuda[0]}")
    yield flagged(
        f"torch needs driver {needed} or newer, not {gpus.driver}",
        certain=cuda is not None and not python.may_change,  # a libcuda that we didn't hear may be a newer one
        cause=f"The job's torch {torch.version} is built for CUDA {dotted(torch.cuda)}, and this driver serves up to "
        f'{dotted(served)}. It would say "The NVIDIA driver on your system is too old" and find no GPU.',
        fix=f"{_reinstall(python, gpus.devices, served)}\nOr an admin upgrades the driver. On data-centre GPUs, "
        f"the package cuda-compat-{torch.cuda[0]}-{torch.cuda[1]} on LD_LIBRARY_PATH works too.",
        fault="environment",
        data=data,
    )


@check("cuda-stack")
def torch_has_code(
    kernels: TorchKernels, torch: Torch, gpus: Gpus, python: PythonEnv, job: Job | None, script: Script | None
) -> Iterator[Finding]:
    """torch holds kernels for each GPU."""
    own, sure = judged_gpus(gpus, job, script) if uses_gpus(job, script) else ((), False)
    without = [gpu for gpu in own if gpu.capability and not kernels.native(gpu.capability, torch.cuda)]
    if not without:
        return
    major, minor = capability = without[0].capability or (0, 0)
    compilable = kernels.compilable(capability)
    sure |= not any(gpu.capability is None or kernels.native(gpu.capability, torch.cuda) for gpu in gpus.devices)
    effect = (
        "The driver must first compile every kernel from PTX, which takes minutes and may fail."
        if compilable
        else 'The first operation would stop with "no kernel image is available for execution on the device".'
    )
    yield flagged(
        f"torch {torch.version} has no code for sm_{major}{minor}",
        certain=sure and not compilable and not python.may_change and (job is not None or len(without) == len(own)),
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
    """A CPU build of torch on a GPU machine is a mistake, unless the job asks for the CPU."""
    visible = gpus.visible_to(job) if job else gpus.devices
    if job and job.accelerator:
        yield not_read(job.accelerator)
        return
    if torch.cuda:
        return
    if not torch.cpu_only or not visible or not uses_gpus(job, script):
        yield skipped(f"torch {torch.version} is not built for CUDA")
        return
    fsdp = training and training.certain("strategy") and training.strategy == "fsdp" and training.fsdp.version == 1
    needs_gpu = bool(fsdp or (script and script.backend == "nccl"))
    yield flagged(
        f"torch {torch.version} is a CPU build; {count(len(visible), 'GPU')} would idle",
        certain=needs_gpu and not python.may_change,
        cause='The job would stop with "Torch not compiled with CUDA enabled", or train on the CPU.',
        fix=_reinstall(python, visible, gpus.cuda) + '\nTo use the CPU on purpose, set CUDA_VISIBLE_DEVICES="".',
        fault="environment",
    )


def _reinstall(python: PythonEnv, gpus: Sequence[Gpu], served: tuple[int, int] | None) -> str:
    """cu126 has sm_50 to sm_90, and cu128 and later have Blackwell [torch.cuda.PYTORCH_RELEASES_CODE_CC]."""
    capabilities = [gpu.capability for gpu in gpus if gpu.capability] or [(8, 0)]
    major = served[0] if served else 12
    if major < 12:
        flavour = "cu118"
    elif major > 12 and min(capabilities) >= (7, 5):
        flavour = "cu130"
    else:
        flavour = "cu128" if max(capabilities) >= (10, 0) else "cu126"
    return (
        f"Install a build that fits:\n  {python.pip()} --force-reinstall torch \\\n"
        f"    --index-url https://download.pytorch.org/whl/{flavour}"
    )
