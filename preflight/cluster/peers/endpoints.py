"""Where this node's backend will listen."""

import socket
from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from preflight.facts.job import Job
from preflight.facts.network import Interface, Interfaces, Lookup
from preflight.facts.peers import Endpoint
from preflight.facts.rehearsal import VARIABLES, Backend, Transport

Choice = tuple[Interface | None, str]  # an interface and its address; None and "" where there is none


def endpoints(job: Job, transport: Transport, interfaces: Interfaces, own_name: Lookup) -> Iterator[Endpoint]:
    """Yield that of the job's backend, that of the other if the user chose an interface for it, and c10d's."""
    for backend in get_args(Backend):
        variable = VARIABLES[backend]
        used = backend == transport.backend
        if used or transport.setting(variable):
            needed = used and variable not in transport.scripted and not job.accelerator
            yield replace(_endpoint(backend, transport, interfaces, own_name), needed=needed)
    if job.rendezvous == "c10d":
        yield Endpoint(purpose="store", address=job.local_addr or socket.getfqdn())


def _endpoint(backend: Backend, transport: Transport, interfaces: Interfaces, own_name: Lookup) -> Endpoint:
    wanted = transport.setting(VARIABLES[backend])
    if backend == "nccl":
        chosen, address = _nccl_choice(transport, interfaces)
    elif wanted:
        chosen, address = _named_choice(wanted, interfaces)
    else:
        chosen, address = _gloo_default(interfaces, own_name)
    endpoint = Endpoint(purpose=backend, address=address, interface=wanted)
    if chosen:
        endpoint = replace(endpoint, interface=chosen.name)
    if chosen and not chosen.loopback:
        endpoint = replace(endpoint, mtu=chosen.mtu)
    better = transport.towards_master
    if better and better != chosen:
        endpoint = replace(endpoint, better=better.name, better_address=better.address)
    return endpoint


def _nccl_choice(transport: Transport, interfaces: Interfaces) -> Choice:
    candidates = interfaces.for_nccl(transport.settings, transport.nccl)
    if not candidates:
        return None, ""
    chosen = candidates[0]
    only_ipv6 = transport.setting("NCCL_SOCKET_FAMILY") == "AF_INET6"
    for address in chosen.addresses:
        if ":" in address or not only_ipv6:
            return chosen, address.partition("/")[0]
    return chosen, ""


def _named_choice(names: str, interfaces: Interfaces) -> Choice:
    chosen = interfaces.named(names.partition(",")[0])
    if not chosen:
        return None, ""
    return chosen, chosen.address


def _gloo_default(interfaces: Interfaces, own_name: Lookup) -> Choice:
    """Take the first address of its name that gloo can bind, else loopback [ProcessGroupGloo createDefaultDevice]."""
    address = "127.0.0.1"
    for candidate in own_name.addresses:
        if candidate in interfaces.addresses or candidate.startswith("127."):
            address = candidate
            break
    return interfaces.holding(address) or interfaces.named("lo"), address
