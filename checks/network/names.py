"""network: names, and the way to the master."""

from collections.abc import Iterator

from preflight.core.edits import AnyEdit, Edit
from preflight.core.findings import Finding, flagged, passed, unknown, warned
from preflight.core.plugins import check
from preflight.core.text import listing, quote
from preflight.facts.job import Job
from preflight.facts.network import Interfaces, Lookup, Master, OwnName
from preflight.facts.script import Script

from .._gpus import may_set

NAME_THE_MASTER = ("Give the first node's address, as the others reach it:", Edit("master_addr", "ADDRESS"))
ANSWERS = {"open": "is listening", "refused": "is up, and not listening yet", None: "has a route"}


@check("network")
def own_name_resolves(job: Job | None, name: OwnName, interfaces: Interfaces) -> Iterator[Finding]:
    """The machine's name and the master's resolve, and the master can be reached."""
    lookup = name.lookup
    name_is_needed = job is None or (job.rendezvous == "c10d" and not job.local_addr)
    if not lookup.failure or not name_is_needed:
        return
    if lookup.failure == "not asked":
        yield unknown(f"{lookup.name} is not in /etc/hosts, and DNS was not asked", fix="drop --offline")
        return

    route = interfaces.named(interfaces.default_route)
    address = "127.0.0.1"
    if job and job.nnodes > 1 and route:
        address = route.address
    add_to_hosts = f"  echo {quote(f'{address} {lookup.name}')} >> /etc/hosts"
    fix: list[str | AnyEdit] = ["Add the name, as root:", add_to_hosts]
    if job:
        fix = ["Give torchrun an address:", Edit("local_addr", address), "Or add the name, as root:", add_to_hosts]
    yield flagged(
        f"this machine's name, {lookup.name}, does not resolve",
        certain=job is not None and _surely_hangs_on(lookup, job),
        cause="A c10d or standalone rendezvous gives that name to the ranks, and they would hang looking for it.",
        fix=fix,
        fault="environment",
    )


@check("network")
def master_is_reachable(job: Job, master: Master, name: OwnName | None, script: Script | None) -> Iterator[Finding]:
    lookup = master.lookup
    hosts_the_rendezvous = job.nnodes == 1 or (job.node_rank == 0 and not job.hosts)
    if lookup.failure:
        yield _unresolved_master(job, lookup, script)
    elif master.local:
        yield from _local_master(job, lookup, name)
    elif hosts_the_rendezvous:
        yield warned(
            f"the master, {lookup.name}, is not an address of this machine",
            cause="This node hosts the rendezvous. Unless that address leads back here, the ranks would time out.",
            fix=NAME_THE_MASTER,
        )
    else:
        yield _remote_master(job, master, script)


def _surely_hangs_on(lookup: Lookup, job: Job) -> bool:
    """With several nodes, a name may still appear, as a pod's does."""
    return job.nnodes == 1 and job.distributed and lookup.failure == "no such name"


def _surely_goes_to_master(job: Job, script: Script | None) -> bool:
    """Where only the ranks go there, the script may name another master, or need none."""
    if job.launcher.meets_before_ranks:
        return True
    needs_none = script is not None and script.distributed is False
    return not needs_none and not may_set(script, "MASTER_ADDR")


def _unresolved_master(job: Job, lookup: Lookup, script: Script | None) -> Finding:
    if lookup.failure == "not asked":
        return unknown(f"the master {lookup.name} was not looked up", fix="drop --offline")
    if lookup.name in job.hosts:
        return unknown(f"{lookup.name} does not resolve, but may be an alias that ssh knows", fix="pass --master-addr")
    return flagged(
        f"the master's name, {lookup.name}, does not resolve",
        certain=_surely_goes_to_master(job, script) and _surely_hangs_on(lookup, job),
        cause="The ranks would wait for it until the rendezvous times out. A pod's name appears only once it runs.",
        fix=NAME_THE_MASTER,
        transient=job.nnodes > 1,
    )


def _local_master(job: Job, lookup: Lookup, name: OwnName | None) -> Iterator[Finding]:
    if job.rendezvous == "static" and job.node_rank and not job.hosts:
        yield warned(
            f"node {job.node_rank} would look for the master on itself, at {lookup.name}",
            cause="Only node 0 listens. Unless it runs on this machine too, the rendezvous would time out.",
            fix=NAME_THE_MASTER,
        )
    guesses_the_host = job.rendezvous == "c10d" and job.is_host is None
    if guesses_the_host and name and _looks_like_another_machine(lookup, name.lookup):
        own = name.lookup
        yield warned(
            f"torchrun would not know {lookup.name} as this machine",
            cause=f"It looks only at {own.name} ({listing(own.addresses, 2)}), so no node would host the store.",
            fix=["On this node alone, add:", Edit("is_host", True)],
        )


def _looks_like_another_machine(master: Lookup, own: Lookup) -> bool:
    if master.loopback or master.name == own.name or not own.addresses:
        return False
    return set(own.addresses).isdisjoint(master.addresses)


def _remote_master(job: Job, master: Master, script: Script | None) -> Finding:
    addresses = master.lookup.addresses
    place = f"{master.lookup.name}:{job.master_port}"
    if master.source is None:
        return flagged(
            f"there is no route to the master, {listing(addresses, 2)}",
            certain=_surely_goes_to_master(job, script) and job.node_rank is not None,
            cause='Every attempt to join would end in "Network is unreachable".',
            fix=[*NAME_THE_MASTER, f"Or look at the routes:\n  ip route get {addresses[0]}"],
            fault="environment",
        )
    if master.answer in ("silent", "unreachable"):
        return warned(
            f"the master, {place}, does not answer",
            cause="It may not be up yet. If it is, a firewall drops the port, and the rendezvous would time out.",
            fix="Have every node test the way to the others:\n  preflight run --peers -- ...",
            fault="environment",
            transient=True,
        )
    return passed(f"the master, {place}, {ANSWERS[master.answer]}", notable=True)
