"""The InfiniBand and RoCE ports between nodes."""

from collections.abc import Iterator

from preflight.core.edits import AnyEdit, Variable
from preflight.core.findings import Finding, failed, flagged, passed, skipped, unknown, unless_rehearsed, warned
from preflight.core.plugins import check
from preflight.core.text import count, listing, quote
from preflight.facts.host import Host
from preflight.facts.job import Job
from preflight.facts.namelist import NameList
from preflight.facts.nccl import NcclSettings, NetLibraries
from preflight.facts.node import Rdma, RdmaPort
from preflight.facts.request import Options
from preflight.facts.script import Script

from ._gpus import may_set, not_read, surely_uses_nccl, uses_nccl
from ._rdma import in_use, selected, turned_off, wanted

SOCKETS = "NCCL would fall back to TCP without a word, which is far slower."
OTHER_PORTS = "NCCL would use the other ports, and can hang where nodes differ."
INSTALL_VERBS = (
    "Install it where the job runs (rdma-core, on RHEL or conda):\n  apt-get install libibverbs1 ibverbs-providers"
)


@check("infiniband")
def ports_are_up(
    rdma: Rdma, settings: NcclSettings, libraries: NetLibraries | None, job: Job | None, script: Script | None
) -> Iterator[Finding]:
    """The ports that NCCL is told to use are there and active."""
    used = in_use(rdma, settings)
    has_verbs = rdma.verbs or (libraries is not None and libraries.own_verbs)
    # A spot check can't tell, since jobs may come in containers that have the library.
    job_lacks_verbs = job is not None and not has_verbs and not settings.plugin_network
    if job and job.accelerator and job.nnodes > 1:
        yield not_read(job.accelerator)
    elif not uses_nccl(job, script):
        yield skipped("no ranks talk through NCCL")
    elif settings.values.get("NCCL_NET", "").lower() == "ib" and (not used or job_lacks_verbs):
        lack = "libibverbs is missing" if used else "NCCL has no active port"
        finding = flagged(
            f"NCCL_NET=IB, but {lack}",
            certain=surely_uses_nccl(job, script) and not may_set(script, "NCCL_"),
            cause='It would stop with "network IB not found", on one node too.',
            fix=[Variable("NCCL_NET", None)],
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
        if used and job_lacks_verbs:
            yield _no_verbs(len(used))
    elif used and job_lacks_verbs:
        yield _no_verbs(len(used))
    elif used:
        notes: tuple[str, ...] = ()
        if not has_verbs:
            notes = ("libibverbs.so.1 was not found, and NCCL uses TCP without it.",)
        names = [port.name for port in used]
        yield passed(f"{count(len(used), 'active port')}: {listing(names, 3)}", data={"ports": names}, notes=notes)
    else:
        yield skipped("there is no InfiniBand or RoCE link")


@check("infiniband")
def expected_ports(options: Options, rdma: Rdma | None, host: Host | None) -> Iterator[Finding]:
    """As many ports are active as --expect-ib-ports says."""
    expected = options.expect_ib_ports
    if not expected or rdma is None:
        return
    down = [port for port in rdma.ports if not port.active]
    active = len(rdma.ports) - len(down)
    if active >= expected:
        return
    data = {"active": active, "expected": expected, "down": [port.name for port in down]}
    if host and host.container and len(rdma.ports) < expected:  # it may have been given only some
        summary = f"this container sees {count(len(rdma.ports), 'port')}; the node's {expected} were not counted"
        yield unknown(summary, fix="run it outside the container", data=data)
        return
    summary = f"{active} of {count(expected, 'expected port')} active"
    fix = "An admin compares the driver's list with the hardware's:\n  ibstat -l; lspci -d 15b3:"
    if down:
        summary += f"; not {listing((port.name for port in down), 4)}"
        fix = f"An admin checks the cable, the switch and the subnet manager:\n  ibstat {quote(down[0].device)}"
    yield failed(summary, cause=OTHER_PORTS if active else SOCKETS, fix=fix, fault="node", data=data)


def _no_verbs(ports: int) -> Finding:
    summary = f"{count(ports, 'active port')}, but libibverbs is missing"
    return warned(summary, cause=SOCKETS, fix=INSTALL_VERBS, fault="environment")


def _problem(rdma: Rdma, settings: NcclSettings) -> Finding | None:
    """Find the first reason why NCCL would not use the ports that it is meant to."""
    names = wanted(settings)
    active = [port for port in rdma.ports if port.active]
    some_left = any(port.active for port in selected(rdma, names))
    effect = OTHER_PORTS if some_left else SOCKETS

    if missed := _missed_ports(rdma, names):
        return _down(missed, effect, active)
    absent = [name for name, ports in _named_ports(rdma, names) if not ports]
    if absent:
        summary = f"NCCL_IB_HCA names {listing(absent, 3)}, not on this node"
        return warned(summary, cause=effect, fix=[_use_only(active)], fault="environment")
    if active and not some_left:
        return warned("NCCL_IB_HCA leaves no port", cause=effect, fix=[_use_only(active)], fault="environment")
    if some_left and not rdma.openable:
        return warned(
            f"{count(len(active), 'active port')}, but /dev/infiniband is not usable",
            cause=SOCKETS,
            fix="Ask for the pod's RDMA resource, or start the container with:\n"
            "  docker run --device /dev/infiniband --ulimit memlock=-1 ...",
            fault="environment",
        )
    return None


def _missed_ports(rdma: Rdma, names: NameList) -> list[RdmaPort]:
    """List the ports that should be active and are not.

    Spare ports are normal. One is missed if it waits for a subnet manager, if it is named, or if none is up.
    """
    chosen = selected(rdma, names)
    missed = [port for port in chosen if port.state in ("INIT", "ARMED")]
    for _, ports in _named_ports(rdma, names):
        if not any(port.active for port in ports):
            missed += ports
    if not any(port.active for port in rdma.ports):
        missed += [port for port in chosen if port.link_layer == "InfiniBand"]
    return list(dict.fromkeys(missed))


def _named_ports(rdma: Rdma, names: NameList) -> Iterator[tuple[str, list[RdmaPort]]]:
    """Yield each name that NCCL_IB_HCA asks for, with the ports that it matches."""
    if names.exclude:
        return
    for name, number in names.entries:
        yield name, selected(rdma, names._replace(entries=((name, number),)))


def _use_only(ports: list[RdmaPort]) -> Variable:
    if not ports:
        return Variable("NCCL_IB_HCA", None)
    return Variable("NCCL_IB_HCA", "=" + ",".join(port.name for port in ports))


def _down(ports: list[RdmaPort], effect: str, active: list[RdmaPort]) -> Finding:
    first = ports[0]
    names = [port.name for port in ports if port.state == first.state]
    verb = "is" if len(names) == 1 else "are"
    cause = effect
    if first.state != "DOWN":
        cause = f"The link is up, but no subnet manager has configured it. {effect}"
    fix: list[str | AnyEdit] = []
    if active:
        fix += ["Use the active ports:", _use_only(active)]
    fix.append(f"An admin checks the cable, the switch and the subnet manager:\n  ibstat {quote(first.device)}")
    return warned(
        f"{listing(names, 3)} {verb} {first.state} ({first.physical})",
        cause=cause,
        fix=fix,
        fault="node",
        data={"down": [port.name for port in ports]},
    )
