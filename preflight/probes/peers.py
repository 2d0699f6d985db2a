"""--peers: meets the other nodes of the launch, tries the ways between them, and takes the vote."""

import contextlib
import os
import time
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from preflight.core.plugins import NotApplicable, Unavailable, probe
from preflight.facts.gpus import Gpus
from preflight.facts.host import Host
from preflight.facts.job import Job
from preflight.facts.model import ModelFiles
from preflight.facts.network import Interfaces
from preflight.facts.peers import Node, Peers, Roster, Vote
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.rehearsal import Transport
from preflight.facts.request import Deadline, Environ, LocalBlockers, Options
from preflight.probes.network import resolve

if TYPE_CHECKING:
    from preflight.cluster.peers.meeting import Meeting
    from preflight.cluster.peers.sockets import Listener

AFTER_GATHERING = 15.0  # seconds kept for the connections and the vote, but at most a third of the time
CLOSING = 1.0


class PeerSession(NamedTuple):
    """This node's place at the meeting, which stays open until the vote."""

    peers: Peers
    meeting: "Meeting | None" = None  # None where the master was not reached, or lost
    listener: "Listener | None" = None


@probe
def this_node(
    options: Options,
    job: Job,
    environ: Environ,
    host: Host,
    torch: Torch,
    transport: Transport,
    interfaces: Interfaces,
    deadline: Deadline,
    gpus: Gpus | None,
    files: ModelFiles | None,
) -> Node:
    """What this node tells the others."""
    if not options.peers:
        raise NotApplicable("add --peers to meet the other nodes")
    if job.nnodes == 1:
        raise NotApplicable("the job has one node")
    if job.fans_out:
        raise NotApplicable("only this node runs the launcher: check the others with preflight fleet")
    if job.rendezvous not in ("static", "c10d") or not job.master_port:
        raise Unavailable("the job names no TCP rendezvous at which the nodes could meet")
    from preflight.cluster.peers import links, traits

    own_name = resolve(host.name, replace(options, offline=False), deadline)
    endpoints = tuple(links.endpoints(job, transport, interfaces, own_name))
    mtus = {each.mtu for each in endpoints if each.needed and each.mtu}
    alike = {
        **traits.of_job(job, environ),
        **traits.of_gpus(transport, gpus),
        **traits.of_model(files.model if files else None),
        **({"mtu": {"the MTU": str(min(mtus))}} if mtus else {}),
        "torch": {"torch": torch.version},
    }
    alike = traits.fit_to_send(alike, job)
    return Node(name=host.name, rank=job.node_rank, token=os.urandom(8).hex(), endpoints=endpoints, traits=alike)


@probe
def room(
    me: Node, job: Job, python: PythonEnv, environ: Environ, standing: LocalBlockers, deadline: Deadline
) -> PeerSession:
    from preflight.cluster.peers.meeting import Meeting
    from preflight.cluster.peers.sockets import Listener
    from preflight.cluster.peers.store import Lost, Store, Unreached
    from preflight.cluster.program import Program
    from preflight.cluster.progress import Progress

    end = deadline.at - CLOSING
    latest = end - min(AFTER_GATHERING, deadline.remaining() / 3)
    peers = Peers(master=f"{job.master_addr}:{job.master_port}")
    stops = [f"{finding.check}: {finding.summary}" for finding in standing.blockers]
    remark = f"waiting to tell the other nodes of {stops[0]}" if stops else ""
    with contextlib.ExitStack() as unless_seated, Progress(remark) as progress:
        listener = unless_seated.enter_context(contextlib.closing(Listener(me.token)))
        store = Store(Program("store", python.executable, job.env, environ.cwd), end)
        unless_seated.callback(store.close)
        store.await_torch(latest, progress)
        began = time.monotonic()  # the launcher's own wait begins after its import too
        until = min(began + job.rendezvous_timeout, latest)
        try:
            meeting = Meeting(store, store.join(job, me.token, until, progress), end)
            roster = meeting.gather(job, replace(me, port=listener.port), until, progress)
        except (Unreached, Lost) as error:
            obstacle = error.obstacle if isinstance(error, Unreached) else "lost"
            return PeerSession(replace(peers, obstacle=obstacle, waited=time.monotonic() - began))
        unless_seated.pop_all()
    absent = () if roster.complete else _absent(job, roster)
    return PeerSession(replace(peers, roster=roster, absent=absent, late=meeting.seat is None), meeting, listener)


def _absent(job: Job, roster: Roster) -> tuple[str, ...]:
    """Their names, where a hostfile or Slurm lists exactly the job's nodes."""
    from preflight.cluster.nodes import BadNodes, expand

    listed = list(job.hosts)
    with contextlib.suppress(BadNodes):
        listed = listed or expand(job.env.get("SLURM_JOB_NODELIST", ""))
    came = {node.name.partition(".")[0] for node in roster.nodes}
    absent = tuple(name for name in listed if name.partition(".")[0] not in came)
    return absent if len(listed) == job.nnodes == len(came) + len(absent) else ()


@probe
def peers(room: PeerSession) -> Peers:
    from preflight.cluster.peers.links import try_links

    return try_links(room.meeting, room.peers) if room.meeting else room.peers


@probe
def vote(room: PeerSession, standing: LocalBlockers) -> Vote:
    if not (room.meeting and room.listener and room.peers.roster):
        raise NotApplicable("the nodes did not meet")
    from preflight.cluster.peers.vote import take_vote

    with contextlib.closing(room.listener):
        return take_vote(room.meeting, room.peers.roster, standing.blockers)
