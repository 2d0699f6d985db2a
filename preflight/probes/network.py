"""Interfaces, name resolution, and the way to the master."""

import errno
import re
import socket
from ipaddress import ip_address

from preflight.core.plugins import NotApplicable, probe
from preflight.facts.host import Host
from preflight.facts.job import Job
from preflight.facts.network import Interface, Interfaces, Lookup, Master, OwnName, uses_gloo
from preflight.facts.request import Deadline, Options
from preflight.facts.script import Script
from preflight.system.files import read_kernel
from preflight.system.threads import side_by_side

DNS_SECONDS = 2.0
CONNECT_SECONDS = 0.7


@probe
def interfaces() -> Interfaces:
    import psutil

    states, found = psutil.net_if_stats(), []
    for name, entries in psutil.net_if_addrs().items():
        addresses = tuple(
            f"{entry.address.partition('%')[0]}/{int(ip_address(entry.netmask or '0.0.0.0')).bit_count()}"
            for entry in entries
            if entry.family in (socket.AF_INET, socket.AF_INET6)
        )
        state = states.get(name.partition(":")[0])
        flags = state.flags.split(",") if state else ["up", "running"]
        mtu = state.mtu if state else None
        running = "running" in flags or _has_carrier(name.partition(":")[0])
        found.append(Interface(name=name, addresses=addresses, up="up" in flags, running=running, mtu=mtu))
    route = re.search(r"(?m)^(\S+)\t00000000\t", read_kernel("/proc/net/route") or "")
    return Interfaces(all=tuple(found), default_route=route[1] if route else None)


def _has_carrier(name: str) -> bool:
    """IFF_RUNNING follows the carrier up to a second late, as in a container that has just started."""
    carrier, dormant = ((read_kernel(f"/sys/class/net/{name}/{file}") or "").strip() for file in ("carrier", "dormant"))
    return carrier == "1" and dormant != "1"


def resolve(name: str, options: Options, deadline: Deadline) -> Lookup:
    if options.offline:
        rows = (line.partition("#")[0].split() for line in (read_kernel("/etc/hosts") or "").splitlines())
        if listed := tuple(row[0].partition("%")[0] for row in rows if name in row[1:]):
            return Lookup(name=name, addresses=listed)
    late = Lookup(name=name, failure="no answer")
    return side_by_side([lambda: _look_up(name, options.offline)], deadline.allowance(DNS_SECONDS), late)[0]


def _look_up(name: str, offline: bool) -> Lookup:
    flags = socket.AI_NUMERICHOST if offline else 0
    try:
        entries = socket.getaddrinfo(name.encode(errors="replace"), None, type=socket.SOCK_STREAM, flags=flags)
    except OSError as error:
        unknown = error.errno in (socket.EAI_NONAME, socket.EAI_NODATA)
        return Lookup(name=name, failure="not asked" if offline else "no such name" if unknown else "no answer")
    return Lookup(name=name, addresses=tuple(dict.fromkeys(str(entry[4][0]).partition("%")[0] for entry in entries)))


@probe
def own_name(job: Job | None, script: Script | None, host: Host, options: Options, deadline: Deadline) -> OwnName:
    if job and job.rendezvous != "c10d" and not (job.nnodes > 1 and uses_gloo(job, script)):
        raise NotApplicable("this job doesn't use the machine's name")
    return OwnName(lookup=resolve(host.name, options, deadline))


@probe
def master(job: Job, interfaces: Interfaces, options: Options, deadline: Deadline) -> Master:
    if not job.master_addr:
        raise NotApplicable("the job names no master")
    lookup = resolve(job.master_addr, options, deadline)
    if not lookup.addresses:
        return Master(lookup=lookup)
    own = [address for address in lookup.addresses if address in interfaces.addresses]
    if own or lookup.loopback or "0.0.0.0" in lookup.addresses:
        return Master(lookup=lookup, local=True, source=(own or lookup.addresses)[0])
    address, source = next(((a, source) for a in lookup.addresses if (source := _source(a))), (None, None))
    if not address or options.offline or options.peers or not job.master_port or job.nnodes == 1 or job.node_rank == 0:
        return Master(lookup=lookup, source=source)
    try:
        socket.create_connection((address, job.master_port), deadline.allowance(CONNECT_SECONDS)).close()
    except TimeoutError:
        return Master(lookup=lookup, source=source, answer="silent")
    except OSError as error:
        return Master(
            lookup=lookup, source=source, answer="refused" if error.errno == errno.ECONNREFUSED else "unreachable"
        )
    return Master(lookup=lookup, source=source, answer="open")


def _source(address: str) -> str | None:
    """Connecting a datagram socket looks up the route, and sends nothing."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as trial:
            trial.connect((address, 9))
            return str(trial.getsockname()[0])
    except OSError:
        return None
