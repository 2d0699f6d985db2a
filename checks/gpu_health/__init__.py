"""A sick driver or GPU."""

from collections.abc import Iterable, Iterator

from preflight.core.edits import AnyEdit, Edit
from preflight.core.findings import Finding, Status, failed, flagged, passed, skipped, unknown
from preflight.core.plugins import check
from preflight.core.text import count
from preflight.facts.cuda import CudaDriver
from preflight.facts.gpus import Driver, Gpu, Gpus, Xids
from preflight.facts.host import Host
from preflight.facts.job import Job
from preflight.facts.python import Torch
from preflight.facts.request import Options
from preflight.facts.script import Script

from .._gpus import DEVICES, judged_gpus, named, not_read, surely_uses_nccl, uses_gpus, uses_nccl
from ._driver import FABRIC_COMPLETE, broken_driver, cuda_start, no_driver
from ._faults import FaultContext, GpuFault, first_fault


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
    accelerator = job.accelerator if job else driver.gpus.other
    torch_lacks_cuda = job and torch and not torch.cuda
    if accelerator:
        yield not_read(accelerator)
    elif not uses_gpus(job, script) or torch_lacks_cuda:
        yield skipped("the job uses no NVIDIA GPU")
    elif driver.problem:
        yield broken_driver(driver, cuda, needs_nvml=surely_uses_nccl(job, script))
    elif driver.gpus.devices:
        yield from _judge_devices(driver.gpus, cuda, xids, job, script)
    elif driver.cards:
        yield no_driver(driver)
    else:
        yield skipped("there is no NVIDIA GPU")


@check("gpu-health")
def expected_driver(driver: Driver, options: Options, host: Host | None) -> Iterator[Finding]:
    """The driver is the one that --expect-driver names."""
    wanted = options.expect_driver
    found = driver.gpus.driver
    given_no_gpu = not found and host is not None and host.gpu_share is not None  # so it gets no driver either
    if not wanted or driver.problem or driver.gpus.other or given_no_gpu:
        return
    wanted_parts = wanted.rstrip(".").split(".")  # "550" stands for each 550.x
    if found and found.split(".")[: len(wanted_parts)] == wanted_parts:
        return
    yield failed(
        f"the driver is {found or 'missing'}, not {wanted}",
        fix=f"An admin installs driver {wanted} and reboots the node.",
        fault="node",
        data={"driver": found, "expected": wanted},
    )


def _judge_devices(
    gpus: Gpus, cuda: CudaDriver | None, xids: Xids | None, job: Job | None, script: Script | None
) -> Iterator[Finding]:
    own, sure = judged_gpus(gpus, job, script)
    own_indices = {gpu.index for gpu in own}
    others = [gpu for gpu in gpus.devices if gpu.index not in own_indices]
    context = FaultContext(
        gpus,
        xids or Xids(),
        spot=job is None,
        uses_nccl=uses_nccl(job, script),
        mps=script is not None and "CUDA_MPS_PIPE_DIRECTORY" in script.environment,
    )

    problems = list(_faults(own, context, job, sure=sure))
    problems += _faults([gpu for gpu in others if gpu.lost], context)  # NCCL asks every GPU of the node
    if not any(finding.status is Status.FAIL for finding in problems):
        tried = gpus.visible({DEVICES: cuda.device}) if cuda else ()
        problems += cuda_start(own, cuda, sure=sure and set(tried) <= set(own))
    if problems:
        yield from problems
        return
    if not own:
        yield skipped("the job sees no GPU")
        return

    notes = [f"Not this job's: {finding.summary}" for finding in _faults(others, context)]
    if not xids:
        notes.append("The kernel's log was not readable, so past Xid errors were not seen.")
    odd = [gpu for gpu in own if gpu.fabric_state == FABRIC_COMPLETE and gpu.fabric_status]
    if odd:
        notes.append(f"The fabric of {named(odd)} is complete with an error status, as on some working nodes.")
    yield passed(f"driver {gpus.driver} reports no fault on {count(len(own), 'GPU')}", notes=tuple(notes))


def _faults(
    gpus: Iterable[Gpu], context: FaultContext, job: Job | None = None, *, sure: bool = False
) -> Iterator[Finding]:
    """Yield each GPU's first fault; GPUs with the same one share a finding.

    Only GPUs that are `sure` to matter can fail. A `job` is also told how to avoid them.
    """
    faults: dict[str, GpuFault] = {}
    sick: dict[str, list[Gpu]] = {}
    for gpu in gpus:
        if fault := first_fault(gpu, context):
            faults.setdefault(fault.summary, fault)
            sick.setdefault(fault.summary, []).append(gpu)

    for summary, fault in faults.items():
        members = sick[summary]
        headline = f"{named(members)}: {summary}"
        data = {"gpus": [gpu.index for gpu in members]}
        if fault.unread:
            yield unknown(headline, data=data)
            continue
        yield flagged(
            headline,
            certain=sure and fault.fatal,
            cause=fault.cause,
            fix=_with_detour(fault.fix, context, job),
            fault=fault.owner,
            transient=fault.transient,
            data=data,
        )


def _with_detour(fix: str, context: FaultContext, job: Job | None) -> list[str | AnyEdit]:
    """Lead a fix with what the user can do without an admin: take other GPUs, or another node."""
    devices = context.gpus.devices
    if job is None or len(devices) == 1:
        return [fix]
    spare = [gpu for gpu in devices if not gpu.users and not first_fault(gpu, context)]
    chosen = spare[: job.nproc_per_node]
    numbers_are_shifted = any(gpu.lost for gpu in devices)  # CUDA does not count a lost GPU
    if len(chosen) != job.nproc_per_node or numbers_are_shifted:
        return [f"Run on another node. {fix}"]
    return ["Use other GPUs:", Edit("devices", ",".join(str(gpu.index) for gpu in chosen)), fix]
