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
    room: PeerSession | None,
    peers: Peers | None,  # so that the connections are tried first
) -> Rehearsal:
    """The inspection asks for this only after the other probes, which must not see our ranks."""
    if not options.live:
        raise NotApplicable("add --live to rehearse the job's communication")
    if job and not job.distributed:
        raise NotApplicable("a single rank talks to no other")
    if job and job.per_task:
        raise Unavailable(
            "this is one task of many, so it can't rehearse", "run `preflight check --live` once per node"
        )
    from preflight.cluster.live.rehearsal import Part, Rehearser
    from preflight.cluster.live.remedies import remedies
    from preflight.cluster.peers.store import Lost
    from preflight.cluster.program import Program
    from preflight.cluster.progress import Progress

    meeting = room.meeting if room else None
    if room and not (meeting and meeting.in_session and peers and peers.roster and peers.roster.complete):
        raise Unavailable("not rehearsed, since the nodes did not all meet")
    master = (job.master_addr or "localhost", job.master_port or 0) if job and meeting else None
    one_node = not job or job.nnodes == 1
    part = Part(
        backend=transport.backend,
        ranks=_ranks(transport, job, host),
        remedies=tuple(remedies(transport, interfaces, bool(meeting), one_node)),
        doubt=transport.doubt,
    )
    seconds = (meeting.remaining() if meeting else deadline.remaining()) - CLEANING_UP
    end = time.monotonic() + (seconds if options.timeout else min(seconds, USUAL_TIME))
    program = Program("ranks", python.executable, {"OMP_NUM_THREADS": "1", **transport.env, **LOGGING}, environ.cwd)
    try:
        with Progress() as progress:
            return Rehearser(program, part, end, meeting, progress).run(master, whole_job=one_node or bool(meeting))
    except Lost:
        raise Unavailable("the master was lost during the rehearsal") from None
    finally:
        program.close(max(min(end + CLEANING_UP - time.monotonic(), deadline.remaining() - 0.3), 0.3))


def _ranks(transport: Transport, job: Job | None, host: Host) -> tuple[Rank, ...]:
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
