"""Room in /dev/shm for NCCL and the data loaders."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from preflight.core.edits import AnyEdit, Edit, Variable
from preflight.core.findings import Finding, flagged, passed, unknown, unless_rehearsed, warned
from preflight.core.plugins import check
from preflight.core.text import GiB, MiB, count, size
from preflight.facts.cuda import CudaDriver
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.host import Host
from preflight.facts.job import Job
from preflight.facts.nccl import NcclLibrary, NcclSettings
from preflight.facts.node import SharedMemory
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.knowledge import versions

from ._gpus import DEVICES, judged_gpus, may_set, served_cuda, surely_uses_nccl, uses_nccl
from ._shm import PAGE, Layout

GROUPS = 3  # the communicators allowed for where a job may have several
ENOUGH = 512 * MiB  # for a job that isn't known
USUAL_RANKS = 8  # where neither they nor the GPUs were seen
USUAL_LENGTH = 2048
TOKEN_BYTES = 3 * 8  # ids, mask and labels
PICTURE_BYTES = 2 * MiB
MEDIA = ("image", "vision", "video", "audio")


class ShmNeed(NamedTuple):
    """What a job takes of /dev/shm, in bytes."""

    layout: Layout
    groups: int  # communicators
    loaders: int
    safe: int  # with this much, all is well
    least: int | None  # with less, NCCL cannot start; None where too little was seen to say


@check("shm")
def room_in_shm(
    shm: SharedMemory,
    host: Host,
    settings: NcclSettings,
    gpus: Gpus | None,
    library: NcclLibrary | None,
    cuda: CudaDriver | None,
    job: Job | None,
    training: Training | None,
    script: Script | None,
) -> Iterator[Finding]:
    """/dev/shm has room for NCCL and the data loaders."""
    if shm.writable and shm.free is None:
        yield passed("/dev/shm has no size limit")
        return
    own: tuple[Gpu, ...] = ()
    driver = None
    if gpus:
        own, _ = judged_gpus(gpus, job, script)
        driver = served_cuda(gpus, cuda)
    layout = Layout(
        library,
        settings,
        own,
        driver,
        ranks=_ranks(job, own),
        nodes=job.nnodes if job else 2,
        arm=host.architecture == "aarch64",
    )
    need = _need(layout, job, training, script, gpus_seen=gpus is not None)
    finding = _judge(shm, need, host, job, script)
    data = {"free": _free(shm), "total": shm.total, "needed": need.least or 0, "safe": need.safe}
    yield replace(finding, data=data)
    if _free(shm) < min(need.least or 0, need.loaders):  # a way round NCCL's need leaves the loaders'
        yield _too_little_for_loaders(shm, need, host)


def _ranks(job: Job | None, own: tuple[Gpu, ...]) -> int:
    """Count the ranks of this node that would use NCCL."""
    ranks = job.nproc_per_node if job else None
    one_task_of_many = job is not None and job.per_task  # which may see only its own GPU
    if own and not one_task_of_many:
        return len(own)
    return ranks or USUAL_RANKS


def _need(
    layout: Layout, job: Job | None, training: Training | None, script: Script | None, gpus_seen: bool
) -> ShmNeed:
    has_no_gpu = gpus_seen and not layout.gpus
    with_nccl = uses_nccl(job, script) and not has_no_gpu
    with_other_library = job and job.distributed and job.accelerator  # it may need as much: RCCL is built on NCCL
    groups = GROUPS if _may_have_several_groups(training) else 1
    nccl = groups * layout.most() if with_nccl or with_other_library else 0
    if job is None:
        return ShmNeed(layout=layout, groups=groups, loaders=0, safe=min(nccl, ENOUGH), least=None)

    loaders = _loader_bytes(training) * (job.nproc_per_node or 1)
    least = None
    all_seen = gpus_seen and layout.library is not None and job.nproc_per_node is not None
    if with_nccl and all_seen:
        least = layout._replace(nodes=job.min_nodes).least()
    return ShmNeed(layout=layout, groups=groups, loaders=loaders, safe=nccl + loaders, least=least)


def _may_have_several_groups(training: Training | None) -> bool:
    if training is None:
        return True
    return bool(training.deepspeed or training.unmodelled or "hybrid" in training.fsdp.sharding)


def _loader_bytes(training: Training | None) -> int:
    """Size one rank's batches in flight: those fetched ahead, the one in use, and the one being handed over."""
    if training is None or training.loader_workers <= 0:
        return 0
    sample = (training.seq_len or USUAL_LENGTH) * TOKEN_BYTES
    argument_names = " ".join(training.arguments)
    if any(word in argument_names for word in MEDIA):
        sample += PICTURE_BYTES
    batches = training.loader_workers * training.loader_prefetch + 2
    return batches * training.micro_batch * sample


