"""What like nodes should share. Names, addresses, serial numbers and whatever changes with the load are left out."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from preflight.cluster.differences import OWN_VARIABLES, UNLIMITED, ApproximateBytes, Traits, is_nccl_setting
from preflight.cluster.snapshots.storage import Snapshot
from preflight.core.plugins import NotApplicable
from preflight.facts.gpus import Driver
from preflight.facts.host import HostMemory
from preflight.facts.nccl import NcclConf, NcclSearch
from preflight.facts.network import Interfaces
from preflight.facts.node import Cpus, Limits, Rdma, SharedMemory
from preflight.facts.python import PythonEnv, Torch
from preflight.knowledge import versions

Values = dict[str, object]
NO_DRIVER = "GPUs that were not seen"
# Containers and tunnels come and go, under names of their own.
TRANSIENT_INTERFACE = re.compile(r"lo$|veth|cali|lxc|br-|docker|cni|virbr|vnet|tap|tun|gke|eni[0-9a-f]{6}|azv")
HARDWARE_ADDRESS = re.compile(r"(?<=^(?:en|wl)x)[0-9a-f]{12}")


@dataclass(frozen=True, kw_only=True)
class NodeProfile:
    """A snapshot, reduced to what is compared."""

    group: str  # the kind of GPU
    problem: str  # why that isn't known
    traits: Traits
    unseen: tuple[str, ...]  # the subjects that the snapshot doesn't tell


def profile_of(snapshot: Snapshot) -> NodeProfile:
    traits: dict[str, Values] = {}
    for subject, (fact, read) in READERS.items():
        value = snapshot.facts[fact]
        if isinstance(value, fact):
            traits[subject] = read(value)
        elif isinstance(value, NotApplicable):
            traits[subject] = {}
    variables = snapshot.stored.variables
    if "settings" in traits:  # a variable overrules nccl.conf
        traits["settings"] |= {name: value for name, value in variables.items() if is_nccl_setting(name)}
    traits["variables"] = {name: value for name, value in variables.items() if _is_other_shared_variable(name)}
    group, problem = _kind_of_gpu(snapshot)
    unseen = tuple(subject for subject in READERS if subject not in traits)
    return NodeProfile(group=group, problem=problem, traits=traits, unseen=unseen)


def _is_other_shared_variable(name: str) -> bool:
    return not is_nccl_setting(name) and not OWN_VARIABLES.search(name)


def _kind_of_gpu(snapshot: Snapshot) -> tuple[str, str]:
    """Return the node's commonest model of GPU, or else `NO_DRIVER` and the reason."""
    driver = snapshot.known(Driver)
    if driver is None:
        return NO_DRIVER, str(snapshot.facts[Driver])
    models = Counter(sorted(gpu.name for gpu in driver.gpus.devices if gpu.name))
    if driver.gpus.devices and not models:
        return NO_DRIVER, "No GPU answered"
    if driver.problem:
        return NO_DRIVER, driver.problem
    if not models:
        return "no GPU", ""
    [(commonest, _)] = models.most_common(1)
    return commonest, ""


def _gpus(driver: Driver) -> Values:
    gpus = [gpu for gpu in driver.gpus.devices if not gpu.error]
    whole_sizes = [gpu.total for gpu in gpus if gpu.total and not gpu.mig]
    with_errors = [gpu for gpu in gpus if gpu.ecc_errors or gpu.remap_failed]
    return {
        "GPU count": len(gpus),
        "GPU model": _distinct(gpu.name for gpu in gpus),
        "GPU memory": ApproximateBytes(min(whole_sizes, default=0)),
        "GPUs under MIG": sum(gpu.mig for gpu in gpus),
        "GPUs with ECC or remapping errors": len(with_errors),
        "compute mode": _distinct(gpu.compute_mode for gpu in gpus),
        "NVLinks per GPU": _distinct(gpu.nvlinks for gpu in gpus),
        "PCIe width": _distinct(gpu.pcie_width for gpu in gpus),
    }


def _distinct(values: Iterable[object]) -> str:
    """Write the values that a node's GPUs have, as in "16/8"."""
    known = {str(value) for value in values if value is not None}
    return "/".join(sorted(known)) or "none"


def _driver(driver: Driver) -> Values:
    return {"driver": driver.gpus.driver or "none"}


def _memory(memory: HostMemory) -> Values:
    return {"RAM": ApproximateBytes(memory.total)}


def _cpus(cpus: Cpus) -> Values:
    return {"CPU count": cpus.total}


def _shm(shm: SharedMemory) -> Values:
    return {"/dev/shm": _size_limit(shm.total)}


def _limits(limits: Limits) -> Values:
    return {"memlock": _size_limit(limits.memlock), "open files": limits.open_files or UNLIMITED}


def _size_limit(limit: int | None) -> object:
    if limit is None:
        return UNLIMITED
    return ApproximateBytes(limit)


def _interfaces(interfaces: Interfaces) -> Values:
    values: Values = {}
    for interface in interfaces.all:
        if interface.addresses and not TRANSIENT_INTERFACE.match(interface.name):
            state = "up" if interface.running else "down"
            values[HARDWARE_ADDRESS.sub("*", interface.name)] = f"{state} with MTU {interface.mtu}"
    return values


def _rdma(rdma: Rdma) -> Values:
    values: Values = {}
    for port in rdma.ports:
        if port.active:
            values[port.name] = f"{port.link_layer} at {port.rate}"
        else:
            values[port.name] = port.state
    return values


def _nccl(search: NcclSearch) -> Values:
    if not search.library:
        return {}
    return {"NCCL": versions.spell(search.library.version)}


def _nccl_conf(conf: NcclConf) -> Values:
    return {name: value for name, value, _ in reversed(conf.entries) if is_nccl_setting(name)}


def _torch(torch: Torch) -> Values:
    return {"torch": torch.version}


def _packages(python: PythonEnv) -> Values:
    installed = {name: package.version for name, package in python.packages.items() if name != "torch"}
    return {"Python": versions.spell(python.python), **installed}


# For each subject: the fact that tells it, and its reader.
READERS: Mapping[str, tuple[type, Callable[[Any], Values]]] = {
    "gpus": (Driver, _gpus),
    "driver": (Driver, _driver),
    "memory": (HostMemory, _memory),
    "cpus": (Cpus, _cpus),
    "shm": (SharedMemory, _shm),
    "limits": (Limits, _limits),
    "interfaces": (Interfaces, _interfaces),
    "infiniband": (Rdma, _rdma),
    "nccl": (NcclSearch, _nccl),
    "settings": (NcclConf, _nccl_conf),
    "torch": (Torch, _torch),
    "packages": (PythonEnv, _packages),
}
