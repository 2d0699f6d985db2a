"""The only user of NVML. It runs as a script in a child process, since a sick driver can block any call for good.

    _nvml.py read PATH       prints the index of each GPU as it asks it, then the machine as one line of JSON
    _nvml.py SECONDS PATH    prints each GPU's used memory that often, until its standard input closes

PATH is where to look for pynvml.
"""

import ctypes
import os
import sys

LIBRARY_NOT_FOUND = 12
NOT_SUPPORTED, GPU_IS_LOST, RESET_REQUIRED, UNKNOWN_ERROR = 3, 15, 16, 999
LOST = (GPU_IS_LOST, RESET_REQUIRED, UNKNOWN_ERROR)  # many drivers give the last for a GPU that fell off the bus
P2P_READ, P2P_NVLINK, P2P_OK, P2P_UNKNOWN = 0, 2, 0, 6
HOST_BRIDGE = 30  # the least common ancestor that is no PCIe switch
MOST_NVLINKS = 36
RECOVERY_ACTION = 230  # a field's id, which older bindings have no name for

try:
    ctypes.CDLL("libnvidia-ml.so.1")
except OSError:  # settled before the imports that cost time
    print(f'{{"code": {LIBRARY_NOT_FOUND}, "error": "libnvidia-ml.so.1 is not installed"}}')
    sys.exit()

sys.path += sys.argv[2].split(os.pathsep)
import json  # noqa: E402

import pynvml  # noqa: E402

TYPE_CHECKING = False  # importing typing would add a tenth to this script's time
if TYPE_CHECKING:
    from typing import Any


def ask(name: str, *arguments: object) -> "Any":
    """Read one field of a device. None where this GPU, driver or binding doesn't offer it."""
    try:
        return getattr(pynvml, f"nvmlDeviceGet{name}")(*arguments)
    except (pynvml.NVMLError, AttributeError, UnicodeError):
        return None


def memory_of(handle: object) -> "tuple[int | None, int | None]":
    memory = ask("MemoryInfo", handle)
    if not memory:
        return None, None
    return memory.total, memory.free


