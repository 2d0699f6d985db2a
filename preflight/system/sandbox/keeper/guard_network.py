"""Answers for the calls that reach a socket: only those of the command's own processes may be reached."""

import contextlib
import errno
import os
import socket
import struct

from . import network, processes
from .mounts import is_within
from .seccomp import ALLOW, ASK, IF_ABOVE, IF_EQUAL, REFUSE, Rule, SystemCall
from .way import WayRefused

FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"
IPV6_LOOPBACK = bytes(15) + b"\x01"
LISTENING = "0A"
MESSAGE_SIZE = 64  # of a struct mmsghdr
LONGEST_ADDRESS = 128


class NetworkGuard:
    def __init__(self, scratch: str, loopback: bool) -> None:
        self.scratch = scratch
        self.loopback = loopback
        self.addresses = {address.packed for address in network.own_addresses()}

    def rules(self) -> list[Rule]:
        rules = [Rule("socket", ALLOW, (0, IF_EQUAL, family)) for family in FAMILIES]
        rules += [Rule("socket", REFUSE | errno.EAFNOSUPPORT), Rule("sendto", ASK, (5, IF_ABOVE, 0))]
        return rules + [Rule(name, ASK) for name in ("connect", "sendmsg", "sendmmsg")]

    def judge(self, call: SystemCall) -> None:
        """Raise OSError unless the call may go ahead."""
        for pointer, length in _destinations(call):
            if not pointer or length <= 2:
                continue
            address = call.read(pointer, min(length, LONGEST_ADDRESS))
            family = struct.unpack_from("H", address)[0]
            port = int.from_bytes(address[2:4], "big")
            if family == socket.AF_UNIX:
                self._judge_unix(call.pid, address[2:])
            elif family == socket.AF_INET:
                self._judge_internet(address[4:8], port)
            elif family == socket.AF_INET6:
                self._judge_internet(address[8:24].removeprefix(IPV4_IN_IPV6), port)
            elif family != socket.AF_NETLINK and call.name != "connect":  # to connect to no family is to disconnect
                raise OSError(errno.EAFNOSUPPORT, "")

    def _judge_unix(self, pid: int, name: bytes) -> None:
        if name.startswith(b"\0"):
            shown = name.replace(b"\0", b"@")
            with open("/proc/net/unix", "rb") as file:
                rows = [line.rstrip(b"\n").split(None, 7) for line in file]
            _require_ours({row[6].decode() for row in rows if row[7:] == [shown]} - {"0"}, os.fsdecode(shown))
            return
        path = os.path.join(os.fsencode(f"/proc/{pid}/cwd"), name.partition(b"\0")[0])
        real = os.fsdecode(os.path.realpath(path, strict=True))
        if not is_within(real, self.scratch):
            raise WayRefused(errno.ECONNREFUSED, f"a connection to {real}")

    def _judge_internet(self, host: bytes, port: int) -> None:
        if len(host) == 4:
            shown = f"{socket.inet_ntoa(host)}:{port}"
            is_loopback = host[0] == 127
        else:
            shown = f"[{socket.inet_ntop(socket.AF_INET6, host)}]:{port}"
            is_loopback = host == IPV6_LOOPBACK
        is_local = is_loopback or host in self.addresses or not any(host)
        if not is_local or not self.loopback:
            raise WayRefused(errno.ENETUNREACH, f"a connection to {shown}")
        if port:  # getaddrinfo connects to port 0 to sort its answers
            _require_ours(_listeners(port), shown)


def _destinations(call: SystemCall) -> list[tuple[int, int]]:
    """Where in the caller's memory each address is, and its length."""
    if call.name == "connect":
        return [(call.arguments[1], call.integer(2))]
    if call.name == "sendto":
        return [(call.arguments[4], call.integer(5))]
    count = 1
    if call.name == "sendmmsg":
        count = min(call.integer(2), 1024)
    return [struct.unpack("PI", call.read(call.arguments[1] + index * MESSAGE_SIZE, 12)) for index in range(count)]


def _listeners(port: int) -> set[str]:
    """The inodes of the sockets that wait at a port."""
    inodes = set()
    for table in ("tcp", "tcp6", "udp", "udp6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{table}") as file:
            for row in map(str.split, file):
                if row[1].endswith(f":{port:04X}") and (row[3] == LISTENING or table.startswith("udp")):
                    inodes.add(row[9])
    return inodes


def _require_ours(inodes: set[str], shown: str) -> None:
    if not inodes:
        raise OSError(errno.ECONNREFUSED, shown)
    others = {f"socket:[{inode}]" for inode in inodes}
    for pid in filter(processes.is_descendant, processes.all_pids()):
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    others.discard(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    if others:
        raise WayRefused(errno.ECONNREFUSED, f"a connection to {shown}")
