"""port: the rendezvous port, and what this launcher does when it is taken."""

from collections.abc import Iterator
from typing import Any

from preflight.core.findings import Finding, failed, flagged, passed, unknown, warned
from preflight.core.plugins import check
from preflight.facts.job import Job
from preflight.facts.network import Master, Port
from preflight.facts.processes import Processes

IN_USE = 'The launch would die of "Address already in use".'


@check("port")
def port_is_free(job: Job | None, port: Port, master: Master | None, processes: Processes | None) -> Iterator[Finding]:
    """The rendezvous port that this launcher will bind is free."""
    if job and not job.master_port:
        usual = f"; the usual {port.number} is {_state(port)}" if port.state != "free" else ""
        yield unknown(f"the job's port was not seen{usual}", fix="pass --master-port")
    elif job and not _binds_here(job, master):
        yield passed(f"another {'task' if job.per_task else 'node'} binds {job.master_port}")
    elif port.state == "free":
        yield passed(f"{port.number} is free", data={"port": port.number})
    elif job is None:
        yield _spot(port, processes)
    else:
        yield _taken(job, port, processes)


@check("port")
def no_fixed_port(job: Job) -> Iterator[Finding]:
    if job.spawned_at and not job.binds_a_fixed_port:
        yield unknown(f"the script starts its own ranks ({job.spawned_at})", fix="pass --master-port")
    elif not job.binds_a_fixed_port:
        picks = job.rendezvous != "none"
        yield passed(f"{job.launcher.name} picks a free port" if picks else "a single process binds no port")


def _binds_here(job: Job, master: Master | None) -> bool:
    if job.is_host is not None:
        return job.is_host
    if job.node_rank is not None and job.rendezvous != "c10d":
        return job.node_rank == 0
    return master.local if master else job.nnodes == 1


def _state(port: Port) -> str:
    if port.holder:
        return f"held by pid {port.holder.pid}"
    if port.state == "closing":
        return "held by closed connections for up to a minute"
    return f"held by a process of {port.user}" if port.user else "in use"


def _data(port: Port) -> dict[str, Any]:
    holder = port.holder and {name: getattr(port.holder, name) for name in ("pid", "user", "age", "command")}
    return {"port": port.number, "holder": holder, "spare": port.spare}


def _spot(port: Port, processes: Processes | None) -> Finding:
    """A running job is what a node is for."""
    summary = f"{port.number} is {_state(port)}"
    if processes and port.holder and (leftover := processes.leftover(port.holder.pid)):
        cause = f"It is left from an earlier run: {port.holder.describe()}. The next job on the default port would die."
        return warned(
            summary, cause=cause, fix=f"  {processes.clean_command([leftover])}", fault="node", data=_data(port)
        )
    return passed(summary, notable=True, data=_data(port), notes=(port.holder.describe(),) if port.holder else ())


def _taken(job: Job, port: Port, processes: Processes | None) -> Finding:
    holder, summary = port.holder, f"{port.number} is {_state(port)}"
    everywhere = ", the same on every node" if job.nnodes > 1 else ""
    place = ", before the script's name" if job.launcher.takes_flag("master_port") and not job.framework else ""
    move = f"Use a free port{everywhere}{place}:\n  {job.launcher.with_port(port.spare or 'PORT')}"
    if port.state == "forbidden":
        return failed(
            f"binding port {port.number} is not permitted",
            cause="Ports below 1024 are root's.",
            fix=move,
            data=_data(port),
        )
    if job.if_port_taken == "moves" and port.state == "listening":
        return passed(f"{summary}, so {job.launcher.name} picks a free one", data=_data(port))
    if holder and holder.sibling:
        return passed(f"{port.number} is held by another task of this job", data=_data(port))
    leftover = processes.leftover(holder.pid) if processes and holder else None
    effect, certain = IN_USE, job.if_port_taken != "unknown"
    if job.if_port_taken == "joins" and port.state == "listening":
        is_store = holder is None or holder.launcher or leftover is not None
        is_store |= bool(holder and processes and holder.pid in processes.ranks)  # deepspeed's rank 0 hosts one
        if (
            holder
            and is_store
            and not leftover
            and job.rendezvous_id not in ("none", *holder.command.replace("=", " ").split())
        ):
            return passed(f"{summary}, whose store this job can share", data=_data(port))
        effect = "The launcher would take it for its own store, and " + (
            "may join that job or die with it." if is_store else "hang."
        )
        certain = not is_store
    who = (
        f"The holder is {holder.describe()}."
        if holder
        else "The holder is in another container, or closed to this user."
    )
    if leftover and processes:
        who = f"{'A suspended' if leftover.suspended else 'An earlier'} run left it: {leftover.process.describe()}."
        move = f"End it:\n  {processes.clean_command([leftover])}\nOr u{move[1:]}"
    if "MASTER_PORT" in job.env and job.launcher.takes_flag("master_port") and "master_port" not in job.sources:
        effect += f" {job.launcher.name} ignores the MASTER_PORT variable."
    return flagged(
        summary,
        certain=certain,
        cause=effect if port.state == "closing" else f"{effect} {who}",
        fix=move,
        fault="node" if leftover else "environment",
        transient=leftover is None,
        data=_data(port),
    )
