"""The faults of the driver as a whole: of NVML, of CUDA's start, and of the NVSwitch fabric."""

from collections.abc import Iterator

from preflight.core.findings import Finding, flagged, unknown, warned
from preflight.core.text import count
from preflight.facts.cuda import CudaDriver
from preflight.facts.gpus import MISMATCH, NOT_LOADED, NVML_UNKNOWN, Driver, Gpu

from .._gpus import named

NOT_READY, CUDA_UNKNOWN = 802, 999  # cuda.h
NOT_THE_NODES = {None, 0, 34, 35, 100, 101, 803, 804}  # cuda-stack and gpu-count judge these
FABRIC_NOT_STARTED, FABRIC_STARTING, FABRIC_COMPLETE = 1, 2, 3
RELOAD = "An admin reboots the node, or reloads the driver while no GPU is in use:\n  sudo {}"
RELOAD_ALL = RELOAD.format("rmmod nvidia_uvm nvidia_drm nvidia_modeset nvidia; sudo modprobe nvidia")


def broken_driver(driver: Driver, cuda: CudaDriver | None, needs_nvml: bool) -> Finding:
    """Judge a driver whose NVML does not start. One GPU can train without NVML, but NCCL needs it."""
    cuda_works = cuda is not None and cuda.error == 0
    cuda_fails = cuda is None or bool(cuda.error)
    if driver.hung:
        return warned(
            str(driver.problem),
            cause="A hung driver blocks every rank at its first CUDA call. A healthy one can be this slow only "
            "while persistence mode is off.",
            fix="If this hangs too, an admin reboots the node; if it is only slow, raise --timeout:\n"
            "  timeout 60 nvidia-smi",
            fault="node",
        )
    if driver.code == MISMATCH:
        return flagged(
            "the driver's library and kernel module differ",
            certain=cuda_fails or needs_nvml,
            cause='The driver was upgraded while in use. The job would stop with "Driver/library version mismatch" '
            "or CUDA error 803 or 804.",
            fix=RELOAD_ALL,
            fault="node",
        )
    if driver.code == NOT_LOADED and not cuda_works:
        return flagged(
            f"the driver is not loaded for {count(driver.cards, 'NVIDIA GPU')}",
            certain=cuda_fails,
            cause="CUDA would find no device. Often the module wasn't rebuilt for a new kernel.",
            fix="An admin builds and loads it:\n  sudo dkms autoinstall && sudo modprobe nvidia",
            fault="node",
        )
    if driver.code == NVML_UNKNOWN:
        return flagged(
            str(driver.problem),
            certain=cuda_fails or needs_nvml,
            cause="A container loses its GPUs in this way when the host's systemd reloads.",
            fix="Restart the container. On a bare host, an admin reboots the node.",
            fault="environment",
        )
    if cuda_works and not needs_nvml:
        return unknown(str(driver.problem))
    return warned(
        str(driver.problem),
        cause="NCCL needs NVML. It may be missing, be the toolkit's stub, or have no access to /dev/nvidia*.",
        fix="Take any stubs folder out of LD_LIBRARY_PATH. Start a container with:\n"
        "  docker run -e NVIDIA_DRIVER_CAPABILITIES=compute,utility ...",
        fault="environment",
    )


def no_driver(driver: Driver) -> Finding:
    return warned(
        f"{count(driver.cards, 'NVIDIA GPU')} on the PCI bus, but no driver here",
        cause="CUDA finds no device, so a job fails or runs on the CPU.",
        fix="On a bare host, an admin installs NVIDIA's driver. Start a container with:\n  docker run --gpus all ...",
        fault="environment",
    )


def cuda_start(gpus: tuple[Gpu, ...], cuda: CudaDriver | None, sure: bool) -> Iterator[Finding]:
    """Judge how CUDA started. `sure` means that it was tried on a GPU which the job will use."""
    error = cuda.error if cuda else None
    waiting = [gpu for gpu in gpus if gpu.fabric_state in (FABRIC_NOT_STARTED, FABRIC_STARTING)]
    if error == NOT_READY or waiting:  # only cuInit's own word is certain
        starting = any(gpu.fabric_state == FABRIC_STARTING for gpu in gpus)
        summary = "the NVSwitch fabric is not ready"
        if waiting:
            summary += f" for {named(waiting)}"
        yield flagged(
            summary,
            certain=error == NOT_READY and not starting,
            cause='Ranks would stop with CUDA error 802, "system not yet initialized", though nvidia-smi works. '
            "Fabric Manager must run on the host, in exactly the driver's version.",
            fix="An admin runs, on the host:\n  sudo systemctl restart nvidia-fabricmanager",
            fault="node",
            transient=starting,
        )
    elif error not in NOT_THE_NODES:
        yield flagged(
            f"CUDA can't start: cuInit gives error {error}",
            certain=sure and error == CUDA_UNKNOWN,
            cause="The job would find no GPU, though nvidia-smi works. Often nvidia_uvm is broken, as after a suspend.",
            fix=RELOAD.format("rmmod nvidia_uvm && sudo modprobe nvidia_uvm"),
            fault="node",
        )
    elif gpus and cuda and cuda.version and error is None:
        yield unknown("CUDA did not start in time", fix="raise --timeout")
