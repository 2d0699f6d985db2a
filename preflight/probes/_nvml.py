"""The only user of NVML. It runs as a script in a child process, since a sick driver can block any call for good.

    _nvml.py read PATH       prints the machine as one line of JSON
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
    """One field of a device, or None where this GPU, driver or binding doesn't offer it."""
    try:
        return getattr(pynvml, f"nvmlDeviceGet{name}")(*arguments)
    except (pynvml.NVMLError, AttributeError, UnicodeError):
        return None


def memory_of(handle: object) -> "tuple[int | None, int | None]":
    memory = ask("MemoryInfo", handle)
    return (memory.total, memory.free) if memory else (None, None)


def open_gpu(index: int) -> "tuple[object, bool]":
    """The handle, and whether the GPU shares the host's memory. Raises if the GPU doesn't answer."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    try:
        pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value in (GPU_IS_LOST, RESET_REQUIRED):
            raise
        return handle, error.value == NOT_SUPPORTED
    return handle, False


def describe(handle: object) -> "dict[str, Any]":
    mig = bool((ask("MigMode", handle) or [0])[0])
    slots = range(ask("MaxMigDeviceCount", handle) or 0) if mig else ()
    parts = [part for slot in slots if (part := ask("MigDeviceHandleByIndex", handle, slot))]
    used = parts[0] if parts else handle
    total, free = (None, None) if mig and not parts else memory_of(used)
    running = ask("ComputeRunningProcesses", used)  # the binding calls version 3, which older drivers lack
    running = ask("ComputeRunningProcesses_v2", used) if running is None else running
    users = [[user.pid, user.usedGpuMemory] for user in running or ()]
    pci = ask("PciInfo", handle)
    return {
        "name": ask("Name", handle) or "",
        "uuid": ask("UUID", handle) or "",
        "total": total,
        "free": free,
        "capability": ask("CudaComputeCapability", handle),
        "users": users,
        "bus": pci and f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}",
        "compute_mode": (mode := ask("ComputeMode", handle)),
        "mps": bool(mode) and any(is_mps_server(pid) for pid, _ in users),
        "mig": mig,
        "instances": [[ask("UUID", part) or "", *memory_of(part)] for part in parts],
    }


def is_mps_server(pid: int) -> bool:
    try:
        return "nvidia-cuda-mps" in str(pynvml.nvmlSystemGetProcessName(pid))
    except (pynvml.NVMLError, UnicodeError):
        return False


class Fabric(ctypes.Structure):
    """nvmlGpuFabricInfo_t. nvidia-ml-py 12.535 has its first field too long, and so misreads the others."""

    _fields_ = (
        ("cluster", ctypes.c_uint8 * 16),
        ("status", ctypes.c_uint),
        ("clique", ctypes.c_uint32),
        ("state", ctypes.c_uint8),
    )


def health(handle: object) -> "dict[str, Any]":
    rows = ask("RemappedRows", handle)
    slowdowns = ask("CurrentClocksEventReasons", handle)
    fabric = Fabric()
    has_fabric = ask("GpuFabricInfo", handle, ctypes.byref(fabric)) is not None
    links = 0 if ask("NvLinkState", handle, 0) is None else MOST_NVLINKS
    return {
        "ecc_errors": ask(
            "TotalEccErrors", handle, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        ),
        "remap_failed": rows and bool(rows[3]),
        "slowdowns": ask("CurrentClocksThrottleReasons", handle) if slowdowns is None else slowdowns,
        "temperature": ask("Temperature", handle, pynvml.NVML_TEMPERATURE_GPU),
        "pcie_width": ask("CurrPcieLinkWidth", handle),
        "pcie_max_width": ask("MaxPcieLinkWidth", handle),
        "fabric_state": fabric.state if has_fabric else None,
        "fabric_status": fabric.status if has_fabric else None,
        "nvlinks": sum(ask("NvLinkState", handle, link) == 1 for link in range(links)) if links else None,
    }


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
        print(f"GPU {index}", flush=True)  # names the culprit if the next call blocks
        try:
            handles[index], unified = open_gpu(index)
            devices.append({"index": index, "unified": unified} | describe(handles[index]) | health(handles[index]))
        except pynvml.NVMLError as error:
            devices.append({"index": index, "error": str(error), "lost": error.value in LOST})
    for index, handle in handles.items():
        devices[index] |= peers(handle, {number: other for number, other in handles.items() if number != index})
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
        print(json.dumps([[index, each.used, each.total] for index, each in memory.items() if each]), flush=True)
        if select.select([sys.stdin], [], [], seconds)[0]:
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
