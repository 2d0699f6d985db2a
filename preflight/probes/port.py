"""Whether the rendezvous port can be bound, and who holds it if not."""

import errno
import socket
from collections.abc import Iterable, Mapping
from typing import Any

from preflight.core.plugins import NotApplicable, probe
from preflight.facts.job import Job
from preflight.facts.network import Port
from preflight.facts.processes import Process
from preflight.facts.request import Environ
from preflight.probes._describe import describe
from preflight.system import proc

USUAL_PORT = 29500
SPARE_PORTS = range(29501, 32768)  # below the kernel's ephemeral range, which outgoing connections draw from


def bind_error(number: int) -> int:
    """Bind as torch's store does. Without listen(), this disturbs neither another probe nor a real launch."""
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
    number = (job.master_port if job else None) or USUAL_PORT
    if not (error := bind_error(number)):
        return Port(number=number, state="free")
    spare = first_free(SPARE_PORTS)
    if error != errno.EADDRINUSE:
        return Port(number=number, state="forbidden", spare=spare)
    sockets = _sockets(number, connected=False) or _sockets(number, connected=True)
    owned = [each for each in sockets if each.state == proc.LISTEN] or [s for s in sockets if s.inode != "socket:[0]"]
    if not owned:
        return Port(number=number, state="closing" if sockets else "bound", spare=spare)
    state: Any = "listening" if owned[0].state == proc.LISTEN else "bound"
    holder = _holder({each.inode for each in owned}, environ.variables)
    return Port(number=number, state=state, holder=holder, user=proc.user_name(owned[0].uid), spare=spare)


def _sockets(number: int, connected: bool) -> list[proc.Socket]:
    return [each for each in proc.sockets(connected) if each.port == number]


def _holder(inodes: set[str], ours: Mapping[str, str]) -> Process | None:
    """Forked workers share their parent's socket, so the oldest holder is the one to name."""
    holding = (pid for pid in proc.pids() if not inodes.isdisjoint(proc.descriptors(pid)))
    described = filter(None, (describe(pid, ours) for pid in holding))
    return min(described, key=lambda process: (process.started, process.pid), default=None)
