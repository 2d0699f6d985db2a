"""Gives a new network namespace this machine's addresses and name, and no way out."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator

RTM_NEWLINK, RTM_NEWADDR, RTM_GETADDR = 16, 20, 22
NLMSG_ERROR, NLMSG_DONE = 2, 3
NLM_F_REQUEST, NLM_F_ACK, NLM_F_DUMP, NLM_F_CREATE = 0x1, 0x4, 0x300, 0x400
IFA_ADDRESS, IFA_LOCAL, IFA_LABEL = 1, 2, 3
IFLA_IFNAME, IFLA_LINKINFO, IFLA_KIND = 3, 18, 1
IFA_F_NODAD = 2
IFF_UP = 1
LOOPBACK_INDEX = 1
SCOPE_GLOBAL = 0


class Address:
    def __init__(self, family: int, packed: bytes, interface: bytes) -> None:
        self.family = family
        self.packed = packed
        self.interface = interface  # ends in a zero byte; empty for IPv6


def own_addresses() -> list[Address]:
    """This machine's addresses, apart from those that only it or its link can use."""
    addresses = []
    for body in _ask(RTM_GETADDR, NLM_F_DUMP, bytes(8)):
        family, _, _, scope = body[:4]
        attributes = dict(_attributes(body[8:]))
        if scope == SCOPE_GLOBAL and family in (socket.AF_INET, socket.AF_INET6):
            packed = attributes.get(IFA_LOCAL) or attributes[IFA_ADDRESS]
            addresses.append(Address(family, packed, attributes.get(IFA_LABEL, b"")))
    return addresses


def bring_up(addresses: list[Address]) -> None:
    """Start loopback, and add the addresses. Each keeps its interface's name, for NCCL_SOCKET_IFNAME and gloo."""
    _ask(RTM_NEWLINK, NLM_F_ACK, struct.pack("BxHiII", 0, 0, LOOPBACK_INDEX, IFF_UP, IFF_UP))
    for address in addresses:
        prefix = 8 * len(address.packed)
        body = struct.pack("BBBBI", address.family, prefix, IFA_F_NODAD, SCOPE_GLOBAL, _index_of(address.interface))
        body += _attribute(IFA_LOCAL, address.packed)
        if address.interface:
            body += _attribute(IFA_LABEL, address.interface)
        with contextlib.suppress(OSError):  # such as IPv6 being off in new namespaces
            _ask(RTM_NEWADDR, NLM_F_ACK | NLM_F_CREATE, body)


def _index_of(name: bytes) -> int:
    """Make an interface that leads nowhere. If the kernel has no such kind, an address on loopback bears the name."""
    if name in (b"", b"lo\0"):
        return LOOPBACK_INDEX
    link = struct.pack("BxHiII", 0, 0, 0, IFF_UP, IFF_UP) + _attribute(IFLA_IFNAME, name)
    loaded = [kind for kind in (b"dummy", b"bridge") if os.path.exists(b"/sys/module/" + kind)]  # we load no module
    for kind in loaded:
        with contextlib.suppress(OSError):
            _ask(RTM_NEWLINK, NLM_F_ACK | NLM_F_CREATE, link + _attribute(IFLA_LINKINFO, _attribute(IFLA_KIND, kind)))
            return socket.if_nametoindex(os.fsdecode(name[:-1]))
    return LOOPBACK_INDEX


def hosts_line(addresses: list[Address]) -> str:
    """The line of /etc/hosts that stands in for a name server's word on this machine."""
    known = [socket.inet_ntoa(address.packed) for address in addresses if address.family == socket.AF_INET]
    name = os.uname().nodename
    return f"{[*known, '127.0.0.1'][0]} {name} {name.partition('.')[0]}"


def _ask(kind: int, flags: int, body: bytes) -> list[bytes]:
    """Send the kernel a routing request, and return the bodies of its answers."""
    answers: list[bytes] = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as link:
        link.send(struct.pack("IHHII", 16 + len(body), kind, NLM_F_REQUEST | flags, 0, 0) + body)
        while True:
            data = link.recv(65536)
            while data:
                length, answer = struct.unpack_from("IH", data)
                if answer in (NLMSG_ERROR, NLMSG_DONE):
                    number = -struct.unpack_from("i", data, 16)[0]
                    if number:
                        raise OSError(number, os.strerror(number))
                    return answers
                answers.append(data[16:length])
                data = data[_aligned(length) :]


def _attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    while data:
        length, kind = struct.unpack_from("HH", data)
        yield kind, data[4:length]
        data = data[_aligned(length) :]


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value.ljust(_aligned(len(value)), b"\0")


def _aligned(length: int) -> int:
    return (length + 3) // 4 * 4
