"""The way to torch's TCPStore at the job's rendezvous address."""

import base64
import contextlib
import ipaddress
import json
import socket
import time
import zlib
from collections.abc import Iterable
from typing import Any

from preflight.cluster.peers import sockets
from preflight.cluster.program import Program
from preflight.cluster.progress import Progress
from preflight.core.plugins import Unavailable
from preflight.facts.job import Job
from preflight.facts.peers import Obstacle
from preflight.system.threads import side_by_side

PREFIX = "preflight/1/"  # a release that changes the meeting changes this, and then takes the others for strangers
LEADER = "leader"  # the token of the node that serves the store
PATIENCE = 60.0  # seconds for a reply: torch looks up the names of its clients, which a dead name server stalls


class Lost(Exception):
    """The store doesn't answer."""


class Unreached(Exception):
    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


class Store:
    """Values are JSON, compressed since those of many nodes are much alike. Calls raise `Lost`."""

    def __init__(self, program: Program, end: float) -> None:
        self._program = program
        self._end = end
        self._stuck = False

    def await_torch(self, until: float, progress: Progress) -> None:
        while not self._program.receive(time.monotonic() + 0.5):
            progress.show("importing torch")
            if time.monotonic() > until:
                raise Unavailable("torch was not imported in time to meet the other nodes", "raise --timeout")

    def join(self, job: Job, token: str, until: float, progress: Progress) -> bool:
        """Serve the store if the launcher would, and connect to it. Whether this node leads."""
        address, port = job.master_addr or "localhost", job.master_port or 0
        taken = False
        if _serves(job, address):
            try:
                self._call("serve", port, PREFIX + LEADER, _pack(token))
            except Lost:
                taken = True  # perhaps by another task of this job, on this node
        obstacle: Obstacle | None = None
        while True:
            left = min(until - time.monotonic(), sockets.CONNECT_TIMEOUT)
            late: Obstacle | None = obstacle if obstacle and left < sockets.CONNECT_TIMEOUT else "filtered"
            [obstacle] = side_by_side([lambda: sockets.obstacle_to(address, port)], max(left, 1), late)
            if not obstacle:
                with contextlib.suppress(Lost):
                    self._call("connect", address, port, patience=sockets.CONNECT_TIMEOUT if taken else PATIENCE)
                    return self._leader(f"{address}:{port}") == token
                obstacle = "stranger"
            if taken:
                raise Unavailable(f"port {port} is taken, so the nodes can't meet")
            if self._stuck or time.monotonic() + 0.5 > until:
                raise Unreached(obstacle)
            progress.show(f"waiting for {address}:{port}: {obstacle}")
            time.sleep(0.5)

    def _leader(self, where: str) -> object:
        """Nothing is written before the store is seen to be ours."""
        for _ in range(20):
            if leader := self.get(LEADER):
                return leader
            time.sleep(0.1)
        raise Unavailable(f"a launcher is already running at {where}, so the nodes did not meet")

    def get(self, key: str) -> Any:
        text = self.read([key])[0]
        return text and unpack(text)

    def put(self, key: str, value: object) -> None:
        self._call("write", PREFIX + key, _pack(value))

    def read(self, keys: Iterable[str]) -> list[str | None]:
        """As they are stored."""
        return list(self._call("read", [PREFIX + key for key in keys]))

    def add(self, key: str, amount: int) -> int:
        return int(self._call("add", PREFIX + key, amount))

    def size(self) -> int:
        return int(self._call("size"))

    def pulse_at(self, key: str) -> None:
        """From now on this key keeps changing, and at last reads "gone"."""
        self._call("pulse_at", PREFIX + key)

    def close(self) -> None:
        self._program.close(0.7)

    def _call(self, *call: object, patience: float = PATIENCE) -> Any:
        if self._stuck:
            raise Lost
        self._program.send(call)
        reply = self._program.receive(min(time.monotonic() + patience, self._end))
        self._stuck = reply is None
        if reply is None or "error" in reply:
            raise Lost
        return reply["value"]


def _pack(value: object) -> str:
    return base64.b64encode(zlib.compress(json.dumps(value).encode())).decode()


def unpack(text: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(text)))


def _serves(job: Job, address: str) -> bool:
    """Whether the launcher would serve the store here [elastic/rendezvous/utils.py _matches_machine_hostname]."""
    if job.rendezvous == "static":
        return job.node_rank == 0
    if job.is_host is not None:
        return job.is_host
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(address).is_loopback:
            return True
    name = socket.gethostname()
    return address in ("localhost", name) or bool(_aliases(address) & _aliases(name))


def _aliases(name: str) -> set[object]:
    try:
        found = socket.getaddrinfo(name, None, proto=socket.IPPROTO_TCP, flags=socket.AI_CANONNAME)
    except (OSError, UnicodeError):
        return set()
    return {name, *(entry[4][0] for entry in found), *(entry[3] for entry in found if entry[3])}
