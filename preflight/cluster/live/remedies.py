"""What to try after a failed rehearsal, and what each costs [NCCL user guide, Troubleshooting]."""

from collections.abc import Iterator

from preflight.facts.network import Interfaces
from preflight.facts.rehearsal import VARIABLES, Remedy, Transport

NO_P2P = Remedy(
    name="NCCL_P2P_DISABLE",
    value="1",
    cost="GPUs then talk through host memory, which is several times slower than NVLink and needs more of /dev/shm. "
    "The lasting cure is usually to turn off ACS or the IOMMU.",
)
NO_IB = Remedy(
    name="NCCL_IB_DISABLE",
    value="1",
    cost="Nodes then talk through TCP, which is several times slower than InfiniBand or RoCE; one node loses nothing.",
)
NO_CUMEM_HOST = Remedy(
    name="NCCL_CUMEM_HOST_ENABLE",
    value="0",
    cost="NCCL then keeps its host buffers in /dev/shm, which must have room for them.",
)


def remedies(transport: Transport, interfaces: Interfaces | None, spanning: bool, one_node: bool) -> Iterator[Remedy]:
    """Yield the remedies that the job doesn't have already, the likeliest first.

    `spanning` says that the rehearsal spans nodes, and `one_node` that the whole job has only one.
    """
    interface = _other_interface(transport, interfaces, one_node)
    if transport.backend != "nccl":
        candidates = [interface]
    elif spanning:
        candidates = [interface, NO_IB, NO_P2P, NO_CUMEM_HOST]
    else:
        candidates = [NO_P2P, NO_CUMEM_HOST, NO_IB, interface]
    for remedy in candidates:
        if remedy and transport.setting(remedy.name) != remedy.value:
            yield remedy


def _other_interface(transport: Transport, interfaces: Interfaces | None, one_node: bool) -> Remedy | None:
    name = VARIABLES[transport.backend]
    if one_node:
        return Remedy(name=name, value="lo", cost="It costs nothing on one node, but can't work across several.")
    other = transport.towards_master
    if not other:
        return None
    if transport.backend == "nccl" and interfaces:
        chosen = interfaces.for_nccl(transport.settings, transport.nccl)
        if chosen == (other,):
            return None
    cost = "That interface leads to the master, and may be slower than the one that was chosen."
    return Remedy(name=name, value=other.name, cost=cost)
