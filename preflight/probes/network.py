"""Interfaces, name resolution, and the way to the master."""

import re
import socket
from ipaddress import ip_address

from preflight.core.plugins import NotApplicable, probe
from preflight.facts.host import Host
from preflight.facts.job import Job
from preflight.facts.network import Answer, Interface, Interfaces, Lookup, Master, OwnName, uses_gloo
from preflight.facts.request import Deadline, Options
from preflight.facts.script import Script
from preflight.system.files import read_kernel
from preflight.system.threads import side_by_side

DNS_SECONDS = 2.0
CONNECT_SECONDS = 0.7


@probe
def interfaces() -> Interfaces:
    import psutil

    states = psutil.net_if_stats()
    found = []
    for name, entries in psutil.net_if_addrs().items():
        link = name.partition(":")[0]  # an alias such as eth0:1 has the state of eth0
        state = states.get(link)
        flags = state.flags.split(",") if state else ["up", "running"]
        internet = [entry for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
        interface = Interface(
            name=name,
            addresses=tuple(_with_prefix_length(entry.address, entry.netmask) for entry in internet),
            up="up" in flags,
            running="running" in flags or _has_carrier(link),
            mtu=state.mtu if state else None,
        )
        found.append(interface)
    route = re.search(r"(?m)^(\S+)\t00000000\t", read_kernel("/proc/net/route") or "")
    return Interfaces(all=tuple(found), default_route=route[1] if route else None)


def _with_prefix_length(address: str, netmask: str | None) -> str:
    length = int(ip_address(netmask or "0.0.0.0")).bit_count()
    return f"{_without_scope(address)}/{length}"


def _without_scope(address: str) -> str:
    return address.partition("%")[0]


def _has_carrier(name: str) -> bool:
    """IFF_RUNNING follows the carrier up to a second late, as in a container that has just started."""
    carrier = read_kernel(f"/sys/class/net/{name}/carrier") or ""
    dormant = read_kernel(f"/sys/class/net/{name}/dormant") or ""
    return carrier.strip() == "1" and dormant.strip() != "1"


def resolve(name: str, options: Options, deadline: Deadline) -> Lookup:
    """Look a name up, and give up in time. Offline, only /etc/hosts is asked."""
    listed = _in_hosts_file(name) if options.offline else ()
    if listed:
        return Lookup(name=name, addresses=listed)
    late = Lookup(name=name, failure="no answer")
    return side_by_side([lambda: _look_up(name, options.offline)], deadline.allowance(DNS_SECONDS), late)[0]


def _in_hosts_file(name: str) -> tuple[str, ...]:
    addresses = []
    for line in (read_kernel("/etc/hosts") or "").splitlines():
        fields = line.partition("#")[0].split()
        if name in fields[1:]:
            addresses.append(_without_scope(fields[0]))
    return tuple(addresses)


def _look_up(name: str, offline: bool) -> Lookup:
    flags = socket.AI_NUMERICHOST if offline else 0
    try:
        entries = socket.getaddrinfo(name.encode(errors="replace"), None, type=socket.SOCK_STREAM, flags=flags)
    except OSError as error:
        if offline:
            return Lookup(name=name, failure="not asked")
        if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):
            return Lookup(name=name, failure="no such name")
        return Lookup(name=name, failure="no answer")
    addresses = [_without_scope(str(address[0])) for *_, address in entries]
    return Lookup(name=name, addresses=tuple(dict.fromkeys(addresses)))


@probe
def own_name(job: Job | None, script: Script | None, host: Host, options: Options, deadline: Deadline) -> OwnName:
    if job:
        gloo_binds_to_it = job.nnodes > 1 and uses_gloo(job, script)
        if job.rendezvous != "c10d" and not gloo_binds_to_it:
            raise NotApplicable("this job doesn't use the machine's name")
    return OwnName(lookup=resolve(host.name, options, deadline))


@probe
def master(job: Job, interfaces: Interfaces, options: Options, deadline: Deadline) -> Master:
    if not job.master_addr:
        raise NotApplicable("the job names no master")
    lookup = resolve(job.master_addr, options, deadline)
    own = [address for address in lookup.addresses if address in interfaces.addresses]
    if own or lookup.loopback or "0.0.0.0" in lookup.addresses:
        return Master(lookup=lookup, local=True, source=(own or lookup.addresses)[0])

    may_connect = not options.offline and not options.peers
    joins_another_node = job.nnodes > 1 and job.node_rank != 0
    for address in lookup.addresses:
        source = _source(address)
        if not source:
            continue
        if may_connect and joins_another_node and job.master_port:
            return Master(lookup=lookup, source=source, answer=_knock(address, job.master_port, deadline))
        return Master(lookup=lookup, source=source)
    return Master(lookup=lookup)


def _knock(address: str, port: int, deadline: Deadline) -> Answer:
    """Open a connection and close it at once."""
    try:
        socket.create_connection((address, port), deadline.allowance(CONNECT_SECONDS)).close()
    except TimeoutError:
        return "silent"
    except ConnectionRefusedError:
        return "refused"
    except OSError:
        return "unreachable"
    return "open"


def _source(address: str) -> str | None:
    """Our address on the route to another. Connecting a datagram socket looks that up, and sends nothing."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as trial:
            trial.connect((address, 9))
            return str(trial.getsockname()[0])
    except OSError:
        return None
