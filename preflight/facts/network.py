"""Interfaces, names and ports."""

from dataclasses import dataclass
from ipaddress import ip_address
from typing import Literal

from preflight.facts.job import Job
from preflight.facts.namelist import NameList
from preflight.facts.nccl import NcclSettings
from preflight.facts.processes import Process
from preflight.facts.script import Script

SKIPS_DOWN_LINKS = (2, 28, 3)  # from here NCCL wants IFF_RUNNING, and takes virbr* last


def uses_gloo(job: Job, script: Script | None) -> bool:
    asked = any(word.endswith("gloo") for word in job.program.arguments)
    return job.on_cpu or asked or bool(script and script.gloo_group)


@dataclass(frozen=True, kw_only=True)
class Interface:
    name: str
    addresses: tuple[str, ...] = ()  # with their prefix length, IPv4 first
    up: bool = True  # as `ip link set up` leaves it
    running: bool = True  # and it has a carrier
    mtu: int | None = None

    @property
    def address(self) -> str:
        return self.addresses[0].partition("/")[0] if self.addresses else ""

    @property
    def loopback(self) -> bool:
        return self.address.startswith("127.")

    def holds(self, address: str) -> bool:
        return any(own.partition("/")[0] == address for own in self.addresses)

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"


@dataclass(frozen=True, kw_only=True)
class Interfaces:
    """In the order of getifaddrs, which is the order in which NCCL tries them."""

    all: tuple[Interface, ...] = ()
    default_route: str | None = None  # the interface's name

    @property
    def addresses(self) -> tuple[str, ...]:
        return tuple(address.partition("/")[0] for interface in self.all for address in interface.addresses)

    def named(self, name: str | None) -> Interface | None:
        return next((interface for interface in self.all if interface.name == name), None)

    def holding(self, address: str | None) -> Interface | None:
        return next((interface for interface in self.all if address and interface.holds(address)), None)

    def for_nccl(self, settings: NcclSettings, version: tuple[int, ...] | None) -> tuple[Interface, ...]:
        """Those that NCCL picks; it sets itself up over the first [misc/socket.cc ncclFindInterfaces]."""
        new = bool(version and version >= SKIPS_DOWN_LINKS)
        family = {"AF_INET": ".", "AF_INET6": ":"}.get(settings.values.get("NCCL_SOCKET_FAMILY", ""), "")
        usable = [
            interface
            for interface in self.all
            if (interface.running or not new) and any(family in a and a != "::1/128" for a in interface.addresses)
        ]
        wanted = settings.values.get("NCCL_SOCKET_IFNAME", "")
        steps = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr") if new else ("ib", "^docker,lo", "docker", "lo")
        for step in (wanted,) if len(wanted) > 1 else steps:
            if chosen := tuple(interface for interface in usable if NameList.parse(step).selects(interface.name)):
                return chosen
        return ()


@dataclass(frozen=True, kw_only=True)
class Lookup:
    """What a name resolves to."""

    name: str
    addresses: tuple[str, ...] = ()
    failure: Literal["no such name", "no answer", "not asked"] | None = None

    @property
    def loopback(self) -> bool:
        return bool(self.addresses) and all(ip_address(address).is_loopback for address in self.addresses)


@dataclass(frozen=True, kw_only=True)
class OwnName:
    """This machine's name, which gloo binds to and c10d gives to the ranks."""

    lookup: Lookup


@dataclass(frozen=True, kw_only=True)
class Master:
    """The rendezvous address, as seen from here."""

    lookup: Lookup
    local: bool = False  # it is an address of this machine
    source: str | None = None  # our address on the route to it; None where there is no route
    answer: Literal["open", "refused", "silent", "unreachable"] | None = None  # None where it was not tried


@dataclass(frozen=True, kw_only=True)
class Port:
    """Whether the rendezvous store could bind its port here."""

    number: int
    state: Literal["free", "listening", "closing", "bound", "forbidden"]
    holder: Process | None = None
    user: str | None = None  # the socket's owner, which is known even where the process is hidden
    spare: int | None = None  # a free port, where this one isn't
