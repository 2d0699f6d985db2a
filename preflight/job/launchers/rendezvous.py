"""Where torch's elastic agents meet, under torchrun or accelerate [torch distributed/run.py and elastic/rendezvous]."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from preflight.core.text import count, quote
from preflight.facts.job import Job, LauncherOption
from preflight.job.context import Context, Refused
from preflight.knowledge import versions

STATIC_PORT = 29500
C10D_PORT = 29400
RENDEZVOUS_TIMEOUT = 600  # static's timeout, and c10d's join_timeout


def with_rendezvous(job: Job, values: Mapping[str, Any], context: Context) -> Job:
    """The job with its master, its port and its node's rank. `values` are torchrun's settings, by flag."""
    backend = values.get("rdzv_backend", "static")
    endpoint = values.get("rdzv_endpoint", "").strip()
    conf = _read_conf(values.get("rdzv_conf", ""))
    handled_signals = values.get("signals_to_handle", "SIGHUP")
    job = replace(job, local_addr=values.get("local_addr"), dies_of_hangup="SIGHUP" in handled_signals)

    names_no_port = backend == "static" and not endpoint and "master_port" not in values
    may_pick = names_no_port and job.nnodes == 1 and versions.ONE_NODE_PICKS_A_PORT.holds_for(context.python)
    surely_picks = may_pick and versions.ONE_NODE_PICKS_A_PORT.surely_holds_for(context.python)
    if values.get("standalone") or surely_picks:
        return _standalone(job, conf, context)
    if endpoint or backend != "static":
        job = _spelt_by_endpoint(job, endpoint)
    if backend == "c10d":
        return _c10d(job, endpoint, conf)
    if backend != "static":
        return _unread(job, conf)
    job = _static(job, endpoint, values, conf)
    if may_pick:  # torch was not seen, so whether it would bind the usual port is not certain
        return replace(job, if_port_taken="unknown")
    return job


def _standalone(job: Job, conf: Mapping[str, str], context: Context) -> Job:
    job = replace(job, rendezvous_id="unique")
    if versions.STANDALONE_PICKS_A_PORT.holds_for(context.python):
        return _c10d(job, "localhost:0", conf)
    port = LauncherOption("--master_port", joined=True, replaces=("--standalone",))
    return _c10d(replace(job, launcher=job.launcher.with_options(master_port=port)), "localhost", conf)


def _spelt_by_endpoint(job: Job, endpoint: str) -> Job:
    """An endpoint holds both the address and the port, and --master_addr and --master_port are then ignored."""
    host, port = _split_endpoint(endpoint)
    launcher = job.launcher.with_options(
        master_port=LauncherOption("--rdzv_endpoint", joined=True, prefix=f"{host or 'localhost'}:"),
        master_addr=LauncherOption("--rdzv_endpoint", joined=True, suffix=f":{port or C10D_PORT}"),
    )
    sources = {**job.sources, "master_port": "--rdzv_endpoint", "master_addr": "--rdzv_endpoint"}
    return replace(job, launcher=launcher, sources=sources)


def _c10d(job: Job, endpoint: str, conf: Mapping[str, str]) -> Job:
    if conf.get("store_type", "tcp").lower() != "tcp":
        return _unread(job, conf)
    host, port = _read_endpoint(endpoint)
    if port is None:
        port = C10D_PORT
    is_host = None
    if "is_host" in conf:
        is_host = conf["is_host"].lower() in ("1", "true", "t", "yes", "y")
    return replace(
        job,
        rendezvous="c10d",
        rendezvous_timeout=_timeout(conf, "join_timeout"),
        master_addr=host,
        master_port=port or None,  # 0 asks for a free one
        node_rank=0 if job.nnodes == 1 else None,
        is_host=is_host,
        if_port_taken="joins",
    )


def _unread(job: Job, conf: Mapping[str, str]) -> Job:
    """A rendezvous through etcd, a file or a plugin."""
    timeout = _timeout(conf, "join_timeout")
    return replace(job, rendezvous="unknown", rendezvous_timeout=timeout, node_rank=None, if_port_taken="unknown")


def _static(job: Job, endpoint: str, values: Mapping[str, Any], conf: Mapping[str, str]) -> Job:
    address = values.get("master_addr", "127.0.0.1")
    host, port = _read_endpoint(endpoint or f"{address}:{values.get('master_port', STATIC_PORT)}")
    if port is None:
        raise Refused(
            f"the endpoint {endpoint} has no port",
            cause="The default rendezvous backend is static, which needs one.",
            fix=f"Add the port:\n  --rdzv_endpoint={quote(endpoint)}:{STATIC_PORT}",
        )
    if port == 0:
        raise Refused(
            "port 0 doesn't work with a static rendezvous",
            cause="The agent binds a random port but tells the ranks to use 0, and they hang.",
            fix="Name a port, or on one node let torchrun pick it:\n  --standalone",
            certain=job.distributed,
        )
    rank = values.get("node_rank", 0)
    if not 0 <= rank < job.nnodes:
        raise Refused(
            f"node rank {rank} in a job of {count(job.nnodes, 'node')}",
            cause="Node ranks count from 0, so the rendezvous would wait for a node that never comes.",
            fix=f"Number the nodes from 0 to {job.nnodes - 1}, or name them all:\n  --nnodes={max(rank, 0) + 1}",
        )
    return replace(
        job,
        rendezvous_timeout=_timeout(conf, "timeout"),
        master_addr=host,
        master_port=port,
        node_rank=rank,
        min_nodes=job.nnodes,
    )


def _timeout(conf: Mapping[str, str], key: str) -> int:
    text = conf.get(key, "")
    return int(text) if text.isdecimal() else RENDEZVOUS_TIMEOUT


def _split_endpoint(endpoint: str) -> tuple[str, str | None]:
    """The host and the port, as they were typed. An IPv6 address keeps its brackets."""
    if endpoint.endswith("]") or ":" not in endpoint:
        return endpoint, None
    host, _, port = endpoint.rpartition(":")
    return host, port


def _read_endpoint(endpoint: str) -> tuple[str, int | None]:
    """The host and the port, as parse_rendezvous_endpoint reads them."""
    host, port = _split_endpoint(endpoint.strip() or "localhost")
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1]
    if port is not None and not _is_port(port):
        raise Refused(
            f"the master's port {port!r} is not from 0 to 65535", fix=f"Use one such as {STATIC_PORT} in its place."
        )
    if not re.match(r"[\w.:-]+$", host):
        raise Refused(
            f"the master's address {host!r} is not a host name",
            cause="The launcher exits at once. If a shell variable was meant to stand there, it may be empty.",
            fix="Give the first node's name or address:\n  --master_addr=HOST",
        )
    if port is None:
        return host, None
    return host, int(port)


def _is_port(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,5}", text)) and int(text) < 2**16


def _read_conf(text: str) -> dict[str, str]:
    """The pairs of --rdzv_conf."""
    if not text.strip():
        return {}
    conf = {}
    for pair in text.split(","):
        key, _, value = pair.partition("=")
        if not key.strip() or not value.strip():
            raise Refused(f"--rdzv_conf {text!r} is malformed", fix="Write pairs:\n  --rdzv_conf=KEY=VALUE,KEY=VALUE")
        conf[key.strip()] = value.strip()
    return conf
