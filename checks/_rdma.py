"""Which RDMA ports NCCL will use [transport/net_ib/init.cc]."""

from preflight.facts.namelist import NameList
from preflight.facts.nccl import NcclSettings
from preflight.facts.node import Rdma, RdmaPort


def turned_off(settings: NcclSettings) -> bool:
    """Whether NCCL is told not to use RDMA."""
    return bool(settings.number("NCCL_IB_DISABLE")) or settings.values.get("NCCL_NET", "").lower() == "socket"


def wanted(settings: NcclSettings) -> NameList:
    """Read the devices that NCCL is told to use, or to leave."""
    return NameList.parse(settings.values.get("NCCL_IB_HCA", ""))


def selected(rdma: Rdma, names: NameList) -> list[RdmaPort]:
    return [port for port in rdma.ports if names.selects(port.device, port.number)]


def in_use(rdma: Rdma, settings: NcclSettings) -> list[RdmaPort]:
    """List the ports that NCCL would use."""
    if turned_off(settings) or not rdma.openable:
        return []
    return [port for port in selected(rdma, wanted(settings)) if port.active]
