"""network: the interface that NCCL or gloo will choose."""

from collections.abc import Iterator
from typing import Any

from preflight.core.findings import Finding, flagged, passed, skipped, unknown, unless_rehearsed
from preflight.core.plugins import check
from preflight.core.text import listing, quote
from preflight.facts.accelerators import AMD
from preflight.facts.job import Job
from preflight.facts.nccl import NcclLibrary, NcclSettings
from preflight.facts.network import Interface, Interfaces, Master, OwnName, uses_gloo
from preflight.facts.script import Script

from .._gpus import may_set, not_read, surely_uses_nccl

NCCL, GLOO = "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"
# Bridges, tunnels and management links, which seldom reach the other nodes.
INTERNAL = ("docker", "br-", "veth", "virbr", "cni", "flannel", "cali", "cilium", "kube-", "nodelocaldns", "lxc", "lxd",
            "podman", "vmnet", "tun", "tailscale", "wg", "zt", "usb", "idrac")  # fmt: skip


@check("network")
def nccl_interface(
    job: Job | None,
    interfaces: Interfaces,
    settings: NcclSettings,
    library: NcclLibrary | None,
    master: Master | None,
    script: Script | None,
) -> Iterator[Finding]:
    """NCCL and gloo choose an interface that works, names resolve, and the master can be reached."""
    without_nccl = script and (script.backend == "gloo" or script.distributed is False or script.cpu_only)
    if job and (job.on_cpu or without_nccl or (job.rendezvous == "none" and not job.distributed)):
        yield skipped("NCCL is not used")
        return
    if job and job.accelerator and job.accelerator != AMD:  # AMD's RCCL reads NCCL's variables
        yield not_read(job.accelerator)
        return
    if NCCL in settings.scripted and NCCL not in settings.values:
        yield unknown(f"the script computes {NCCL}")
        return
    if settings.values.get("NCCL_COMM_ID"):
        yield unknown("NCCL_COMM_ID chooses the interface", fix="pass --live")
        return
    across = _across_machines(job, master)
    chosen = interfaces.for_nccl(settings, library.version if library else None)
    best, wanted = _best(interfaces, master), settings.values.get(NCCL, "")
    file = settings.files.get(NCCL) or (job and job.sources.get(f"${NCCL}"))
    if script and NCCL in settings.scripted:
        file = script.path.name
    origin = f" in {file}" if file else ""
    sure = surely_uses_nccl(job, script) and not may_set(script, NCCL, "NCCL_SOCKET_FAMILY", "NCCL_COMM_ID")
    if not chosen:
        usable = [each for each in interfaces.all if each.addresses and each.running]
        yield flagged(
            f"{NCCL}={wanted}{origin} matches no interface"
            if len(wanted) > 1
            else "no interface has an address for NCCL",
            certain=sure,
            cause='NCCL would stop with "Bootstrap : no socket interface found", even on one node. '
            f"Those with an address: {listing(usable) or 'none'}.",
            **_use(NCCL, best, job, script),
        )
    elif trouble := _trouble(chosen[0], best, across, len(wanted) > 1, master):
        cut_off = chosen[0].loopback or not chosen[0].running
        why = (
            f"{NCCL}={wanted}{origin} selects it first."
            if len(wanted) > 1
            else "NCCL takes the first in the kernel's list."
        )
        finding = flagged(
            f"NCCL would use {chosen[0]}, {trouble}",
            certain=sure and across and cut_off and not _may_be_one_machine(job, master),
            cause=f"{why} The ranks would hang, or fail to connect, in the first collective.",
            **_use(NCCL, best, job, script),
        )
        yield unless_rehearsed(finding, between_nodes=across)
    else:
        notes = (f"its socket transport may also use {listing(chosen[1:])}",) if chosen[1:] else ()
        yield passed(f"NCCL will use {chosen[0]}", notable=across, data={"interface": chosen[0].name}, notes=notes)


