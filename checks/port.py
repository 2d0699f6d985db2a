"""port: the rendezvous port, and what this launcher does when it is taken."""

from collections.abc import Iterator
from typing import Any

from preflight.core.edits import AnyEdit, Edit
from preflight.core.findings import Finding, failed, flagged, passed, unknown, warned
from preflight.core.plugins import check
from preflight.facts.job import Job
from preflight.facts.network import Master, Port
from preflight.facts.processes import Leftover, Process, Processes


@check("port")
def port_is_free(job: Job | None, port: Port, master: Master | None, processes: Processes | None) -> Iterator[Finding]:
    """The rendezvous port that this launcher will bind is free."""
    if job and not job.master_port:
        summary = "the job's port was not seen"
        if port.state != "free":
            summary += f"; the usual {_state(port)}"
        yield unknown(summary, fix="pass --master-port")
    elif job and not _binds_here(job, master):
        other = "task" if job.per_task else "node"
        yield passed(f"another {other} binds {job.master_port}")
    elif port.state == "free":
        yield passed(f"{port.number} is free", data={"port": port.number})
    elif job is None:
        yield _taken_on_node(port, processes)
    else:
        yield _taken_for_job(job, port, processes)


@check("port")
def no_fixed_port(job: Job) -> Iterator[Finding]:
    if job.binds_a_fixed_port:
        return
    if job.spawned_at:
        yield unknown(f"the script starts its own ranks ({job.spawned_at})", fix="pass --master-port")
    elif job.rendezvous == "none":
        yield passed("a single process binds no port")
    else:
        yield passed(f"{job.launcher.name} picks a free port")


def _binds_here(job: Job, master: Master | None) -> bool:
    if job.is_host is not None:
        return job.is_host
    if job.node_rank is not None and job.rendezvous != "c10d":
        return job.node_rank == 0
    if master:
        return master.local
    return job.nnodes == 1


def _taken_on_node(port: Port, processes: Processes | None) -> Finding:
    """Judge a taken port where there is no job to check. A running job is what a node is for."""
    if port.holder is None:
        return passed(_state(port), notable=True, data=_data(port))
    leftover = processes.leftover(port.holder.pid) if processes else None
    if not processes or not leftover:
        return passed(_state(port), notable=True, data=_data(port), notes=(port.holder.describe(),))
    return warned(
        _state(port),
        cause=f"It is left from an earlier run: {port.holder.describe()}. The next job on the default port would die.",
        fix=f"  {processes.clean_command([leftover])}",
        fault="node",
        data=_data(port),
    )


def _taken_for_job(job: Job, port: Port, processes: Processes | None) -> Finding:
    if port.state == "forbidden":
        return failed(
            f"binding port {port.number} is not permitted",
            cause="Ports below 1024 are root's.",
            fix=_move("Use", job, port),
            data=_data(port),
        )
    holder = port.holder
    listening = port.state == "listening"
    if listening and job.if_port_taken == "moves":
        return passed(f"{_state(port)}, so {job.launcher.name} picks a free one", data=_data(port))
    if holder and holder.sibling:
        return passed(f"{port.number} is held by another task of this job", data=_data(port))

    leftover = processes.leftover(holder.pid) if processes and holder else None
    if not listening or job.if_port_taken != "joins":
        effect = 'The launch would die of "Address already in use".'
        certain = job.if_port_taken != "unknown"
    elif not leftover and not _may_be_a_store(holder, processes):
        effect = "The launcher would take it for its own store, and hang."
        certain = True
    elif not leftover and holder and _has_another_id(job, holder):
        return passed(f"{_state(port)}, whose store this job can share", data=_data(port))
    else:
        effect = "The launcher would take it for its own store, and may join that job or die with it."
        certain = False

    causes = [effect]
    if _ignores_the_variable(job):
        causes.append(f"{job.launcher.name} ignores the MASTER_PORT variable.")
    if port.state != "closing":
        causes.append(_who(holder, leftover))
    fix = _move("Use", job, port)
    if leftover and processes:
        fix = [f"End it:\n  {processes.clean_command([leftover])}", *_move("Or use", job, port)]
    return flagged(
        _state(port),
        certain=certain,
        cause=" ".join(causes),
        fix=fix,
        fault="node" if leftover else "environment",
        transient=leftover is None,
        data=_data(port),
    )


def _may_be_a_store(holder: Process | None, processes: Processes | None) -> bool:
    if holder is None or holder.launcher:
        return True
    return processes is not None and holder.pid in processes.ranks  # deepspeed's rank 0 hosts one


def _has_another_id(job: Job, holder: Process) -> bool:
    """Whether this job has a rendezvous id that the holder's command doesn't name."""
    holders_words = holder.command.replace("=", " ").split()
    return job.rendezvous_id != "none" and job.rendezvous_id not in holders_words


def _ignores_the_variable(job: Job) -> bool:
    flag_is_missing = job.launcher.takes_flag("master_port") and "master_port" not in job.sources
    return flag_is_missing and "MASTER_PORT" in job.env


def _move(verb: str, job: Job, port: Port) -> list[str | AnyEdit]:
    advice = f"{verb} a free port"
    if job.nnodes > 1:
        advice += ", the same on every node"
    if job.launcher.takes_flag("master_port") and not job.framework:
        advice += ", before the script's name"
    return [f"{advice}:", Edit("master_port", port.spare or "PORT")]


def _who(holder: Process | None, leftover: Leftover | None) -> str:
    if leftover:
        run = "A suspended run" if leftover.suspended else "An earlier run"
        return f"{run} left it: {leftover.process.describe()}."
    if holder:
        return f"The holder is {holder.describe()}."
    return "The holder is in another container, or closed to this user."


def _state(port: Port) -> str:
    if port.holder:
        return f"{port.number} is held by pid {port.holder.pid}"
    if port.state == "closing":
        return f"{port.number} is held by closed connections for up to a minute"
    if port.user:
        return f"{port.number} is held by a process of {port.user}"
    return f"{port.number} is in use"


def _data(port: Port) -> dict[str, Any]:
    holder = None
    if port.holder:
        holder = {name: getattr(port.holder, name) for name in ("pid", "user", "age", "command")}
    return {"port": port.number, "holder": holder, "spare": port.spare}
