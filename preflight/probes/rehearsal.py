"""--live: runs the job's communication for real."""

import time

from preflight.core.plugins import NotApplicable, Unavailable, probe
from preflight.core.text import count
from preflight.facts.host import Host
from preflight.facts.job import Job
from preflight.facts.network import Interfaces
from preflight.facts.peers import Peers
from preflight.facts.python import PythonEnv
from preflight.facts.rehearsal import Rank, Rehearsal, Transport
from preflight.facts.request import Deadline, Environ, Options
from preflight.probes.peers import PeerSession

USUAL_TIME = 60.0  # seconds, unless --timeout is given
CLEANING_UP = 2.0
LEAST_CLEANING_UP = 0.3
CPU_RANKS = 2  # of a spot check with no GPU
MOST_CPU_RANKS = 256
# A crash says why, and the user's own log is not overwritten.
LOGGING = {"NCCL_DEBUG": "WARN", "NCCL_DEBUG_FILE": ""}


@probe
def rehearsal(
    options: Options,
    deadline: Deadline,
    transport: Transport,
    python: PythonEnv,
    environ: Environ,
    host: Host,
    job: Job | None,
    interfaces: Interfaces | None,
    session: PeerSession | None,
    peers: Peers | None,  # so that the connections are tried first
) -> Rehearsal:
    """Rehearse. The inspection asks for this only after the other probes, which must not see our ranks."""
    if not options.live:
        raise NotApplicable("add --live to rehearse the job's communication")
    if job and not job.distributed:
        raise NotApplicable("a single rank talks to no other")
    if job and job.per_task:
        raise Unavailable(
            "this is one task of many, so it can't rehearse", "run `preflight check --live` once per node"
        )
    from preflight.cluster.helper import HelperProcess
    from preflight.cluster.live.rehearsal import Contribution, Rehearser
    from preflight.cluster.live.remedies import remedies
    from preflight.cluster.peers.store import Lost
    from preflight.cluster.progress import Progress

    if session and not _all_met(session, peers):
        raise Unavailable("not rehearsed, since the nodes did not all meet")
    meeting = session.meeting if session else None
    master = None
    seconds = deadline.remaining() - CLEANING_UP
    if job and meeting:
        master = (job.master_addr or "localhost", job.master_port or 0)
        seconds = meeting.remaining() - CLEANING_UP
    if not options.timeout:
        seconds = min(seconds, USUAL_TIME)
    end = time.monotonic() + seconds
    spanning = meeting is not None
    one_node = not job or job.nnodes == 1
    own = Contribution(
        backend=transport.backend,
        ranks=_ranks(transport, job, host),
        remedies=tuple(remedies(transport, interfaces, spanning, one_node)),
        doubt=transport.doubt,
    )
    env = {"OMP_NUM_THREADS": "1", **transport.env, **LOGGING}
    helper = HelperProcess("ranks", python.executable, env, environ.cwd)
    try:
        with Progress() as progress:
            return Rehearser(helper, own, end, meeting, progress).run(master, whole_job=one_node or spanning)
    except Lost:
        raise Unavailable("the master was lost during the rehearsal") from None
    finally:
        seconds_left = min(end + CLEANING_UP - time.monotonic(), deadline.remaining() - LEAST_CLEANING_UP)
        helper.close(max(seconds_left, LEAST_CLEANING_UP))


def _all_met(session: PeerSession, peers: Peers | None) -> bool:
    if not session.meeting or not peers or not peers.roster:
        return False
    return session.meeting.in_session and peers.roster.complete


def _ranks(transport: Transport, job: Job | None, host: Host) -> tuple[Rank, ...]:
    """Return the ranks to start here: the job's, or without a job one for each visible GPU."""
    wanted = job.nproc_per_node if job else None
    if transport.backend == "gloo":
        if wanted and wanted > MOST_CPU_RANKS:
            raise Unavailable(f"not rehearsed, with over {MOST_CPU_RANKS} ranks on one node")
        return tuple(Rank(rank=rank, host=host.name) for rank in range(wanted or CPU_RANKS))
    if transport.gpus is None:
        raise Unavailable("not rehearsed, since the GPUs were not seen")
    if wanted and wanted > len(transport.gpus):
        raise Unavailable(f"not rehearsed, with {wanted} ranks on {count(len(transport.gpus), 'GPU')}")
    gpus = transport.gpus[:wanted]
    return tuple(Rank(rank=rank, host=host.name, gpu=gpu.index, device=gpu.name) for rank, gpu in enumerate(gpus))
