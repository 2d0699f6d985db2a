"""The faults that one GPU can have. A rule's summary completes "GPU 5: ..."."""

from typing import NamedTuple

from preflight.core.findings import Fault
from preflight.core.text import age, count, listing
from preflight.facts.gpus import Gpu, Gpus, Xids

HEAT, POWER_BRAKE, HARDWARE_SLOWDOWN = 0x60, 0x80, 0x8  # nvml.h; the other bits are normal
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


class FaultContext(NamedTuple):
    gpus: Gpus
    xids: Xids
    spot: bool  # there is no job
    uses_nccl: bool
    mps: bool = False  # the job may point itself to an MPS server


class GpuFault(NamedTuple):
    summary: str
    cause: str = ""
    fix: str = ""
    fatal: bool = False  # a job that uses this GPU cannot work
    owner: Fault = "node"
    transient: bool = False
    unread: bool = False  # the GPU could not be asked, so may be healthy


def first_fault(gpu: Gpu, context: FaultContext) -> GpuFault | None:
    """Find the gravest fault of a GPU."""
    for rule in RULES:
        if fault := rule(gpu, context):
            return fault
    return None


def unreachable(gpu: Gpu, context: FaultContext) -> GpuFault | None:
    if gpu.lost:
        return GpuFault(
            f"no answer ({gpu.error})",
            cause="It fell off the bus or needs a reset. CUDA can't use it, and NCCL, which asks every GPU of the "
            "node, may fail on the others too.",
            fix="An admin reads the kernel's log and reboots the node:\n  sudo dmesg | grep -i xid",
            fatal=True,
        )
    if gpu.error:
        return GpuFault(f"not read ({gpu.error})", unread=True)
    return None


def bad_memory(gpu: Gpu, context: FaultContext) -> GpuFault | None:
    if gpu.remap_failed:
        return GpuFault(
            "a memory row could not be remapped",
            fatal=context.spot,
            cause='Faulty memory is still in use: a rank can die at any step with "uncorrectable ECC error".',
            fix=f"An admin has the GPU replaced. The evidence:\n  nvidia-smi -q -d ROW_REMAPPER -i {gpu.index}",
        )
    if not gpu.ecc_errors:
        return None
    return GpuFault(
        count(gpu.ecc_errors, "uncorrected ECC error"),
        cause='They came since the driver was loaded. A rank can die with "uncorrectable ECC error".',
        fix=RESET.format(gpu.index),
    )


def logged_error(gpu: Gpu, context: FaultContext) -> GpuFault | None:
    for bus, xid, seconds in reversed(context.xids.events):
        recent = seconds is None or seconds < XID_MEMORY
        if bus == gpu.bus and xid in FATAL_XIDS and recent:
            when = "" if seconds is None else f", {age(seconds)} ago"
            return GpuFault(
                f"Xid {xid}{when}",
                cause=f"The kernel's log says: {FATAL_XIDS[xid]}. Unless it was reset since, ranks can hang or die.",
                fix=RESET.format(gpu.index),
            )
    return None


def compute_mode(gpu: Gpu, context: FaultContext) -> GpuFault | None:
    cause = 'The rank would stop with "CUDA-capable device(s) is/are busy or unavailable".'
    fix = f"An admin changes the mode with:\n  sudo nvidia-smi -c DEFAULT -i {gpu.index}"
    if gpu.compute_mode == PROHIBITED:
        return GpuFault("compute mode is Prohibited", fatal=not context.spot, cause=cause, fix=fix)
    may_be_shared = gpu.mps or context.mps
    if gpu.compute_mode == EXCLUSIVE and gpu.users and not may_be_shared and not context.spot:
        summary = f"in exclusive mode, and held by pid {listing(user.pid for user in gpu.users)}"
        return GpuFault(
            summary, cause=cause, fix=f"Wait with --wait 30m. {fix}", fatal=True, owner="environment", transient=True
        )
    return None


def partitioned(gpu: Gpu, context: FaultContext) -> GpuFault | None:
    fix = f"An admin turns MIG off with:\n  sudo nvidia-smi -mig 0 -i {gpu.index}"
    several_ranks = context.uses_nccl and not context.spot
    has_instance = gpu.instances or gpu.uuid.startswith("MIG-")
    if gpu.mig and not has_instance:
        cause = "CUDA offers such a GPU to nobody."
        return GpuFault("MIG is on, with no instance", fatal=several_ranks, cause=cause, fix=fix)
    if gpu.mig and several_ranks:
        cause = "A process sees one MIG instance, and NCCL is not supported between instances."
        return GpuFault("split by MIG", cause=cause, fix=f"Use one rank, or whole GPUs. {fix}", owner="environment")
    return None


def slowed(gpu: Gpu, context: FaultContext) -> GpuFault | None:
    events = gpu.slowdowns or 0
    if events & HEAT and gpu.temperature:
        reason = f"heat, at {gpu.temperature} C"
    elif events & HEAT:
        reason = "heat"
    elif events & POWER_BRAKE:
        reason = "the power brake"
    elif events & HARDWARE_SLOWDOWN:
        reason = "a hardware slowdown"
    else:
        return None
    return GpuFault(
        f"slowed by {reason}",
        cause="Its clock is cut, and every rank waits for the slowest.",
        fix=f"An admin checks its cooling and power:\n  nvidia-smi -q -d PERFORMANCE,TEMPERATURE -i {gpu.index}",
        transient=True,
    )


def links_down(gpu: Gpu, context: FaultContext) -> GpuFault | None:
    if gpu.nvlinks is None or gpu.mig or not context.uses_nccl:
        return None
    most = max(other.nvlinks or 0 for other in _alike(gpu, context))
    unbridged = not gpu.nvlinks and not any(word in gpu.name for word in ("SXM", "HBM"))  # a card needs no bridge
    if gpu.nvlinks >= most or unbridged:
        return None
    return GpuFault(
        f"{gpu.nvlinks} of {most} NVLinks are up",
        cause="Collectives run at the pace of the narrowest link, or fail.",
        fix=f"An admin looks at the links, then resets the GPU:\n  nvidia-smi nvlink -s -i {gpu.index}",
    )


def narrow_link(gpu: Gpu, context: FaultContext) -> GpuFault | None:
    """Find a PCIe link with too few lanes. Desktop boards split theirs, and clouds wire every T4 at x8: no fault."""
    is_desktop_card = gpu.ecc_errors is None or "RTX" in gpu.name
    if not gpu.pcie_width or not gpu.pcie_max_width or is_desktop_card:
        return None
    widest = max(other.pcie_width or 0 for other in _alike(gpu, context))
    narrower_than_others = gpu.pcie_width < widest
    at_most_a_quarter = 4 * gpu.pcie_width <= gpu.pcie_max_width
    if not narrower_than_others and not at_most_a_quarter:
        return None
    return GpuFault(
        f"its PCIe link is x{gpu.pcie_width}, not x{gpu.pcie_max_width}",
        cause="Loading, offload and collectives over PCIe slow down in proportion.",
        fix=f"An admin reseats the card or its riser:\n  sudo lspci -vv -s {gpu.bus} | grep Lnk",
    )


def _alike(gpu: Gpu, context: FaultContext) -> list[Gpu]:
    return [other for other in context.gpus.devices if other.name == gpu.name]


RULES = (unreachable, bad_memory, logged_error, compute_mode, partitioned, slowed, links_down, narrow_link)
