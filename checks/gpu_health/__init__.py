"""A sick driver or GPU."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from preflight.core.findings import Finding, Status, failed, flagged, passed, skipped, unknown, warned
from preflight.core.plugins import check
from preflight.core.text import count
from preflight.facts.cuda import CudaDriver
from preflight.facts.gpus import MISMATCH, NOT_LOADED, NVML_UNKNOWN, Driver, Gpu, Xids
from preflight.facts.host import Host
from preflight.facts.job import Job
from preflight.facts.python import Torch
from preflight.facts.request import Options
from preflight.facts.script import Script

from .._gpus import judged_gpus, named, not_read, surely_uses_nccl, uses_gpus, uses_nccl
from ._faults import RULES, Scene

NOT_READY, CUDA_UNKNOWN = 802, 999  # cuda.h
NOT_THE_NODES = {None, 0, 34, 35, 100, 101, 803, 804}  # cuda-stack and gpu-count judge these
FABRIC_NOT_STARTED, FABRIC_STARTING, FABRIC_COMPLETE = 1, 2, 3
RELOAD = "An admin reboots the node, or reloads the driver while no GPU is in use:\n  sudo {}"
RELOAD_ALL = RELOAD.format("rmmod nvidia_uvm nvidia_drm nvidia_modeset nvidia; sudo modprobe nvidia")


@check("gpu-health")
def healthy_gpus(
    driver: Driver,
    cuda: CudaDriver | None,
    xids: Xids | None,
    torch: Torch | None,
    job: Job | None,
    script: Script | None,
) -> Iterator[Finding]:
    """The driver answers, and the job's GPUs have no faults."""
    if accelerator := job.accelerator if job else driver.gpus.other:
        yield not_read(accelerator)
    elif not uses_gpus(job, script) or (job and torch and not torch.cuda):
        yield skipped("the job uses no NVIDIA GPU")
    elif driver.problem:
        yield _broken_driver(driver, cuda, needs_nvml=surely_uses_nccl(job, script))
    elif not driver.gpus.devices:
        yield _no_driver(driver) if driver.cards else skipped("there is no NVIDIA GPU")
    else:
        own, sure = judged_gpus(driver.gpus, job, script)
        mps = bool(script and "CUDA_MPS_PIPE_DIRECTORY" in script.environment)
        scene = Scene(driver.gpus, xids or Xids(), spot=job is None, talking=uses_nccl(job, script), mps=mps)
        problems = [_weighed(finding, sure) for finding in _faults(own, scene, job)]
        others = [gpu for gpu in driver.gpus.devices if gpu.index not in {each.index for each in own}]
        problems += [_weighed(finding, False) for finding in _faults([gpu for gpu in others if gpu.lost], scene, None)]
        if not any(finding.status is Status.FAIL for finding in problems):
            tried = driver.gpus.visible({"CUDA_VISIBLE_DEVICES": cuda.device}) if cuda else ()
            problems += _cuda_start(own, cuda, sure and set(tried) <= set(own))
        notes = [f"Not this job's: {finding.summary}" for finding in _faults(others, scene, None)]
        notes += [] if xids else ["The kernel's log was not readable, so past Xid errors were not seen."]
        if odd := [gpu for gpu in own if gpu.fabric_state == FABRIC_COMPLETE and gpu.fabric_status]:
            notes.append(f"The fabric of {named(odd)} is complete with an error status, as on some working nodes.")
        summary = f"driver {driver.gpus.driver} reports no fault on {count(len(own), 'GPU')}"
        yield from problems or [passed(summary, notes=tuple(notes)) if own else skipped("the job sees no GPU")]


@check("gpu-health")
def expected_driver(driver: Driver, options: Options, host: Host | None) -> Iterator[Finding]:
    """The driver is the one that --expect-driver names."""
    wanted, found = options.expect_driver, driver.gpus.driver
    given_no_gpu = not found and host is not None and host.gpu_share is not None  # so it gets no driver either
    if driver.gpus.other or given_no_gpu:
        return
    if wanted and not driver.problem and not f"{found}.".startswith(f"{wanted.rstrip('.')}."):
        yield failed(
            f"the driver is {found or 'missing'}, not {wanted}",
            fix=f"An admin installs driver {wanted} and reboots the node.",
            fault="node",
            data={"driver": found, "expected": wanted},
        )


def _faults(gpus: Iterable[Gpu], scene: Scene, job: Job | None) -> Iterator[Finding]:
    """Each GPU's first fault. GPUs with the same one share a finding."""
    sick: dict[str, list[tuple[Gpu, Finding]]] = {}
    for gpu in gpus:
        if fault := next(filter(None, (rule(gpu, scene) for rule in RULES)), None):
            sick.setdefault(fault.summary, []).append((gpu, fault))
    detour = _detour({gpu.index for group in sick.values() for gpu, _ in group}, scene, job) if job and sick else ""
    for group in sick.values():
        members, fault = [gpu for gpu, _ in group], group[0][1]
        fix = detour + fault.fix if fault.fix else ""
        data = {"gpus": [gpu.index for gpu in members]}
        yield replace(fault, summary=f"{named(members)}: {fault.summary}", fix=fix, data=data)


def _detour(sick: set[int], scene: Scene, job: Job) -> str:
    """Other GPUs, where the node has enough that are idle. A lost GPU shifts CUDA's numbers, and UUIDs don't."""
    spare = [gpu for gpu in scene.gpus.devices if gpu.index not in sick and not gpu.users]
    spare = [gpu for gpu in spare if not any(rule(gpu, scene) for rule in RULES)][: job.nproc_per_node]
    if len(spare) != job.nproc_per_node or any(gpu.lost for gpu in scene.gpus.devices):
        return "Run on another node. " if len(scene.gpus.devices) > 1 else ""
    return f"Use other GPUs:\n  {job.launcher.with_devices(','.join(str(gpu.index) for gpu in spare))}\n"


def _weighed(finding: Finding, sure: bool) -> Finding:
    return replace(finding, status=Status.WARN) if finding.status is Status.FAIL and not sure else finding


def _broken_driver(driver: Driver, cuda: CudaDriver | None, needs_nvml: bool) -> Finding:
    """One GPU can train without NVML, but NCCL needs it."""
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
        "  -e NVIDIA_DRIVER_CAPABILITIES=compute,utility",
        fault="environment",
    )


def _no_driver(driver: Driver) -> Finding:
    return warned(
        f"{count(driver.cards, 'NVIDIA GPU')} on the PCI bus, but no driver here",
        cause="CUDA finds no device, so a job fails or runs on the CPU.",
        fix="On a bare host, an admin installs NVIDIA's driver. Start a container with:\n  docker run --gpus all ...",
        fault="environment",
    )


def _cuda_start(gpus: tuple[Gpu, ...], cuda: CudaDriver | None, sure: bool) -> Iterator[Finding]:
    error = cuda.error if cuda else None
    waiting = [gpu for gpu in gpus if gpu.fabric_state in (FABRIC_NOT_STARTED, FABRIC_STARTING)]
    if error == NOT_READY or waiting:  # only cuInit's own word is certain
        starting = any(gpu.fabric_state == FABRIC_STARTING for gpu in gpus)
        yield flagged(
            "the NVSwitch fabric is not ready" + (f" for {named(waiting)}" if waiting else ""),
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
