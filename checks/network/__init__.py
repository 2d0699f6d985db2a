"""network: the interface that NCCL or gloo will choose."""

from collections.abc import Iterator, Sequence
from typing import Any

from preflight.core.edits import Variable
from preflight.core.findings import Finding, flagged, passed, skipped, unknown, unless_rehearsed, warned
from preflight.core.plugins import check
from preflight.core.text import listing, quote
from preflight.facts.accelerators import AMD
from preflight.facts.job import Job
from preflight.facts.nccl import NcclLibrary, NcclSettings
from preflight.facts.network import Interface, Interfaces, Master, OwnName, uses_gloo
from preflight.facts.script import Script

from .._gpus import may_set, not_read, surely_uses_nccl

NCCL = "NCCL_SOCKET_IFNAME"
GLOO = "GLOO_SOCKET_IFNAME"
# Bridges, tunnels and management links, which seldom reach the other nodes.
INTERNAL = ("docker", "br-", "veth", "virbr", "cni", "flannel", "cali", "cilium", "kube-", "nodelocaldns", "lxc", "lxd",
            "podman", "vmnet", "tun", "tailscale", "wg", "zt", "usb", "idrac")  # fmt: skip
LINK_LOCAL = ("169.254.", "fe80:")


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
    unjudged = _why_not_judged(job, settings, script)
    if unjudged:
        yield unjudged
        return
    chosen = interfaces.for_nccl(settings, library.version if library else None)
    best = _best(interfaces, master)
    asked = _asked_for(job, settings, script)
    sure = surely_uses_nccl(job, script) and not may_set(script, NCCL, "NCCL_SOCKET_FAMILY", "NCCL_COMM_ID")
    if not chosen:
        usable = [interface for interface in interfaces.all if interface.addresses and interface.running]
        yield flagged(
            f"{asked} matches no interface" if asked else "no interface has an address for NCCL",
            certain=sure,
            cause='NCCL would stop with "Bootstrap : no socket interface found", even on one node. '
            f"Those with an address: {listing(usable) or 'none'}.",
            **_use(NCCL, best, job, script),
        )
        return

    first = chosen[0]
    across = _across_machines(job, master)
    flaw = _flaw(first, best, across, bool(asked), master)
    if flaw:
        cut_off = first.loopback or not first.running
        why = f"{asked} selects it first." if asked else "NCCL takes the first in the kernel's list."
        finding = flagged(
            f"NCCL would use {first}, {flaw}",
            certain=sure and across and cut_off and not _may_be_one_machine(job, master),
            cause=f"{why} The ranks would hang, or fail to connect, in the first collective.",
            **_use(NCCL, best, job, script),
        )
        yield unless_rehearsed(finding, between_nodes=across)
    else:
        yield passed(f"NCCL will use {first}", notable=across, data={"interface": first.name}, notes=_others(chosen))


@check("network")
def gloo_interface(
    job: Job, interfaces: Interfaces, name: OwnName | None, master: Master | None, script: Script | None
) -> Iterator[Finding]:
    if not uses_gloo(job, script) or (script and GLOO in script.environment):
        return
    best = _best(interfaces, master)
    wanted = job.env.get(GLOO, "")
    if _is_set(wanted):
        usable = [interface.name for interface in interfaces.all if interface.addresses]
        absent = [each for each in wanted.split(",") if each and each not in usable]
        if not absent:
            yield passed(f"gloo will use {wanted}")
            return
        asked_for = uses_gloo(job, None)  # the script's own group may not be reached
        yield flagged(
            f"{GLOO} names {listing(absent)}, which has no address here",
            certain=job.distributed and asked_for and not may_set(script, GLOO),
            cause=f'Gloo takes exact names, and would stop with "Unable to find address". Here: {listing(usable)}.',
            **_use(GLOO, best, job, script),
        )
    elif name and _across_machines(job, master) and _falls_to_loopback(name):
        yield warned(
            "gloo would listen on loopback, which no other node can reach",
            cause=f"It binds to this machine's name, {name.lookup.name}, "
            f"which resolves to {listing(name.lookup.addresses) or 'nothing'}.",
            **_use(GLOO, best, job, script),
        )
    else:
        yield passed("gloo will use the address of the host name")