def _judge(shm: SharedMemory, need: ShmNeed, host: Host, job: Job | None, script: Script | None) -> Finding:
    free = _free(shm)
    if free < PAGE and not need.least:
        return warned(
            _state(shm),
            cause="Python's multiprocessing keeps its locks there, so loader workers and a parallel map over the data "
            'would stop with "OSError". So would NCCL, where it needs the space.',
            fix=_more_room(shm, host, max(need.safe, PAGE)),
            fault="environment",
        )
    if free >= need.safe:
        return passed(_state(shm), notes=(f"Up to {size(need.safe)} may be needed.",))
    nccl_cannot_start = free < (need.least or 0)
    if free < need.loaders and not nccl_cannot_start:
        return _too_little_for_loaders(shm, need, host)
    if job and need.least is None:
        return unless_rehearsed(unknown(f"{_state(shm)}, and the ranks' need was not seen"))
    finding = _too_little_for_nccl(shm, need, host, job, script)
    return unless_rehearsed(finding, between_nodes=job is not None and job.nnodes > 1)


def _too_little_for_loaders(shm: SharedMemory, need: ShmNeed, host: Host) -> Finding:
    return warned(
        f"{_state(shm)}; the loaders may need {size(need.loaders)}",
        cause='Workers hand every batch over through /dev/shm, and would die of "Bus error" when it is full.',
        fix=["Load in the ranks themselves:", Edit("loader_workers", 0), *_more_room(shm, host, need.safe)],
        fault="environment",
    )


def _too_little_for_nccl(
    shm: SharedMemory, need: ShmNeed, host: Host, job: Job | None, script: Script | None
) -> Finding:
    least = need.least or 0
    cannot_start = _free(shm) < least
    amount = f"needs {size(least)} or more" if cannot_start else f"may need {size(need.safe)}"
    runs_as_seen = surely_uses_nccl(job, script) and not may_set(script, "NCCL_", DEVICES)
    siblings_may_have_started = job is not None and job.per_task
    detour = _without_shm(need, _free(shm)) if job else []
    return flagged(
        f"{_state(shm)}; NCCL {amount}",
        certain=cannot_start and runs_as_seen and not siblings_may_have_started,
        cause=_cause(need),
        fix=[*detour, *_more_room(shm, host, need.safe)],
        fault="environment",
        transient=(shm.total or 0) >= need.safe,
    )


def _free(shm: SharedMemory) -> int:
    if not shm.writable:
        return 0
    return shm.free or 0


def _state(shm: SharedMemory) -> str:
    if not shm.writable:
        return "/dev/shm is not writable"
    return f"/dev/shm has {size(_free(shm))} free"


def _cause(need: ShmNeed) -> str:
    layout = need.layout
    name = f"NCCL {versions.spell(layout.version)}" if layout.version else "NCCL"
    takes = f"{name} takes up to {size(layout.most())} for {count(layout.ranks, 'GPU')}"
    if layout.may_use_shm:
        takes += " that may lack P2P"
    if need.groups > 1:
        takes += ", in each process group"

    has_pool = versions.NCCL_HAS_PROXY_POOL.holds_for(layout.version)
    if has_pool and not versions.NCCL_RESERVES_SHM.holds_for(layout.version):
        crash = 'die of SIGBUS (exitcode -7), and their peers with "Connection reset by peer"'
    else:
        crash = 'stop with "Error while creating shared memory segment"'
    return f"{takes}. When it runs out, ranks {crash}."


def _without_shm(need: ShmNeed, free: int) -> list[str | AnyEdit]:
    """Offer sockets between the ranks, if what NCCL then takes would fit."""
    layout = need.layout
    settings = layout.settings._replace(values={**layout.settings.values, "NCCL_SHM_DISABLE": "1"})
    by_sockets = layout._replace(settings=settings).most()
    if not layout.may_use_shm or by_sockets > free:
        return []
    outlook = "works" if need.groups * by_sockets <= free else "may be enough"
    return [f"Without more room, this {outlook}, but is slower:", Variable("NCCL_SHM_DISABLE", 1)]


def _more_room(shm: SharedMemory, host: Host, safe: int) -> list[str]:
    """Say how to free /dev/shm, and how to enlarge it if that would not be enough."""
    total = shm.total or 0
    held = total - (shm.free or 0)
    large_enough = shm.writable and total >= safe
    steps = []
    if shm.leftovers > held / 2:
        steps.append(f"Files of other runs hold {size(shm.leftovers)}. Remove those that no job uses:")
        steps.append("  preflight clean")
    elif large_enough:
        steps.append(f"{size(held)} is held, by these files or by ranks that are still alive:")
        steps.append("  du -sh /dev/shm/*; preflight clean --dry-run")
    if not large_enough:
        steps += _enlarge(shm, host, gibibytes=max(math.ceil(2 * safe / GiB), 2))
    return steps


def _enlarge(shm: SharedMemory, host: Host, gibibytes: int) -> list[str]:
    if host.container == "kubernetes":
        return [
            "This is a Kubernetes pod. Mount a memory volume at /dev/shm:",
            f"  volumes: [{{name: shm, emptyDir: {{medium: Memory, sizeLimit: {gibibytes}Gi}}}}]",
            "  volumeMounts: [{name: shm, mountPath: /dev/shm}]",
        ]
    if host.container in ("docker", "podman", "other"):
        program = "podman" if host.container == "podman" else "docker"
        return [
            "Start the container with more, or ask its provider to:",
            f"  {program} run --shm-size={gibibytes}g ...",
        ]
    change = "enlarges it" if shm.writable else "makes it writable"
    return [f"An admin {change}, with no reboot:", f"  sudo mount -o remount,rw,size={gibibytes}G /dev/shm"]
