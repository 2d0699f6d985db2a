"""Interfaces, names and ports."""

from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Literal, NamedTuple

from preflight.facts.job import Job
from preflight.facts.namelist import NameList
from preflight.facts.nccl import NcclSettings
from preflight.facts.processes import Process
from preflight.facts.script import Script
from preflight.knowledge import versions

# The lists that NCCL tries in turn where NCCL_SOCKET_IFNAME is not set.
NCCL_SEARCH = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr")
OLDER_NCCL_SEARCH = ("ib", "^docker,lo", "docker", "lo")
Answer = Literal["open", "refused", "silent", "unreachable"]
FAMILY_MARKS = {"AF_INET": ".", "AF_INET6": ":"}  # what each address of that family holds


def uses_gloo(job: Job, script: Script | None) -> bool:
    """Whether the job makes a gloo group, alone or beside NCCL's."""
    asked = any(word.endswith("gloo") for word in job.program.arguments)
    return job.on_cpu or asked or bool(script and script.gloo_group)


class Interface(NamedTuple):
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
        """Those of every interface, without their prefix lengths."""
        found: list[str] = []
        for interface in self.all:
            found += [address.partition("/")[0] for address in interface.addresses]
        return tuple(found)

    def named(self, name: str | None) -> Interface | None:
        return next((interface for interface in self.all if interface.name == name), None)

    def holding(self, address: str | None) -> Interface | None:
        return next((interface for interface in self.all if address and interface.holds(address)), None)

    def towards(self, master: "Master | None", otherwise: Sequence[Interface]) -> Interface | None:
        """The working interface on the route to the master, else on the default route, else the first of `otherwise`.

        The master may know itself only by loopback, so there its default route stands in.
        """
        on_route = self.holding(master.source) if master else None
        for interface in (on_route, self.named(self.default_route), *otherwise):
            if interface and interface.running and interface.address and not interface.loopback:
                return interface
        return None

    def for_nccl(self, settings: NcclSettings, version: versions.Subject) -> tuple[Interface, ...]:
        """Those that NCCL picks; it sets itself up over the first [misc/socket.cc ncclFindInterfaces]."""
        mark = FAMILY_MARKS.get(settings.values.get("NCCL_SOCKET_FAMILY", ""), "")
        usable = [interface for interface in self.all if _has_address_with(interface, mark)]
        search: tuple[str, ...] = OLDER_NCCL_SEARCH
        if versions.NCCL_SKIPS_DOWN_LINKS.holds_for(version):
            usable = [interface for interface in usable if interface.running]
            search = NCCL_SEARCH
        wanted = settings.values.get("NCCL_SOCKET_IFNAME", "")
        if len(wanted) > 1:
            search = (wanted,)
        for text in search:
            names = NameList.parse(text)
            chosen = tuple(interface for interface in usable if names.selects(interface.name))
            if chosen:
                return chosen
        return ()


def _has_address_with(interface: Interface, mark: str) -> bool:
    """NCCL passes over IPv6's loopback address."""
    return any(mark in address and address != "::1/128" for address in interface.addresses)


class Lookup(NamedTuple):
    """What a name resolves to."""

    name: str
    addresses: tuple[str, ...] = ()
    failure: Literal["no such name", "no answer", "not asked"] | None = None

    @property
    def loopback(self) -> bool:
        return bool(self.addresses) and all(ip_address(address).is_loopback for address in self.addresses)


class OwnName(NamedTuple):
    """This machine's name, which gloo binds to and c10d gives to the ranks."""

    lookup: Lookup


class Master(NamedTuple):
    """The rendezvous address, as seen from here."""

    lookup: Lookup
    local: bool = False  # it is an address of this machine
    source: str | None = None  # our address on the route to it; None where there is no route
    answer: Answer | None = None  # None where it was not tried


@dataclass(frozen=True, kw_only=True)
class Port:
    """Whether the rendezvous store could bind its port here."""

    number: int
    state: Literal["free", "listening", "closing", "bound", "forbidden"]
    holder: Process | None = None
    user: str | None = None  # the socket's owner, which is known even where the process is hidden
    spare: int | None = None  # a free port, where this one isn't