def _why_not_judged(job: Job | None, settings: NcclSettings, script: Script | None) -> Finding | None:
    """The finding for a job whose choice of interface doesn't matter, or can't be seen."""
    if job and not _may_use_nccl(job, script):
        return skipped("NCCL is not used")
    if job and job.accelerator and job.accelerator != AMD:  # AMD's RCCL reads NCCL's variables
        return not_read(job.accelerator)
    if NCCL in settings.scripted and NCCL not in settings.values:
        return unknown(f"the script computes {NCCL}")
    if settings.values.get("NCCL_COMM_ID"):
        return unknown("NCCL_COMM_ID chooses the interface", fix="pass --live")
    return None


def _may_use_nccl(job: Job, script: Script | None) -> bool:
    if script and (script.backend == "gloo" or script.distributed is False or script.cpu_only):
        return False
    lone_process = job.rendezvous == "none" and not job.distributed
    return not job.on_cpu and not lone_process


def _is_set(value: str) -> bool:
    """NCCL and torch both ignore a value of one character."""
    return len(value) > 1


def _asked_for(job: Job | None, settings: NcclSettings, script: Script | None) -> str:
    """The variable with its value and the file that sets it, for a message. Empty where it is not set."""
    wanted = settings.values.get(NCCL, "")
    if not _is_set(wanted):
        return ""
    file = settings.files.get(NCCL)
    if not file and job:
        file = job.sources.get(f"${NCCL}")
    if script and NCCL in settings.scripted:
        file = script.path.name
    if file:
        return f"{NCCL}={wanted} in {file}"
    return f"{NCCL}={wanted}"


def _others(chosen: Sequence[Interface]) -> tuple[str, ...]:
    if len(chosen) == 1:
        return ()
    return (f"its socket transport may also use {listing(chosen[1:])}",)


def _falls_to_loopback(name: OwnName) -> bool:
    return name.lookup.loopback or name.lookup.failure == "no such name"


def _across_machines(job: Job | None, master: Master | None) -> bool:
    """Whether the ranks are on several machines. Several "nodes" whose master is 127.0.0.1 are a trial on one."""
    if job is None or job.min_nodes == 1:
        return False
    is_trial = job.master_addr in ("localhost", "127.0.0.1", "::1") and job.node_rank != 0
    task_beside_master = job.per_task and master is not None and master.local
    return not is_trial and not task_beside_master


def _may_be_one_machine(job: Job | None, master: Master | None) -> bool:
    """Whether the "nodes" may all be here: the master is loopback, or is local to a node other than the first."""
    if job is None or master is None or not master.local:
        return False
    return master.lookup.loopback or bool(job.node_rank)


def _flaw(chosen: Interface, best: Interface | None, across: bool, asked: bool, master: Master | None) -> str:
    """What is wrong with the interface that NCCL chooses, if anything."""
    if not chosen.up or (across and not chosen.running):
        return "which is down"
    if not across:
        return ""
    if chosen.loopback:
        return "which no other node can reach"
    if best is None or chosen == best:
        return ""
    if chosen.name.startswith(INTERNAL) or chosen.address.startswith(LINK_LOCAL):
        return "which may not reach the other nodes"
    route_is_known = master is not None and master.source is not None and not master.lookup.loopback
    if route_is_known and not asked and not chosen.name.startswith("ib"):
        return "which is not the route to the master"
    return ""


def _best(interfaces: Interfaces, master: Master | None) -> Interface | None:
    """The route to the master, else the default route, else the first ordinary interface."""
    ordinary = [each for each in interfaces.all if each.addresses and not each.name.startswith(INTERNAL)]
    return interfaces.towards(master, otherwise=ordinary)


def _use(variable: str, best: Interface | None, job: Job | None, script: Script | None) -> dict[str, Any]:
    """The fields of a finding that tells the user to name the best interface."""
    value = best.name if best else "lo"
    if variable == NCCL:
        value = f"={value}"  # NCCL's = asks for the exact name
    if script and variable in script.environment:
        line = f'os.environ["{variable}"] = {value!r}'
        return {"fix": f"Name the right one in {quote(script.path.name)}:\n  {line}", "fault": "environment"}
    edit = Variable(variable, value)
    file = job.sources.get(f"${variable}") if job else None
    if file:  # the launcher's file overrules the environment, so --fix can't help
        return {"fix": ["Name the right one:", edit], "fault": "environment"}
    data = {"set": {variable: value}} if best else {}
    return {"fix": ["Name the right one:", edit], "fault": "environment", "data": data}
