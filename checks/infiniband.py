"""The InfiniBand and RoCE ports between nodes."""

from collections.abc import Iterator
from dataclasses import replace

from preflight.core.findings import Finding, flagged, passed, skipped, unless_rehearsed, warned
from preflight.core.plugins import check
from preflight.core.text import count, listing, quote
from preflight.facts.job import Job
from preflight.facts.nccl import NcclSettings
from preflight.facts.node import Rdma, RdmaPort
from preflight.facts.script import Script

from ._gpus import may_set, not_read, surely_uses_nccl, uses_nccl
from ._rdma import in_use, selected, turned_off, wanted

SOCKETS = "NCCL would fall back to TCP without a word, which is far slower."


@check("infiniband")
def ports_are_up(rdma: Rdma, settings: NcclSettings, job: Job | None, script: Script | None) -> Iterator[Finding]:
    """The ports that NCCL is told to use are there and active."""
    used = in_use(rdma, settings)
    if job and job.accelerator and job.nnodes > 1:
        yield not_read(job.accelerator)
    elif not uses_nccl(job, script):
        yield skipped("no ranks talk through NCCL")
    elif settings.values.get("NCCL_NET", "").lower() == "ib" and not used:
        finding = flagged(
            "NCCL_NET=IB, but NCCL has no active port",
            certain=surely_uses_nccl(job, script) and not may_set(script, "NCCL_"),
            cause='It would stop with "network IB not found", on one node too.',
            fix="  unset NCCL_NET",
            fault="environment",
        )
        yield unless_rehearsed(finding)
    elif job and job.nnodes == 1:
        yield skipped("the job has one node")
    elif turned_off(settings):
        yield skipped("NCCL is told not to use RDMA")
    # A rehearsal passes over TCP as well, so it can't overrule the warnings below.
    elif problem := _problem(rdma, settings):
        yield problem
    elif used:
        notes = () if rdma.verbs else ("libibverbs.so.1 was not found, and NCCL uses TCP without it.",)
        names = [port.name for port in used]
        yield passed(f"{count(len(used), 'active port')}: {listing(names, 3)}", data={"ports": names}, notes=notes)
    else:
        yield skipped("there is no InfiniBand or RoCE link")


def _problem(rdma: Rdma, settings: NcclSettings) -> Finding | None:
    names, active = wanted(settings), [port for port in rdma.ports if port.active]
    ports = selected(rdma, names)
    # Spare ports are normal. One is missed if it is named, if it waits for a subnet manager, or if none is up.
    missed = [port for port in ports if port.state in ("INIT", "ARMED")]
    absent = []
    for entry in () if names.exclude else names.entries:
        matching = selected(rdma, replace(names, entries=(entry,)))
        missed += [] if any(port.active for port in matching) else matching
        absent += [] if matching else [entry[0]]
    missed += [] if active else [port for port in ports if port.link_layer == "InfiniBand"]
    choice = "  unset NCCL_IB_HCA"
    if active:
        choice = f"  export NCCL_IB_HCA={quote('=' + ','.join(port.name for port in active))}"
    left = any(port.active for port in ports)
    effect = "NCCL would use the other ports, and can hang where nodes differ." if left else SOCKETS
    if missed:
        return _down(list(dict.fromkeys(missed)), effect, f"Use the active ports:\n{choice}\n" if active else "")
    if absent or (active and not left):
        summary = (
            f"NCCL_IB_HCA names {listing(absent, 3)}, not on this node" if absent else "NCCL_IB_HCA leaves no port"
        )
        return warned(summary, cause=effect, fix=choice, fault="environment")
    if left and not rdma.openable:
        return warned(
            f"{count(len(active), 'active port')}, but /dev/infiniband is not usable",
            cause=SOCKETS,
            fix="Ask for the pod's RDMA resource, or start the container with:\n"
            "  --device /dev/infiniband --ulimit memlock=-1",
            fault="environment",
        )
    return None


def _down(ports: list[RdmaPort], effect: str, detour: str) -> Finding:
    first = ports[0]
    names = [port.name for port in ports if port.state == first.state]
    why = "The link is up, but no subnet manager has configured it. " if first.state != "DOWN" else ""
    return warned(
        f"{listing(names, 3)} {'is' if len(names) == 1 else 'are'} {first.state} ({first.physical})",
        cause=why + effect,
        fix=f"{detour}An admin checks the cable, the switch and the subnet manager:\n  ibstat {quote(first.device)}",
        fault="node",
        data={"down": [port.name for port in ports]},
    )
