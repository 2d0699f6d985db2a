"""network: names, and the way to the master."""

from collections.abc import Iterator

from preflight.core.findings import Finding, flagged, passed, unknown, warned
from preflight.core.plugins import check
from preflight.core.text import listing, quote
from preflight.facts.job import Job
from preflight.facts.network import Interfaces, Master, OwnName
from preflight.facts.script import Script

from .._gpus import may_set


@check("network")
def own_name_resolves(job: Job | None, name: OwnName, interfaces: Interfaces) -> Iterator[Finding]:
    """The machine's name and the master's resolve, and the master can be reached."""
    lookup = name.lookup
    if not lookup.failure or (job and (job.rendezvous != "c10d" or job.local_addr)):
        return
    if lookup.failure == "not asked":
        yield unknown(f"{lookup.name} is not in /etc/hosts, and DNS was not asked", fix="drop --offline")
        return
    route = interfaces.named(interfaces.default_route)
    alone = not job or job.nnodes == 1
    address = "127.0.0.1" if alone or not route else route.address
    flag = f"Give torchrun an address:\n  {_local_address(job, address)}\nOr a" if job else "A"
    yield flagged(
        f"this machine's name, {lookup.name}, does not resolve",
        certain=bool(job and alone and job.distributed and lookup.failure == "no such name"),
        cause="A c10d or standalone rendezvous gives that name to the ranks, and they would hang looking for it.",
        fix=f"{flag}dd the name, as root:\n  echo {quote(f'{address} {lookup.name}')} >> /etc/hosts",
        fault="environment",
    )


@check("network")
def master_is_reachable(job: Job, master: Master, name: OwnName | None, script: Script | None) -> Iterator[Finding]:
    lookup, place = master.lookup, f"{master.lookup.name}:{job.master_port}"
    again = "Give the first node's address, as the others reach it:\n  " + _master_flag(job)
    # torchrun's agent goes there before any script runs. Under the other launchers only the ranks do.
    ranks_may_go_elsewhere = may_set(script, "MASTER_ADDR") or bool(script and script.distributed is False)
    needed = job.launcher.meets_before_ranks or not ranks_may_go_elsewhere
    if lookup.failure == "not asked":
        yield unknown(f"the master {lookup.name} was not looked up", fix="drop --offline")
    elif lookup.failure and job.hosts and lookup.name in job.hosts:
        yield unknown(f"{lookup.name} does not resolve, but may be an alias that ssh knows", fix="pass --master-addr")
    elif lookup.failure:
        yield flagged(
            f"the master's name, {lookup.name}, does not resolve",
            certain=needed and job.nnodes == 1 and job.distributed and lookup.failure == "no such name",
            cause="The ranks would wait for it until the rendezvous times out. A pod's name appears only once it runs.",
            fix=again,
            transient=job.nnodes > 1,
        )
    elif master.local:
        yield from _local_master(job, master, name, again)
    elif job.nnodes == 1 or (job.node_rank == 0 and not job.hosts):
        yield warned(
            f"the master, {lookup.name}, is not an address of this machine",
            cause="This node hosts the rendezvous. Unless that address leads back here, the ranks would time out.",
            fix=again,
        )
    elif master.source is None:
        yield flagged(
            f"there is no route to the master, {listing(lookup.addresses, 2)}",
            certain=needed and job.node_rank is not None,
            cause='Every attempt to join would end in "Network is unreachable".',
            fix=f"{again}\nOr look at the routes:\n  ip route get {lookup.addresses[0]}",
            fault="environment",
        )
    elif master.answer in ("silent", "unreachable"):
        yield warned(
            f"the master, {place}, does not answer",
            cause="It may not be up yet. If it is, a firewall drops the port, and the rendezvous would time out.",
            fix="Have every node test the way to the others:\n  preflight run --peers -- ...",
            fault="environment",
            transient=True,
        )
    else:
        state = {"open": "is listening", "refused": "is up, and not listening yet"}.get(
            master.answer or "", "has a route"
        )
        yield passed(f"the master, {place}, {state}", notable=True)


def _local_master(job: Job, master: Master, name: OwnName | None, again: str) -> Iterator[Finding]:
    lookup = master.lookup
    if job.rendezvous == "static" and job.node_rank and not job.hosts:
        yield warned(
            f"node {job.node_rank} would look for the master on itself, at {lookup.name}",
            cause="Only node 0 listens. Unless it runs on this machine too, the rendezvous would time out.",
            fix=again,
        )
    elif job.rendezvous == "c10d" and job.is_host is None and name and not lookup.loopback:
        own = name.lookup
        if lookup.name != own.name and own.addresses and not set(own.addresses) & set(lookup.addresses):
            yield warned(
                f"torchrun would not know {lookup.name} as this machine",
                cause=f"It looks only at {own.name} ({listing(own.addresses, 2)}), so no node would host the store.",
                fix=f"On this node alone, add:\n  {_is_host(job)}",
            )


def _local_address(job: Job, address: str) -> str:
    """torchrun reads the variable also behind a command that takes none of its flags."""
    if job.launcher.name == "torchrun":
        return f"--local_addr={address}"
    return f"export PET_LOCAL_ADDR={address}"


def _is_host(job: Job) -> str:
    takes_flags = job.launcher.takes_flag("master_port")
    return "--rdzv_conf=is_host=1" if takes_flags else "export PET_RDZV_CONF=is_host=1"


def _master_flag(job: Job) -> str:
    if job.launcher.counts_all_nodes:
        return "--main_process_ip ADDRESS"
    if "rdzv_endpoint" in job.launcher.with_port(1):
        return f"--rdzv_endpoint=ADDRESS:{job.master_port}"
    return "--master_addr=ADDRESS" if job.launcher.takes_flag("master_port") else "MASTER_ADDR=ADDRESS"
