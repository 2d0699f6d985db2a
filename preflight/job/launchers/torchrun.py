"""torchrun, and the older torch.distributed.launch [torch distributed/run.py and launch.py, 2.0 to 2.14]."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from preflight.core.text import quote
from preflight.facts.command import Problem
from preflight.facts.job import Job, Launch, LauncherOption, Program
from preflight.job.context import Context, Refused
from preflight.job.launchers.descriptors import TORCH_LAUNCH, TORCHRUN
from preflight.job.launchers.flags import Grammar, Parsed, flags

GRAMMAR = Grammar(
    tool="torchrun",
    newest=(2, 14),
    source="torch/distributed/run.py",
    hyphens_since=(2, 0),
    flags=[
        *flags(str, "nnodes nproc_per_node rdzv_backend rdzv_endpoint rdzv_id rdzv_conf role log_dir"),
        *flags(str, "redirects/-r tee/-t master_addr local_addr"),
        *flags(int, "max_restarts node_rank master_port"),
        *flags(float, "monitor_interval"),
        *flags(("spawn", "fork", "forkserver"), "start_method"),
        *flags(None, "standalone module/-m no_python run_path"),
        *flags(str, "local_ranks_filter logs_specs", (2, 3), absent_before=True),
        *flags(str, "event_log_handler", (2, 8)),
        *flags(str, "numa_binding", (2, 9)),
        *flags(str, "signals_to_handle duplicate_stdout_filters duplicate_stderr_filters", (2, 10)),
        *flags(None, "virtual_local_rank", (2, 10)),
        *flags(int, "shutdown_timeout", (2, 12), absent_before=True),
        *flags(str, "log_line_prefix_template print_completion", (2, 14), absent_before=True),
    ],
)
LEGACY_GRAMMAR = replace(GRAMMAR, tool="torch.distributed.launch", flags=[*GRAMMAR.flags, *flags(None, "use_env")])
NO_VARIABLE = ("logs_specs", "numa_binding", "print_completion", "use_env")
RARELY_A_SCRIPTS = (
    "nproc_per_node",
    "nnodes",
    "master_port",
    "master_addr",
    "rdzv_endpoint",
    "rdzv_backend",
    "standalone",
)

STATIC_PORT, C10D_PORT = 29500, 29400
STANDALONE_PICKS_A_PORT = (2, 1)
ONE_NODE_PICKS_A_PORT = (2, 12)
RENDEZVOUS_TIMEOUT = 600  # static's timeout, and c10d's join_timeout


def read_torch_launch(words: Sequence[str], context: Context) -> Launch:
    return read_torchrun(words, context, legacy=True)


def read_torchrun(words: Sequence[str], context: Context, legacy: bool = False) -> Launch:
    grammar = LEGACY_GRAMMAR if legacy else GRAMMAR
    version = context.version("torch")
    parsed = grammar.parse(words, version, context.interpreter)
    values, sources = dict(parsed.values), {name: f"--{name}" for name in parsed.values}
    for flag in grammar.flags:
        variable = f"PET_{flag.name.upper()}"
        text = context.environ.variables.get(variable)
        if text is not None and flag.name not in values and flag.name not in NO_VARIABLE:
            values[flag.name], sources[flag.name] = grammar.convert(flag, text, variable, version), variable
    least, most = _nodes(values.get("nnodes", "1"))
    ranks = _ranks(values.get("nproc_per_node", "1"), context)
    env = dict(context.environ.variables)
    if (ranks or 2) > 1:
        env.setdefault("OMP_NUM_THREADS", "1")
    job = Job(
        launcher=TORCH_LAUNCH if legacy else TORCHRUN,
        after_flags=parsed.after_flags,
        program=_program(parsed, values, legacy, version),
        nnodes=most,
        min_nodes=least,
        nproc_per_node=ranks,
        rendezvous_id=values.get("rdzv_id", "none"),
        env=env,
        sources=sources,
    )
    job = with_rendezvous(job, values, version)
    return Launch(job=job, problems=(*grammar.misplaced(parsed.arguments, RARELY_A_SCRIPTS), *_oddities(job, values)))


def with_rendezvous(job: Job, values: Mapping[str, Any], version: tuple[int, ...] | None) -> Job:
    """Where the agents meet, from torchrun's settings. accelerate hands over the same ones."""
    backend, endpoint = values.get("rdzv_backend", "static"), values.get("rdzv_endpoint", "").strip()
    conf = _conf(values.get("rdzv_conf", ""))
    handled_signals = values.get("signals_to_handle", "SIGHUP")
    job = replace(job, local_addr=values.get("local_addr"), dies_of_hangup="SIGHUP" in handled_signals)
    unset = backend == "static" and not endpoint and "master_port" not in values and job.nnodes == 1
    if values.get("standalone") or (unset and version and version >= ONE_NODE_PICKS_A_PORT):
        backend, endpoint = "c10d", "localhost" if version and version < STANDALONE_PICKS_A_PORT else "localhost:0"
        job = replace(job, rendezvous_id="unique")
        if endpoint == "localhost":
            port_option = LauncherOption("--master_port", joined=True, replaces=("--standalone",))
            job = replace(job, launcher=job.launcher.with_options(master_port=port_option))
    elif endpoint or backend != "static":
        host = endpoint.strip() if endpoint.endswith("]") else endpoint.rsplit(":", 1)[0]
        option = LauncherOption("--rdzv_endpoint", joined=True, prefix=f"{host or 'localhost'}:")
        sources = {**job.sources, "master_port": "--rdzv_endpoint", "master_addr": "--rdzv_endpoint"}
        job = replace(job, launcher=job.launcher.with_options(master_port=option), sources=sources)
    timeout = conf.get("timeout" if backend == "static" else "join_timeout", "")
    job = replace(job, rendezvous_timeout=int(timeout) if timeout.isdecimal() else RENDEZVOUS_TIMEOUT)
    if backend == "static":
        return _static(job, endpoint, values)
    if backend != "c10d" or conf.get("store_type", "tcp").lower() != "tcp":
        return replace(job, rendezvous="unknown", node_rank=None, if_port_taken="unknown")
    host, port = _endpoint(endpoint)
    return replace(
        job,
        rendezvous="c10d",
        master_addr=host,
        master_port=C10D_PORT if port is None else port or None,
        node_rank=0 if job.nnodes == 1 else None,
        is_host=conf["is_host"].lower() in ("1", "true", "t", "yes", "y") if "is_host" in conf else None,
        if_port_taken="joins",
    )


