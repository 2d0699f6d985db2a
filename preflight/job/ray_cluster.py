"""The GPUs of a running Ray cluster, from its dashboard [2.61: dashboard/modules/state]. No credential is sent.

Ray's own client would take seconds to import, and would register a job with the cluster.
"""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from preflight.core.plugins import Unavailable
from preflight.facts.request import Deadline, Environ
from preflight.system import proc
from preflight.system.threads import side_by_side
from preflight.system.web import get_all

TIMEOUT = 1.0  # seconds, for each of the two steps
USUAL_DASHBOARD = 8265
USUAL_PORTS = (6379, 10001)  # of the cluster's store, and of a ray:// address
LOOPBACK = ("127.0.0.1", "localhost", "::1")
NODES = "api/v0/nodes?limit=10000"


def gpus_by_node(address: str, own_addresses: Sequence[str], deadline: Deadline, *, offline: bool) -> tuple[int, ...]:
    """Return how many GPUs each living node has. `address` is the one that ray.init() joins. Raises `Unavailable`."""
    timeout = deadline.allowance(TIMEOUT, share=0.1)
    (found,) = side_by_side([lambda: _own_dashboard(address)], timeout, None)
    host, port = found or _usual_dashboard(address)
    if offline and host not in (*LOOPBACK, *own_addresses):
        raise Unavailable("--offline forbids asking its dashboard", "leave out --offline")
    place = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    no_proxy = Environ(variables={}, cwd=Path("/"))  # Ray's own connections take none either
    limit = Deadline(time.monotonic() + 3 * timeout)  # a request waits for a third of what is left
    (reply,) = get_all([f"http://{place}/{NODES}"], no_proxy, limit)
    if reply.status in (401, 403):
        raise Unavailable("its dashboard asks for a token")
    if not reply.status:
        raise Unavailable(f"no dashboard answered at {place}")
    try:
        listed = reply.json()["data"]["result"]
        nodes = listed["result"]
        is_whole = len(nodes) == listed["total"] and not listed.get("partial_failure_warning")
        resources = [node["resources_total"] for node in nodes if node["state"] == "ALIVE"]
        gpus = tuple(int(each.get("GPU", each.get("NPU", 0))) for each in resources)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise Unavailable(f"{place} gave no list of nodes") from None
    if not gpus or not is_whole:
        raise Unavailable("its dashboard listed only some of the nodes")
    return gpus


def _own_dashboard(address: str) -> tuple[str, int] | None:
    """Find where this cluster's dashboard listens, if it is a process of this user's on this machine."""
    for pid in proc.pids():
        argv = proc.command(pid) if proc.owner(pid) == os.getuid() else []
        if f"--gcs-address={address}" in argv and any(word.endswith("/dashboard.py") for word in argv):
            flags = dict(word.split("=", 1) for word in argv if "=" in word)
            with contextlib.suppress(KeyError, ValueError):
                host = "127.0.0.1" if flags["--host"] in ("0.0.0.0", "::") else flags["--host"]
                return host, int(flags["--port"])
    return None


def _usual_dashboard(address: str) -> tuple[str, int]:
    """A head on the usual port has its dashboard on the usual one. Beside any other, that may be another cluster's."""
    with contextlib.suppress(ValueError):
        head = urlsplit(address if "://" in address else f"//{address}")
        if head.hostname and head.port in USUAL_PORTS:
            return head.hostname, USUAL_DASHBOARD
    raise Unavailable("its dashboard was not found", "run this on the head node")
