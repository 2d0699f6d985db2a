"""The faults that one GPU can have. A rule's summary completes "GPU 5: ..."."""

from typing import NamedTuple

from preflight.core.findings import Finding, failed, flagged, unknown, warned
from preflight.core.text import age, count, listing
from preflight.facts.gpus import Gpu, Gpus, Xids

SLOWDOWNS = {0x60: "heat", 0x80: "the power brake", 0x8: "a hardware slowdown"}  # nvml.h; the other bits are normal
PROHIBITED, EXCLUSIVE = 2, 3
# Those that need a reset or a repair; most others are an application's own [NVIDIA's Xid catalog].
FATAL_XIDS = {
    48: "a double-bit ECC error",
    64: "a failed row remap",
    74: "an NVLink error",
    79: "it fell off the bus",
    95: "an uncontained ECC error",
    119: "its firmware timed out",
    120: "a firmware error",
    140: "an unrecovered ECC error",
}
XID_MEMORY = 24 * 3600  # a reset leaves no line in the log, so older errors are taken as mended
RESET = "An admin resets the GPU when it is idle, and replaces it if this returns:\n  sudo nvidia-smi --gpu-reset -i {}"


class Scene(NamedTuple):
    gpus: Gpus
    xids: Xids
    spot: bool  # there is no job
    talking: bool  # ranks will talk through NCCL
    mps: bool = False  # the job may point itself to an MPS server


def unreachable(gpu: Gpu, scene: Scene) -> Finding | None:
    if gpu.lost:
        return failed(
            f"no answer ({gpu.error})",
            cause="It fell off the bus or needs a reset. CUDA can't use it, and NCCL, which asks every GPU of the "
            "node, may fail on the others too.",
            fix="An admin reads the kernel's log and reboots the node:\n  sudo dmesg | grep -i xid",
            fault="node",
        )
    return unknown(f"not read ({gpu.error})") if gpu.error else None


def bad_memory(gpu: Gpu, scene: Scene) -> Finding | None:
    if gpu.remap_failed:
        return flagged(
            "a memory row could not be remapped",
            certain=scene.spot,
            cause='Faulty memory is still in use: a rank can die at any step with "uncorrectable ECC error".',
            fix=f"An admin has the GPU replaced. The evidence:\n  nvidia-smi -q -d ROW_REMAPPER -i {gpu.index}",
            fault="node",
        )
    if not gpu.ecc_errors:
        return None
    return warned(
        count(gpu.ecc_errors, "uncorrected ECC error"),
        cause='They came since the driver was loaded. A rank can die with "uncorrectable ECC error".',
        fix=RESET.format(gpu.index),
        fault="node",
    )


def logged_error(gpu: Gpu, scene: Scene) -> Finding | None:
    for bus, xid, seconds in reversed(scene.xids.events):
        if bus == gpu.bus and xid in FATAL_XIDS and (seconds or 0) < XID_MEMORY:
            return warned(
                f"Xid {xid}" + (f", {age(seconds)} ago" if seconds is not None else ""),
                cause=f"The kernel's log says: {FATAL_XIDS[xid]}. Unless it was reset since, ranks can hang or die.",
                fix=RESET.format(gpu.index),
                fault="node",
            )
    return None


def compute_mode(gpu: Gpu, scene: Scene) -> Finding | None:
    cause = 'The rank would stop with "CUDA-capable device(s) is/are busy or unavailable".'
    fix = f"An admin changes the mode with:\n  sudo nvidia-smi -c DEFAULT -i {gpu.index}"
    if gpu.compute_mode == PROHIBITED:
        return flagged("compute mode is Prohibited", certain=not scene.spot, cause=cause, fix=fix, fault="node")
    if gpu.compute_mode == EXCLUSIVE and gpu.users and not (gpu.mps or scene.mps or scene.spot):
        summary = f"in exclusive mode, and held by pid {listing(user.pid for user in gpu.users)}"
        return failed(summary, cause=cause, fix=f"Wait with --wait 30m. {fix}", fault="environment", transient=True)
    return None


def partitioned(gpu: Gpu, scene: Scene) -> Finding | None:
    fix = f"An admin turns MIG off with:\n  sudo nvidia-smi -mig 0 -i {gpu.index}"
    several = scene.talking and not scene.spot
    if gpu.mig and not gpu.instances and not gpu.uuid.startswith("MIG-"):
        cause = "CUDA offers such a GPU to nobody."
        return flagged("MIG is on, with no instance", certain=several, cause=cause, fix=fix, fault="node")
    if gpu.mig and several:
        cause = "A process sees one MIG instance, and NCCL is not supported between instances."
        return warned("split by MIG", cause=cause, fix=f"Use one rank, or whole GPUs. {fix}", fault="environment")
    return None


def slowed(gpu: Gpu, scene: Scene) -> Finding | None:
    reason = next((words for bits, words in SLOWDOWNS.items() if (gpu.slowdowns or 0) & bits), None)
    if reason is None:
        return None
    return warned(
        f"slowed by {reason}" + (f", at {gpu.temperature} C" if reason == "heat" and gpu.temperature else ""),
        cause="Its clock is cut, and every rank waits for the slowest.",
        fix=f"An admin checks its cooling and power:\n  nvidia-smi -q -d PERFORMANCE,TEMPERATURE -i {gpu.index}",
        fault="node",
        transient=True,
    )


def links_down(gpu: Gpu, scene: Scene) -> Finding | None:
    most = max(other.nvlinks or 0 for other in _alike(gpu, scene))
    unbridged = not gpu.nvlinks and not any(word in gpu.name for word in ("SXM", "HBM"))  # a card needs no bridge
    if gpu.nvlinks is None or gpu.nvlinks >= most or unbridged or gpu.mig or not scene.talking:
        return None
    return warned(
        f"{gpu.nvlinks} of {most} NVLinks are up",
        cause="Collectives run at the pace of the narrowest link, or fail.",
        fix=f"An admin looks at the links, then resets the GPU:\n  nvidia-smi nvlink -s -i {gpu.index}",
        fault="node",
    )


def narrow_link(gpu: Gpu, scene: Scene) -> Finding | None:
    """Desktop boards split their lanes, and clouds wire every T4 at x8, so neither is a fault."""
    if not gpu.pcie_width or not gpu.pcie_max_width or gpu.ecc_errors is None or "RTX" in gpu.name:
        return None
    widest = max(other.pcie_width or 0 for other in _alike(gpu, scene))
    if gpu.pcie_width >= widest and 4 * gpu.pcie_width > gpu.pcie_max_width:
        return None
    return warned(
        f"its PCIe link is x{gpu.pcie_width}, not x{gpu.pcie_max_width}",
        cause="Loading, offload and collectives over PCIe slow down in proportion.",
        fix=f"An admin reseats the card or its riser:\n  sudo lspci -vv -s {gpu.bus} | grep Lnk",
        fault="node",
    )


def _alike(gpu: Gpu, scene: Scene) -> list[Gpu]:
    return [other for other in scene.gpus.devices if other.name == gpu.name]


RULES = (unreachable, bad_memory, logged_error, compute_mode, partitioned, slowed, links_down, narrow_link)
