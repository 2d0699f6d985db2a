"""The GPUs, as NVML reports them."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from preflight.facts.job import Job

NOT_LOADED, LIBRARY_NOT_FOUND, MISMATCH, NVML_UNKNOWN = 9, 12, 18, 999  # of `Driver.code` [nvml.h]


class GpuUser(NamedTuple):
    pid: int  # in a container this may be the host's pid, which is nothing or something else here
    used: int | None


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """What the driver doesn't tell is None."""

    index: int  # NVML's, as nvidia-smi shows it
    name: str = ""
    uuid: str = ""
    total: int | None = None  # under MIG, that of the first instance
    free: int | None = None
    unified: bool = False  # it shares the host's memory
    capability: tuple[int, int] | None = None
    users: tuple[GpuUser, ...] = ()
    error: str | None = None  # why this GPU doesn't answer
    lost: bool = False  # it fell off the bus or needs a reset; other errors may only be a lack of permission
    bus: str | None = None  # as in "0000:3b:00"
    ecc_errors: int | None = None  # uncorrected, since the driver was loaded
    remap_failed: bool | None = None
    recovery_action: int | None = None  # what the driver asks for, from R570; 0 is nothing
    slowdowns: int | None = None  # NVML's clock event bits
    temperature: int | None = None
    compute_mode: int | None = None  # 0 default, 2 prohibited, 3 exclusive
    mps: bool = False  # an MPS server may be sharing it out
    mig: bool = False
    instances: tuple[tuple[str, int | None, int | None], ...] = ()  # each MIG instance's UUID, total and free
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    fabric_state: int | None = None  # 0 no fabric, 1 not started, 2 in progress, 3 complete
    fabric_status: int | None = None  # once complete, NVML's error code
    nvlinks: int | None = None  # how many are up
    nvlink_peers: tuple[int, ...] = ()
    no_p2p: tuple[int, ...] = ()  # the GPUs whose memory the driver is seen to deny it
    switch_peers: tuple[int, ...] = ()  # the GPUs that it reaches without crossing the CPU


@dataclass(frozen=True, kw_only=True)
class Gpus:
    """Empty on a machine without NVIDIA GPUs. A driver that is there but doesn't answer makes the fact unavailable."""

    devices: tuple[Gpu, ...] = ()
    driver: str | None = None
    cuda: tuple[int, int] | None = None  # the newest CUDA that the driver serves
    wsl: bool = False  # under WSL 2, Windows serves from its own RAM what doesn't fit on a GPU
    other: str | None = None  # with no devices: the accelerators that are here instead, as in "AMD GPUs"

    def visible(self, env: Mapping[str, str]) -> tuple[Gpu, ...]:
        """List the devices that CUDA shows under this environment, in its order [torch.cuda._parse_visible_devices]."""
        ordered = self.devices
        if not self.order_known(env):
            ordered = tuple(sorted(self.devices, key=_speed, reverse=True))
        wanted = env.get("CUDA_VISIBLE_DEVICES")
        if wanted is None:
            return ordered

        if wanted.startswith("GPU-"):
            find = _by_uuid
        elif wanted.startswith("MIG-"):
            find = _by_instance
        else:
            find = _by_number
        chosen: list[Gpu] = []
        for entry in wanted.split(","):
            gpu = find(entry, ordered)
            if gpu is None:
                break
            if gpu in chosen:
                return ()
            chosen.append(gpu)
        return tuple(chosen)

    def order_known(self, env: Mapping[str, str]) -> bool:
        """Whether it is certain which GPU a rank gets. CUDA puts mixed models fastest first, by a rule of its own."""
        by_uuid = env.get("CUDA_VISIBLE_DEVICES", "").startswith(("GPU-", "MIG-"))
        alike = len({gpu.name for gpu in self.devices if gpu.name}) <= 1
        return alike or by_uuid or env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"

    def visible_to(self, job: Job) -> tuple[Gpu, ...]:
        return self.visible(job.env)

    def used_by(self, job: Job) -> tuple[Gpu, ...]:
        """List the device of each local rank."""
        if job.on_cpu:
            return ()
        return self.visible_to(job)[: job.nproc_per_node]

    def held_by(self, pids: Container[int]) -> dict[int, int]:
        """Sum the bytes that these processes hold, by the index of each GPU that they use."""
        held = {}
        for gpu in self.devices:
            users = [user for user in gpu.users if user.pid in pids]
            if users:
                held[gpu.index] = sum(user.used or 0 for user in users)
        return held


class Driver(NamedTuple):
    """How NVML answered. Unlike `Gpus`, this is there when the driver is broken."""

    gpus: Gpus = Gpus()
    problem: str | None = None  # why the GPUs were not seen
    code: int | None = None  # NVML's, if it refused to start
    hung: bool = False
    cards: int = 0  # where NVML shows none: the NVIDIA GPUs on the PCI bus or in /dev


class Xids(NamedTuple):
    """The GPU errors in the kernel's log, since the driver was last loaded."""

    events: tuple[tuple[str, int, float | None], ...] = ()  # the GPU's bus, the Xid, and its age in seconds


def _speed(gpu: Gpu) -> tuple[tuple[int, int], int]:
    return gpu.capability or (0, 0), gpu.total or 0


def _by_number(entry: str, gpus: tuple[Gpu, ...]) -> Gpu | None:
    found = re.match(r"\s*([+-]?[0-9]{1,18})", entry)
    if found and 0 <= int(found[1]) < len(gpus):
        return gpus[int(found[1])]
    return None


def _by_uuid(entry: str, gpus: tuple[Gpu, ...]) -> Gpu | None:
    if not entry.startswith("GPU-"):
        return None
    matching = [gpu for gpu in gpus if gpu.uuid.startswith(entry)]
    if not matching:  # a GPU that doesn't answer has no UUID, so it may be the one that is meant
        matching = [gpu for gpu in gpus if not gpu.uuid]
    return matching[0] if len(matching) == 1 else None


def _by_instance(entry: str, gpus: tuple[Gpu, ...]) -> Gpu | None:
    if not entry.startswith("MIG-"):
        return None
    for gpu in gpus:
        for uuid, total, free in gpu.instances:
            if uuid.startswith(entry):
                return replace(gpu, uuid=uuid, total=total, free=free)
    # Instances can be hidden from us, and the older form MIG-GPU-<uuid>/1/0 names only the parent.
    for gpu in gpus:
        may_be_its_parent = not gpu.instances or entry.startswith(f"MIG-{gpu.uuid}/")
        if gpu.mig and may_be_its_parent:
            return replace(gpu, uuid=entry, total=None, free=None)
    return None