def open_gpu(index: int) -> "tuple[object, bool]":
    """Give the handle, and whether the GPU shares the host's memory. Raises if the GPU doesn't answer."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    try:
        pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value in (GPU_IS_LOST, RESET_REQUIRED):
            raise
        return handle, error.value == NOT_SUPPORTED
    return handle, False


def describe(handle: object) -> "dict[str, Any]":
    """Read what a GPU is and who uses it. Under MIG, memory and users are those of its first instance."""
    mig_mode = ask("MigMode", handle)  # the current one, and the pending one
    mig = bool(mig_mode and mig_mode[0])
    instances = mig_instances(handle) if mig else []
    usable = instances[0] if instances else handle
    total, free = memory_of(usable)
    if mig and not instances:
        total = free = None
    users = users_of(usable)
    mode = ask("ComputeMode", handle)
    pci = ask("PciInfo", handle)
    return {
        "name": ask("Name", handle) or "",
        "uuid": ask("UUID", handle) or "",
        "total": total,
        "free": free,
        "capability": ask("CudaComputeCapability", handle),
        "users": users,
        "bus": f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}" if pci else None,
        "compute_mode": mode,
        "mps": bool(mode) and any(is_mps_server(pid) for pid, _ in users),
        "mig": mig,
        "instances": [[ask("UUID", instance) or "", *memory_of(instance)] for instance in instances],
    }


def mig_instances(handle: object) -> "list[object]":
    slots = range(ask("MaxMigDeviceCount", handle) or 0)
    instances = [ask("MigDeviceHandleByIndex", handle, slot) for slot in slots]
    return [instance for instance in instances if instance]


def users_of(handle: object) -> "list[tuple[int, int | None]]":
    running = ask("ComputeRunningProcesses", handle)
    if running is None:  # the binding calls version 3, which older drivers lack
        running = ask("ComputeRunningProcesses_v2", handle)
    return [(user.pid, user.usedGpuMemory) for user in running or ()]


def is_mps_server(pid: int) -> bool:
    try:
        return "nvidia-cuda-mps" in str(pynvml.nvmlSystemGetProcessName(pid))
    except (pynvml.NVMLError, UnicodeError):
        return False


class FabricInfo(ctypes.Structure):
    """nvmlGpuFabricInfo_t. nvidia-ml-py 12.535 has its first field too long, and so misreads the others."""

    _fields_ = (
        ("cluster", ctypes.c_uint8 * 16),
        ("status", ctypes.c_uint),
        ("clique", ctypes.c_uint32),
        ("state", ctypes.c_uint8),
    )


def fabric(handle: object) -> "dict[str, int]":
    info = FabricInfo()
    if ask("GpuFabricInfo", handle, ctypes.byref(info)) is None:
        return {}
    return {"fabric_state": info.state, "fabric_status": info.status}


def health(handle: object) -> "dict[str, Any]":
    rows = ask("RemappedRows", handle)  # corrected, uncorrected, pending, failed
    slowdowns = ask("CurrentClocksEventReasons", handle)
    if slowdowns is None:
        slowdowns = ask("CurrentClocksThrottleReasons", handle)
    return {
        "ecc_errors": ask(
            "TotalEccErrors", handle, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        ),
        "remap_failed": bool(rows[3]) if rows else None,
        "recovery_action": recovery_action(handle),
        "slowdowns": slowdowns,
        "temperature": ask("Temperature", handle, pynvml.NVML_TEMPERATURE_GPU),
        "pcie_width": ask("CurrPcieLinkWidth", handle),
        "pcie_max_width": ask("MaxPcieLinkWidth", handle),
        "nvlinks": nvlinks_up(handle),
    }


def recovery_action(handle: object) -> "int | None":
    fields = ask("FieldValues", handle, [RECOVERY_ACTION])
    if fields is None or fields[0].nvmlReturn != pynvml.NVML_SUCCESS:
        return None
    return int(fields[0].value.uiVal)


def nvlinks_up(handle: object) -> "int | None":
    if ask("NvLinkState", handle, 0) is None:
        return None
    return sum(ask("NvLinkState", handle, link) == 1 for link in range(MOST_NVLINKS))


def peers(handle: object, others: "dict[int, object]") -> "dict[str, list[int]]":
    def where(question: str, answers: "Any", *arguments: int) -> "list[int]":
        return [index for index, other in others.items() if ask(question, handle, other, *arguments) in answers]

    return {
        "nvlink_peers": where("P2PStatus", [P2P_OK], P2P_NVLINK),
        "no_p2p": where("P2PStatus", range(P2P_OK + 1, P2P_UNKNOWN), P2P_READ),
        "switch_peers": where("TopologyCommonAncestor", range(HOST_BRIDGE)),
    }


def read() -> "dict[str, Any]":
    devices: list[dict[str, Any]] = []
    handles = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        print(index, flush=True)  # names the culprit if the next call blocks
        try:
            handles[index], unified = open_gpu(index)
            handle = handles[index]
            devices.append({"index": index, "unified": unified, **describe(handle), **health(handle), **fabric(handle)})
        except pynvml.NVMLError as error:
            devices.append({"index": index, "error": str(error), "lost": error.value in LOST})
    for index, handle in handles.items():
        others = {number: other for number, other in handles.items() if number != index}
        devices[index].update(peers(handle, others))
    try:
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
    except pynvml.NVMLError:
        cuda = None
    return {"driver": pynvml.nvmlSystemGetDriverVersion(), "cuda": cuda, "devices": devices}


def sample(seconds: float) -> None:
    import select

    handles = {index: ask("HandleByIndex", index) for index in range(pynvml.nvmlDeviceGetCount())}
    while True:
        memory = {index: ask("MemoryInfo", handle) for index, handle in handles.items() if handle}
        rows = [[index, each.used, each.total] for index, each in memory.items() if each]
        print(json.dumps(rows), flush=True)
        input_closed, _, _ = select.select([sys.stdin], [], [], seconds)
        if input_closed:
            return


try:
    pynvml.nvmlInit()
    if sys.argv[1] == "read":
        print(json.dumps(read()))
    else:
        sample(float(sys.argv[1]))
except pynvml.NVMLError as error:
    print(json.dumps({"code": error.value, "error": str(error)}))
sys.stdout.flush()
os._exit(0)  # unloading a real driver takes longer than all the rest
