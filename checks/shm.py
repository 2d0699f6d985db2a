"""Room in /dev/shm for NCCL and the data loaders."""

from collections.abc import Iterator
from dataclasses import replace

from preflight.core.findings import Finding, flagged, passed, unknown, unless_rehearsed, warned
from preflight.core.plugins import check
from preflight.core.text import GiB, MiB, count, dotted, size
from preflight.facts.cuda import CudaDriver
from preflight.facts.gpus import Gpus
from preflight.facts.host import Host
from preflight.facts.job import Job
from preflight.facts.nccl import NcclLibrary, NcclSettings
from preflight.facts.node import SharedMemory
from preflight.facts.script import Script
from preflight.facts.training import Training

from ._gpus import DEVICES, judged_gpus, may_set, served_cuda, surely_uses_nccl, uses_nccl
from ._shm import NEWEST_READ, PAGE, SIGBUS, Layout

GROUPS = 3  # the communicators allowed for where a job may have several
ENOUGH = 512 * MiB  # for a job that isn't known
TOKEN_BYTES = 3 * 8  # ids, mask and labels
PICTURE_BYTES = 2 * MiB
MEDIA = ("image", "vision", "video", "audio")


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
    free = (shm.free or 0) if shm.writable else 0
    state = f"/dev/shm has {size(free)} free" if shm.writable else "/dev/shm is not writable"
    own = judged_gpus(gpus, job, script)[0] if gpus else ()
    ranks = job.nproc_per_node if job else None
    # With no library in sight, the release that takes the most stands in for it.
    layout = Layout(
        library or NcclLibrary(version=(*NEWEST_READ, 0)),
        settings,
        own,
        served_cuda(gpus, cuda) if gpus else None,
        ranks=(ranks if job and job.per_task else len(own)) or ranks or 8,
        nodes=job.nnodes if job else 2,
        arm=host.architecture == "aarch64",
    )
    talks = uses_nccl(job, script) and bool(own or gpus is None)
    other_library = bool(
        job and job.distributed and job.accelerator
    )  # it may need as much as NCCL, on which RCCL is built
    groups = GROUPS if _several_groups(training) else 1
    nccl = groups * layout.most() if talks or other_library else 0
    loaders = _loaders(training) * (ranks or 1) if training else 0
    safe = nccl + loaders if job else min(nccl, ENOUGH)
    seen = talks and library is not None and gpus is not None and ranks is not None
    least = layout._replace(nodes=job.min_nodes).least() if seen and job else 0
    data = {"free": free, "total": shm.total, "needed": least, "safe": safe}
    if free < PAGE and not least:
        yield warned(
            state,
            cause="Python's multiprocessing keeps its locks there, so loader workers and a parallel map over the data "
            'would stop with "OSError". So would NCCL, where it needs the space.',
            fix=_more_room(shm, host, max(safe, PAGE)),
            fault="environment",
            data=data,
        )
    elif free >= safe:
        yield passed(state, data=data, notes=(f"Up to {size(safe)} may be needed.",))
    elif free < loaders:
        yield warned(
            f"{state}; the loaders may need {size(loaders)}",
            cause='Workers hand every batch over through /dev/shm, and would die of "Bus error" when it is full.',
            fix=f"Load in the ranks themselves:\n  --dataloader_num_workers 0\n{_more_room(shm, host, safe)}",
            fault="environment",
            data=data,
        )
    elif job and not seen:
        yield unless_rehearsed(unknown(f"{state}, and the ranks' need was not seen", data=data))
    else:
        need = f"needs {size(least)} or more" if free < least else f"may need {size(safe)}"
        as_seen = surely_uses_nccl(job, script) and not may_set(script, "NCCL_", DEVICES)
        finding = flagged(
            f"{state}; NCCL {need}",
            certain=free < least and as_seen and not (job and job.per_task),
            cause=_cause(layout, library, groups),
            fix=(_without_shm(layout, free, groups) if job else "") + _more_room(shm, host, safe),
            fault="environment",
            data=data,
            transient=(shm.total or 0) >= safe,
        )
        yield unless_rehearsed(finding, between_nodes=bool(job and job.nnodes > 1))


def _several_groups(training: Training | None) -> bool:
    return not training or bool(training.deepspeed or training.unmodelled or "hybrid" in training.fsdp.sharding)


def _loaders(training: Training) -> int:
    """One rank's batches in flight: those fetched ahead, the one in use, and the one being handed over."""
    media = any(word in name for name in training.arguments for word in MEDIA)
    sample = (training.seq_len or 2048) * TOKEN_BYTES + (PICTURE_BYTES if media else 0)
    batches = training.loader_workers * training.loader_prefetch + 2 if training.loader_workers > 0 else 0
    return batches * training.micro_batch * sample


def _cause(layout: Layout, library: NcclLibrary | None, groups: int) -> str:
    silent = library and SIGBUS[0] <= library.version < SIGBUS[1]
    crash = (
        'die of SIGBUS (exitcode -7), and their peers with "Connection reset by peer"'
        if silent
        else 'stop with "Error while creating shared memory segment"'
    )
    name = f"NCCL {dotted(library.version)}" if library else "NCCL"
    links = " that may lack P2P" if layout.may_use_shm else ""
    return (
        f"{name} takes up to {size(layout.most())} for {count(layout.ranks, 'GPU')}{links}"
        f"{', in each process group' if groups > 1 else ''}. When it runs out, ranks {crash}."
    )


def _without_shm(layout: Layout, free: int, groups: int) -> str:
    settings = replace(layout.settings, values={**layout.settings.values, "NCCL_SHM_DISABLE": "1"})
    by_sockets = layout._replace(settings=settings).most()
    if not layout.may_use_shm or by_sockets > free:
        return ""
    outlook = "works" if groups * by_sockets <= free else "may be enough"
    return f"Without more room, this {outlook}, but is slower:\n  export NCCL_SHM_DISABLE=1\n"


def _more_room(shm: SharedMemory, host: Host, safe: int) -> str:
    gibibytes = max(-(-2 * safe // GiB), 2)
    total, free = shm.total or 0, shm.free or 0
    fix = ""
    if shm.leftovers > (total - free) / 2:
        fix = f"Files of other runs hold {size(shm.leftovers)}. Remove those that no job uses:\n"
        fix += "  preflight clean\n"
    elif shm.writable and total >= safe:
        fix = f"{size(total - free)} is held, by these files or by ranks that are still alive:\n"
        fix += "  du -sh /dev/shm/*; preflight clean --dry-run\n"
    if shm.writable and total >= safe:
        return fix.rstrip()
    if host.container == "kubernetes":
        return (
            f"{fix}This is a Kubernetes pod. Mount a memory volume at /dev/shm:\n"
            f"  volumes: [{{name: shm, emptyDir: {{medium: Memory, sizeLimit: {gibibytes}Gi}}}}]\n"
            "  volumeMounts: [{name: shm, mountPath: /dev/shm}]"
        )
    if host.container in ("docker", "podman", "other"):
        program = "podman" if host.container == "podman" else "docker"
        return (
            f"{fix}Start the container with more, or ask its provider to:\n  {program} run --shm-size={gibibytes}g ..."
        )
    change = "enlarges it" if shm.writable else "makes it writable"
    return f"{fix}An admin {change}, with no reboot:\n  sudo mount -o remount,rw,size={gibibytes}G /dev/shm"
