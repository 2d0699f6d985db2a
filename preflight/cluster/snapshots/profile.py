"""What like nodes should share. Names, addresses, serial numbers and whatever changes with the load are left out."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from preflight.cluster.snapshots.storage import Snapshot
from preflight.core.findings import Fault
from preflight.core.plugins import NotApplicable
from preflight.core.text import dotted, size
from preflight.facts.gpus import Driver
from preflight.facts.host import HostMemory
from preflight.facts.nccl import NcclConf, NcclSearch
from preflight.facts.network import Interfaces
from preflight.facts.node import Cpus, Limits, Rdma, SharedMemory
from preflight.facts.python import PythonEnv, Torch

Traits = dict[str, object]
NO_DRIVER = "GPUs that were not seen"
# Containers and tunnels come and go, under names of their own.
PASSING = re.compile(r"lo$|veth|cali|lxc|br-|docker|cni|virbr|vnet|tap|tun|gke|eni[0-9a-f]{6}|azv")
HARDWARE_ADDRESS = re.compile(r"(?<=^(?:en|wl)x)[0-9a-f]{12}")
OWN_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NCCL_HOSTID", "NCCL_DEBUG_FILE")


class ApproximateBytes(int):
    """Bytes, which count as equal where they are close."""

    def __str__(self) -> str:
        return size(self)


class Subject(NamedTuple):
    fact: type
    traits: Callable[[Any], Traits]
    check: str  # the id under which a difference is reported
    fault: Fault
    effect: str  # of a difference


@dataclass(frozen=True, kw_only=True)
class NodeProfile:
    group: str  # the kind of GPU
    problem: str  # why that isn't known
    subjects: Mapping[str, Traits]
    unseen: tuple[str, ...]  # the subjects that the snapshot doesn't tell


def profile_of(snapshot: Snapshot) -> NodeProfile:
    subjects: dict[str, Traits] = {}
    for subject, (fact, traits, *_) in SUBJECTS.items():
        if isinstance(value := snapshot.facts[fact], fact):
            subjects[subject] = traits(value)
        elif isinstance(value, NotApplicable):
            subjects[subject] = {}
    if "NCCL settings" in subjects:
        subjects["NCCL settings"] |= snapshot.stored.variables
        for name in OWN_VARIABLES:
            subjects["NCCL settings"].pop(name, None)
    driver = snapshot.known(Driver)
    problem = driver.problem or "" if driver else str(snapshot.facts[Driver])
    models = Counter(gpu.name for gpu in driver.gpus.devices if gpu.name) if driver else Counter()
    if driver and driver.gpus.devices and not models:
        problem = "No GPU answered"
    group = NO_DRIVER if problem else max(sorted(models), key=models.__getitem__, default="no GPU")
    unseen = tuple(subject for subject in SUBJECTS if subject not in subjects)
    return NodeProfile(group=group, problem=problem, subjects=subjects, unseen=unseen)


def _gpus(driver: Driver) -> Traits:
    gpus = [gpu for gpu in driver.gpus.devices if not gpu.error]
    whole = [gpu.total for gpu in gpus if gpu.total and not gpu.mig]
    return {
        "GPU count": len(gpus),
        "GPU model": _each(gpu.name for gpu in gpus),
        "GPU memory": ApproximateBytes(min(whole, default=0)),
        "GPUs under MIG": sum(gpu.mig for gpu in gpus),
        "GPUs with ECC or remapping errors": sum(bool(gpu.ecc_errors or gpu.remap_failed) for gpu in gpus),
        "compute mode": _each(gpu.compute_mode for gpu in gpus),
        "NVLinks per GPU": _each(gpu.nvlinks for gpu in gpus),
        "PCIe width": _each(gpu.pcie_width for gpu in gpus),
    }


def _each(values: Iterable[object]) -> str:
    return "/".join(sorted({str(value) for value in values if value is not None})) or "none"


def _amount(limit: int | None) -> object:
    return "unlimited" if limit is None else ApproximateBytes(limit)


def _limits(limits: Limits) -> Traits:
    return {"memlock": _amount(limits.memlock), "open files": limits.open_files or "unlimited"}


def _interfaces(interfaces: Interfaces) -> Traits:
    return {
        HARDWARE_ADDRESS.sub("*", each.name): f"{'up' if each.running else 'down'} with MTU {each.mtu}"
        for each in interfaces.all
        if each.addresses and not PASSING.match(each.name)
    }


def _rdma(rdma: Rdma) -> Traits:
    return {port.name: f"{port.link_layer} at {port.rate}" if port.active else port.state for port in rdma.ports}


def _nccl(search: NcclSearch) -> Traits:
    return {"NCCL": dotted(search.library.version)} if search.library else {}


def _conf(conf: NcclConf) -> Traits:
    return {name: value for name, value, _ in reversed(conf.entries)}


def _packages(python: PythonEnv) -> Traits:
    versions = {name: package.version for name, package in python.packages.items() if name != "torch"}
    return {"Python": dotted(python.python), **versions}


SUBJECTS = {
    "GPUs": Subject(Driver, _gpus, "gpu-health", "node",
        "A job may lack a GPU there, or every rank may wait for the slowest."),
    "driver": Subject(Driver, lambda driver: {"driver": driver.gpus.driver or "none"}, "cuda-stack", "node",
        "What runs on one driver may fail, or take another path, on the other."),
    "memory": Subject(HostMemory, lambda memory: {"RAM": ApproximateBytes(memory.total)}, "host-memory", "node",
        "A job that fits the other nodes may be killed there."),
    "CPUs": Subject(Cpus, lambda cpus: {"CPU count": cpus.total}, "cpu", "node",
        "Every rank waits for the node that loads its data slowest."),
    "/dev/shm": Subject(SharedMemory, lambda shm: {"/dev/shm": _amount(shm.total)}, "shm", "environment",
        "NCCL and the data loaders may run out of it there."),
    "limits": Subject(Limits, _limits, "limits", "environment",
        "A job may run out of locked memory or open files there."),
    "interfaces": Subject(Interfaces, _interfaces, "network", "node",
        "NCCL may choose another interface there, and unequal MTUs make transfers hang."),
    "InfiniBand": Subject(Rdma, _rdma, "infiniband", "node",
        "NCCL may hang there, or slow the whole job."),
    "NCCL": Subject(NcclSearch, _nccl, "nccl", "environment",
        "From 2.23, NCCL refuses to join ranks of different versions."),
    "NCCL settings": Subject(NcclConf, _conf, "nccl", "environment",
        "Ranks whose settings differ may hang."),
    "torch": Subject(Torch, lambda torch: {"torch": torch.version}, "packages", "environment",
        "Ranks that run different builds may hang."),
    "packages": Subject(PythonEnv, _packages, "packages", "environment",
        "The ranks would not all run the same code."),
}  # fmt: skip
