"""Whether the rendezvous port can be bound, and who holds it if not."""

import errno
import socket
from collections.abc import Iterable, Mapping

from preflight.core.plugins import NotApplicable, probe
from preflight.facts.job import Job
from preflight.facts.network import Port
from preflight.facts.processes import Process
from preflight.facts.request import Environ
from preflight.probes._describe import describe
from preflight.system import proc

USUAL_PORT = 29500
NO_OWNER = "socket:[0]"  # a closed connection, which only the kernel still holds
SPARE_PORTS = range(29501, 32768)  # below the kernel's ephemeral range, which outgoing connections draw from


def bind_error(number: int) -> int:
    """Bind as torch's store does, and return the error, or 0. Without listen(), this disturbs no real launch."""
    with socket.socket() as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            trial.bind(("0.0.0.0", number))
        except OSError as error:
            return error.errno or errno.EADDRINUSE
    return 0


def first_free(numbers: Iterable[int]) -> int | None:
    return next((number for number in numbers if not bind_error(number)), None)


@probe
def port(job: Job | None, environ: Environ) -> Port:
    if job and not job.binds_a_fixed_port:
        raise NotApplicable("the job binds no fixed port")
    number = job.master_port if job and job.master_port else USUAL_PORT
    error = bind_error(number)
    if not error:
        return Port(number=number, state="free")
    spare = first_free(SPARE_PORTS)
    if error != errno.EADDRINUSE:
        return Port(number=number, state="forbidden", spare=spare)

    sockets = _sockets(number, connected=False) or _sockets(number, connected=True)
    listening = [each for each in sockets if each.state == proc.LISTEN]
    owned = listening or [each for each in sockets if each.inode != NO_OWNER]
    if not owned:
        return Port(number=number, state="closing" if sockets else "bound", spare=spare)
    return Port(
        number=number,
        state="listening" if listening else "bound",
        holder=_holder({each.inode for each in owned}, environ.variables),
        user=proc.user_name(owned[0].uid),
        spare=spare,
    )


def _sockets(number: int, connected: bool) -> list[proc.Socket]:
    return [each for each in proc.sockets(connected) if each.port == number]


def _holder(inodes: set[str], ours: Mapping[str, str]) -> Process | None:
    """The oldest process that holds one of these sockets: forked workers share their parent's."""
    holders = []
    for pid in proc.pids():
        if inodes.isdisjoint(proc.descriptors(pid)):
            continue
        process = describe(pid, ours)
        if process:
            holders.append(process)
    return min(holders, key=lambda process: (process.started, process.pid), default=None)
