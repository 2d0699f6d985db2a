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

from preflight.cluster.helper import HelperProcess
from preflight.cluster.peers import sockets
from preflight.cluster.progress import Progress
from preflight.core.plugins import Unavailable
from preflight.facts.job import Job
from preflight.facts.peers import Obstacle
from preflight.system.threads import side_by_side

PREFIX = "preflight/1/"  # a release that changes the meeting changes this, and then takes the others for strangers
LEADER = "leader"  # the token of the node that serves the store
REPLY_TIMEOUT = 60.0  # seconds: torch looks up the names of its clients, which a dead name server stalls


class Lost(Exception):
    """The store doesn't answer."""


class Unreached(Exception):
    """No connection to the store was made in time."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


class Store:
    """Values are JSON, compressed since those of many nodes are much alike. Calls raise `Lost`."""

    def __init__(self, helper: HelperProcess, end: float) -> None:
        self._helper = helper
        self._end = end
        self._stuck = False

    def await_torch(self, until: float, progress: Progress) -> None:
        while not self._helper.receive(time.monotonic() + 0.5):
            progress.show("importing torch")
            if time.monotonic() > until:
                raise Unavailable("torch was not imported in time to meet the other nodes", "raise --timeout")

    def join(self, job: Job, token: str, until: float, progress: Progress) -> bool:
        """Serve the store if the launcher would, and connect to it. Return whether this node leads."""
        address = job.master_addr or "localhost"
        port = job.master_port or 0
        taken = False
        timeout = REPLY_TIMEOUT
        if _serves(job, address):
            try:
                self._call("serve", port, PREFIX + LEADER, _pack(token))
            except Lost:
                taken = True  # perhaps by another task of this job, on this node
                timeout = sockets.CONNECT_TIMEOUT
        obstacle: Obstacle | None = None
        while True:
            obstacle = _try_address(address, port, until, obstacle)
            if not obstacle:
                try:
                    self._call("connect", address, port, timeout=timeout)
                    return self._leader(f"{address}:{port}") == token
                except Lost:
                    obstacle = "stranger"
            if taken:
                raise Unavailable(f"port {port} is taken, so the nodes can't meet")
            out_of_time = time.monotonic() + 0.5 > until
            if self._stuck or out_of_time:
                raise Unreached(obstacle)
            progress.show(f"waiting for {address}:{port}: {obstacle}")
            time.sleep(0.5)

    def _leader(self, where: str) -> object:
        """Return the leader's token. Nothing is written before the store is seen to be ours."""
        for _ in range(20):
            if leader := self.get(LEADER):
                return leader
            time.sleep(0.1)
        raise Unavailable(f"a launcher is already running at {where}, so the nodes did not meet")

    def get(self, key: str) -> Any:
        text = self.read([key])[0]
        if not text:
            return None
        return unpack(text)

    def put(self, key: str, value: object) -> None:
        self._call("write", PREFIX + key, _pack(value))

    def read(self, keys: Iterable[str]) -> list[str | None]:
        """Return the values as they are stored, for `unpack`."""
        return list(self._call("read", [PREFIX + key for key in keys]))

    def add(self, key: str, amount: int) -> int:
        return int(self._call("add", PREFIX + key, amount))

    def size(self) -> int:
        return int(self._call("size"))

    def pulse_at(self, key: str) -> None:
        """Keep changing this key from now on. At last it reads "gone"."""
        self._call("pulse_at", PREFIX + key)

    def close(self) -> None:
        self._helper.close(0.7)

    def _call(self, *call: object, timeout: float = REPLY_TIMEOUT) -> Any:
        if self._stuck:
            raise Lost
        self._helper.send(call)
        reply = self._helper.receive(min(time.monotonic() + timeout, self._end))
        self._stuck = reply is None
        if reply is None or "error" in reply:
            raise Lost
        return reply["value"]


def _try_address(address: str, port: int, until: float, earlier: Obstacle | None) -> Obstacle | None:
    """Return what stands in the way of a connection. A try that is cut short keeps the `earlier` answer."""
    timeout = min(until - time.monotonic(), sockets.CONNECT_TIMEOUT)
    if_late: Obstacle | None = "filtered"
    if earlier and timeout < sockets.CONNECT_TIMEOUT:
        if_late = earlier
    [obstacle] = side_by_side([lambda: sockets.obstacle_to(address, port)], max(timeout, 1), if_late)
    return obstacle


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
    if address in ("localhost", name):
        return True
    return not _aliases(address).isdisjoint(_aliases(name))


def _aliases(name: str) -> set[object]:
    """Return a name with its addresses and its canonical name."""
    try:
        found = socket.getaddrinfo(name, None, proto=socket.IPPROTO_TCP, flags=socket.AI_CANONNAME)
    except (OSError, UnicodeError):
        return set()
    aliases: set[object] = {name}
    for _, _, _, canonical_name, socket_address in found:
        aliases.add(socket_address[0])
        if canonical_name:
            aliases.add(canonical_name)
    return aliases
