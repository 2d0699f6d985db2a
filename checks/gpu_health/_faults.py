"""The faults that one GPU can have. A rule's summary completes "GPU 5: ..."."""

import re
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
    **dict.fromkeys(range(144, 151), "a fatal NVLink error"),
    154: "the driver asks for a reset or a reboot",
}
RECOVERY_XID = 154
XID_MEMORY = 24 * 3600  # a reset leaves no line in the log, so older errors are taken as mended
RESET = "An admin resets the GPU when it is idle, and replaces it if this returns:\n  sudo nvidia-smi --gpu-reset -i {}"
REBOOT = "An admin drains the node and reboots it. The evidence:\n  nvidia-smi -q -i {} | grep 'Recovery Action'"
# nvmlDeviceGpuRecoveryAction_t: what is asked for, its fix, and whether the GPU is unfit for work until then.
RECOVERY_ACTIONS = {
    1: ("a reset", RESET, True),
    2: ("a reboot of the node", REBOOT, True),
    3: ("an end to its peer-to-peer traffic", RESET, False),
    4: ("a reset once its work has ended", RESET, False),
    6: ("a reset of its bus", REBOOT, True),
    7: ("a reboot of the system", REBOOT, True),
}
# A board's GPUs are wired together. A card, as in "H100 PCIe" or "H200 NVL", has links only with a bridge.
BOARD = r"SXM|HBM|\bG?[BH]\d{2,3}\b"
CARD = r"(?i)PCIe|\bNVL\b"
LINKS_ON_A_BOARD = {r"A100-SXM": 12, r"\b(H100|H200|G?B200|G?B300)\b": 18}
WHOLE_BOARD = 4  # GPUs; a virtual machine with fewer may be cut off from the rest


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
    """Find the gravest fault of a GPU: the first fatal one, or else the first."""
    faults = [fault for rule in RULES if (fault := rule(gpu, context))]
    return max(faults, key=lambda fault: fault.fatal, default=None)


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


def awaits_recovery(gpu: Gpu, context: FaultContext) -> GpuFault | None:
    if not gpu.recovery_action:
        return None
    unlisted = (f"recovery action {gpu.recovery_action}", REBOOT, False)
    action, fix, unfit = RECOVERY_ACTIONS.get(gpu.recovery_action, unlisted)
    return GpuFault(
        f"the driver asks for {action}",
        cause="It has met a fault that it can't mend while running. Until then, ranks can fail to start, hang or die.",
        fix=fix.format(gpu.index),
        fatal=unfit and context.spot,
    )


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
        withdrawn = xid == RECOVERY_XID and gpu.recovery_action == 0
        if bus == gpu.bus and xid in FATAL_XIDS and recent and not withdrawn:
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
    alike = _alike(gpu, context)
    on_a_board = re.search(BOARD, gpu.name) and not re.search(CARD, gpu.name)
    if not on_a_board and not gpu.nvlinks:  # a card needs no bridge
        return None
    most = max(other.nvlinks or 0 for other in alike)
    if on_a_board and len(alike) >= WHOLE_BOARD:  # a dead switch takes as many links from every GPU
        most = max(most, _links_by_design(gpu))
    if gpu.nvlinks < most:
        summary = f"{gpu.nvlinks} of {most} NVLinks are up"
    elif not gpu.nvlinks and len(alike) > 1:
        summary = "no NVLink is up"
    else:
        return None
    return GpuFault(
        summary,
        cause="Collectives run at the pace of the narrowest link, or fail.",
        fix=f"An admin looks at the links, then resets the GPU:\n  nvidia-smi nvlink -s -i {gpu.index}",
    )


def _links_by_design(gpu: Gpu) -> int:
    """Count the NVLinks that this model has on a board; 0 if that is not known."""
    for pattern, links in LINKS_ON_A_BOARD.items():
        if re.search(pattern, gpu.name):
            return links
    return 0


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


RULES = (
    unreachable,
    awaits_recovery,
    bad_memory,
    logged_error,
    compute_mode,
    partitioned,
    slowed,
    links_down,
    narrow_link,
)