def _static(job: Job, endpoint: str, values: Mapping[str, Any]) -> Job:
    address = values.get("master_addr", "127.0.0.1")
    host, port = _endpoint(endpoint or f"{address}:{values.get('master_port', STATIC_PORT)}")
    if port is None:
        raise Refused(
            f"the endpoint {endpoint} has no port",
            cause="The default rendezvous backend is static, which needs one.",
            fix=f"Add the port:\n  {job.launcher.with_port(STATIC_PORT)}",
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
            f"node rank {rank} in a job of {job.nnodes} node" + "s" * (job.nnodes > 1),
            cause="Node ranks count from 0, so the rendezvous would wait for a node that never comes.",
            fix=f"Number the nodes from 0 to {job.nnodes - 1}, or name them all:\n  --nnodes={max(rank, 0) + 1}",
        )
    return replace(job, master_addr=host, master_port=port, node_rank=rank, min_nodes=job.nnodes)


def _endpoint(text: str) -> tuple[str, int | None]:
    """[elastic/rendezvous/utils.py parse_rendezvous_endpoint]"""
    host, *port = [text or "localhost"] if text.endswith("]") or not text else text.strip().rsplit(":", 1)
    host = host[1:-1] if host.startswith("[") and host.endswith("]") else host
    if port and not (re.fullmatch(r"[0-9]{1,5}", port[0]) and int(port[0]) < 2**16):
        raise Refused(f"the master's port {port[0]!r} is not from 0 to 65535", fix=f"Use one such as:\n  {STATIC_PORT}")
    if not re.match(r"[\w.:-]+$", host):
        raise Refused(
            f"the master's address {host!r} is not a host name",
            cause="The launcher exits at once. If a shell variable was meant to stand there, it may be empty.",
            fix="Give the first node's name or address:\n  --master_addr=HOST",
        )
    return host, int(port[0]) if port else None


