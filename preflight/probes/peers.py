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
from preflight.facts.peers import LaunchTraits, Node, Peers, Roster, Vote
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
def launch_traits(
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
) -> LaunchTraits:
    """Read where this node will listen, and what it should have in common with the others."""
    if job.nnodes == 1:
        raise NotApplicable("the job has one node")
    from preflight.cluster import traits
    from preflight.cluster.peers.endpoints import endpoints

    if options.peers:  # the meeting uses the network, even under --offline
        options = replace(options, offline=False)
    own_name = resolve(host.name, options, deadline)
    own_endpoints = tuple(endpoints(job, transport, interfaces, own_name))
    own_traits = {
        **traits.of_job(job, environ),
        **traits.of_gpus(transport, gpus),
        **traits.of_model(files.model if files else None),
        **traits.of_network(own_endpoints),
        "torch": {"torch": torch.version},
    }
    return LaunchTraits(endpoints=own_endpoints, traits=traits.fit_to_send(own_traits, job))


@probe
def this_node(options: Options, job: Job, host: Host, launch: LaunchTraits) -> Node:
    """Make what this node tells the others, if they can meet."""
    if not options.peers:
        raise NotApplicable("add --peers to meet the other nodes")
    if job.fans_out:
        raise NotApplicable("only this node runs the launcher: check the others with preflight fleet")
    if job.rendezvous not in ("static", "c10d") or not job.master_port:
        raise Unavailable("the job names no TCP rendezvous at which the nodes could meet")
    token = os.urandom(8).hex()
    return Node(name=host.name, rank=job.node_rank, token=token, endpoints=launch.endpoints, traits=launch.traits)


@probe
def session(
    me: Node, job: Job, python: PythonEnv, environ: Environ, local: LocalBlockers, deadline: Deadline
) -> PeerSession:
    """Go to the meeting, and wait there for the other nodes."""
    from preflight.cluster.helper import HelperProcess
    from preflight.cluster.peers.meeting import Meeting
    from preflight.cluster.peers.sockets import Listener
    from preflight.cluster.peers.store import Lost, Store, Unreached
    from preflight.cluster.progress import Progress

    end = deadline.at - CLOSING
    latest = end - min(AFTER_GATHERING, deadline.remaining() / 3)
    peers = Peers(master=f"{job.master_addr}:{job.master_port}")
    remark = ""
    if local.blockers:
        blocker = local.blockers[0]
        remark = f"waiting to tell the other nodes of {blocker.check}: {blocker.summary}"
    with contextlib.ExitStack() as unless_seated, Progress(remark) as progress:
        listener = Listener(me.token)
        unless_seated.callback(listener.close)
        store = Store(HelperProcess("store", python.executable, job.env, environ.cwd), end)
        unless_seated.callback(store.close)
        store.await_torch(latest, progress)
        began = time.monotonic()  # the launcher's own wait begins after its import too
        until = min(began + job.rendezvous_timeout, latest)
        try:
            leads = store.join(job, me.token, until, progress)
            meeting = Meeting(store, leads, end)
            roster = meeting.gather(job, replace(me, port=listener.port), until, progress)
        except Unreached as error:
            return PeerSession(replace(peers, obstacle=error.obstacle, waited=time.monotonic() - began))
        except Lost:
            return PeerSession(replace(peers, obstacle="lost", waited=time.monotonic() - began))
        unless_seated.pop_all()
    peers = replace(peers, roster=roster, absent=_absent(job, roster), late=meeting.seat is None)
    return PeerSession(peers, meeting, listener)


def _absent(job: Job, roster: Roster) -> tuple[str, ...]:
    """Name the nodes that are missed, where a hostfile or Slurm lists exactly the job's nodes."""
    if roster.complete:
        return ()
    from preflight.cluster.nodes import BadNodes, expand

    try:
        listed = list(job.hosts) or expand(job.env.get("SLURM_JOB_NODELIST", ""))
    except BadNodes:
        return ()
    came = {node.name.partition(".")[0] for node in roster.nodes}
    absent = tuple(name for name in listed if name.partition(".")[0] not in came)
    if len(listed) != job.nnodes or len(came) + len(absent) != job.nnodes:
        return ()
    return absent


@probe
def peers(session: PeerSession) -> Peers:
    """Try the connections between the nodes that met."""
    if not session.meeting:
        return session.peers
    from preflight.cluster.peers.links import try_links

    return try_links(session.meeting, session.peers)


@probe
def vote(session: PeerSession, local: LocalBlockers) -> Vote:
    """Tell the other nodes what stops this one, and hear what stops them."""
    roster = session.peers.roster
    if not session.meeting or not session.listener or not roster:
        raise NotApplicable("the nodes did not meet")
    from preflight.cluster.peers.vote import take_vote

    with contextlib.closing(session.listener):
        return take_vote(session.meeting, roster, local.blockers)