def _across_machines(job: Job | None, master: Master | None) -> bool:
    """Several "nodes" whose master is 127.0.0.1 are a trial on one machine."""
    on_one = bool(job and job.master_addr in ("localhost", "127.0.0.1", "::1") and job.node_rank != 0)
    return bool(job and job.min_nodes > 1 and not on_one and not (job.per_task and master and master.local))


def _may_be_one_machine(job: Job | None, master: Master | None) -> bool:
    """Whether the "nodes" may all be here: the master is loopback, or is local to a node other than the first."""
    return bool(job and master and master.local and (master.lookup.loopback or job.node_rank))


def _trouble(chosen: Interface, best: Interface | None, across: bool, asked: bool, master: Master | None) -> str:
    if not chosen.up or (across and not chosen.running):
        return "which is down"
    if not across:
        return ""
    if chosen.loopback:
        return "which no other node can reach"
    route_is_known = bool(master and master.source and not master.lookup.loopback)
    if chosen == best or best is None:
        return ""
    if chosen.name.startswith(INTERNAL) or chosen.address.startswith(("169.254.", "fe80:")):
        return "which may not reach the other nodes"
    return (
        "which is not the route to the master"
        if route_is_known and not asked and not chosen.name.startswith("ib")
        else ""
    )


def _best(interfaces: Interfaces, master: Master | None) -> Interface | None:
    """The route to the master, else the default route, else the first ordinary interface."""
    ordinary = (each for each in interfaces.all if each.addresses and not each.name.startswith(INTERNAL))
    candidates = (
        interfaces.holding(master.source if master else None),
        interfaces.named(interfaces.default_route),
        *ordinary,
    )
    return next((each for each in candidates if each and each.running and not each.loopback), None)


def _use(variable: str, best: Interface | None, job: Job | None, script: Script | None) -> dict[str, Any]:
    value = ("=" if variable == NCCL else "") + (best.name if best else "lo")  # NCCL's = asks for the exact name
    if script and variable in script.environment:
        line = f'os.environ["{variable}"] = {value!r}'
        return {"fix": f"Name the right one in {quote(script.path.name)}:\n  {line}", "fault": "environment"}
    if file := job and job.sources.get(f"${variable}"):  # the launcher's file overrules the environment
        return {"fix": f"Name the right one in {quote(file)}:\n  {variable}={value}", "fault": "environment"}
    fix = f"Name the right one:\n  export {variable}={quote(value)}"
    return {"fix": fix, "fault": "environment", "data": {"set": {variable: value}} if best else {}}


@check("network")
def gloo_interface(
    job: Job, interfaces: Interfaces, name: OwnName | None, master: Master | None, script: Script | None
) -> Iterator[Finding]:
    if not uses_gloo(job, script) or (script and GLOO in script.environment):
        return
    best, wanted = _best(interfaces, master), job.env.get(GLOO, "")
    usable = [each.name for each in interfaces.all if each.addresses]
    if len(wanted) > 1 and (absent := [each for each in wanted.split(",") if each and each not in usable]):
        asked_for = uses_gloo(job, None)  # the script's own group may not be reached
        yield flagged(
            f"{GLOO} names {listing(absent)}, which has no address here",
            certain=job.distributed and asked_for and not may_set(script, GLOO),
            cause=f'Gloo takes exact names, and would stop with "Unable to find address". Here: {listing(usable)}.',
            **_use(GLOO, best, job, script),
        )
    elif (
        len(wanted) <= 1
        and name
        and _across_machines(job, master)
        and (name.lookup.loopback or name.lookup.failure == "no such name")
    ):
        yield flagged(
            "gloo would listen on loopback, which no other node can reach",
            certain=False,
            cause=f"It binds to this machine's name, {name.lookup.name}, "
            f"which resolves to {listing(name.lookup.addresses) or 'nothing'}.",
            **_use(GLOO, best, job, script),
        )
    else:
        yield passed(f"gloo will use {wanted if len(wanted) > 1 else 'the address of the host name'}")