def _conf(text: str) -> dict[str, str]:
    parts = [pair.partition("=") for pair in text.split(",")] if text.strip() else []
    pairs = [(key.strip(), value.strip()) for key, _, value in parts]
    if not all(key and value for key, value in pairs):
        raise Refused(f"--rdzv_conf {text!r} is malformed", fix="Write pairs:\n  --rdzv_conf=KEY=VALUE,KEY=VALUE")
    return dict(pairs)


def _nodes(text: str) -> tuple[int, int]:
    try:
        numbers = [int(part) for part in text.split(":")]
    except ValueError:
        numbers = []
    if len(numbers) not in (1, 2) or not 0 < numbers[0] <= numbers[-1]:
        raise Refused(f"--nnodes can't be {text!r}", fix="Give a number, or MIN:MAX:\n  --nnodes=1")
    return numbers[0], numbers[-1]


def _ranks(text: str, context: Context) -> int | None:
    visible = context.visible_gpus()
    if text in ("gpu", "auto") and visible != 0:
        return visible
    if text == "gpu":
        raise Refused(
            "--nproc_per_node=gpu, but no GPU is visible",
            cause='The launcher exits with "Cuda is not available".',
            fix="Check CUDA_VISIBLE_DEVICES and the container's --gpus, or give a number:\n  --nproc_per_node=1",
        )
    if text in ("cpu", "auto"):
        return len(os.sched_getaffinity(0)) if context.hostname and hasattr(os, "sched_getaffinity") else None
    if text in ("xpu", "npu", "mlu", "musa", "hpu"):
        return None
    try:
        ranks = int(text)
    except ValueError:
        ranks = 0
    if ranks < 1:
        raise Refused(
            f"--nproc_per_node can't be {text!r}",
            cause="The launcher takes a positive number, gpu, cpu or auto.",
            fix=f"Give the number of ranks:\n  --nproc_per_node={visible or 1}",
        )
    return ranks


def _program(parsed: Parsed, values: Mapping[str, Any], legacy: bool, version: tuple[int, ...] | None) -> Program:
    injects = legacy and not values.get("use_env")
    if values.get("no_python") and injects:
        raise Refused("--no_python needs --use_env", fix="Add it before the script:\n  --use_env")
    injected = "--local_rank" if version and version < (2, 0) else "--local-rank"
    return parsed.program({} if values.get("run_path") else values, injected if injects else None)


def _oddities(job: Job, values: Mapping[str, Any]) -> list[Problem]:
    if values.get("standalone") and job.min_nodes > 1:
        return [
            Problem(
                summary=f"--standalone with {job.min_nodes} nodes",
                cause="Each node would wait alone at a rendezvous of its own.",
                fix="Replace --standalone:\n  --rdzv_backend=c10d --rdzv_endpoint=FIRST_NODE:29400",
            )
        ]
    if job.rendezvous == "c10d" and job.min_nodes > 1 and not values.get("rdzv_endpoint"):
        return [
            Problem(
                summary="c10d on several nodes has no --rdzv_endpoint",
                cause="It ignores --master_addr, so each node would wait alone at localhost.",
                fix=f"Add:\n  --rdzv_endpoint={quote(values.get('master_addr', 'FIRST_NODE'))}:{C10D_PORT}",
                certain=False,
            )
        ]
    return []
