"""torchrun, and the older torch.distributed.launch [torch distributed/run.py and launch.py, 2.0 to 2.14]."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from preflight.core.text import quote
from preflight.facts.command import Problem
from preflight.facts.job import Job, Launch, Launcher, Program
from preflight.job.context import Context, Refused
from preflight.job.launchers.descriptors import TORCH_LAUNCH, TORCHRUN
from preflight.job.launchers.flags import Flag, Grammar, Parsed, flags
from preflight.job.launchers.rendezvous import C10D_PORT, with_rendezvous
from preflight.knowledge import versions

GRAMMAR = Grammar(
    tool="torchrun",
    newer_than_read=versions.TORCHRUN_IS_NEWER_THAN_READ,
    source="torch/distributed/run.py",
    hyphens_since=versions.TORCH_FLAGS_TAKE_HYPHENS,
    flags=[
        *flags(str, "nnodes", "nproc_per_node", "rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf"),
        *flags(str, "role", "log_dir", "master_addr", "local_addr"),
        Flag("redirects", alias="-r"),
        Flag("tee", alias="-t"),
        *flags(int, "max_restarts", "node_rank", "master_port"),
        Flag("monitor_interval", float),
        Flag("start_method", ("spawn", "fork", "forkserver")),
        Flag("module", None, alias="-m"),
        *flags(None, "standalone", "no_python", "run_path"),
        *flags(str, "local_ranks_filter", "logs_specs", since=versions.TORCHRUN_FILTERS_RANKS, absent_before=True),
        Flag("event_log_handler", since=versions.TORCHRUN_LOGS_EVENTS),
        Flag("numa_binding", since=versions.TORCHRUN_BINDS_NUMA),
        Flag("signals_to_handle", since=versions.TORCHRUN_CHOOSES_SIGNALS),
        *flags(str, "duplicate_stdout_filters", "duplicate_stderr_filters", since=versions.TORCHRUN_CHOOSES_SIGNALS),
        Flag("virtual_local_rank", None, since=versions.TORCHRUN_CHOOSES_SIGNALS),
        Flag("shutdown_timeout", int, since=versions.TORCHRUN_TIMES_SHUTDOWN, absent_before=True),
        Flag("log_line_prefix_template", since=versions.TORCHRUN_PREFIXES_LINES, absent_before=True),
        Flag("print_completion", since=versions.TORCHRUN_PREFIXES_LINES, absent_before=True),
    ],
)
LEGACY_GRAMMAR = GRAMMAR._replace(tool="torch.distributed.launch", flags=[*GRAMMAR.flags, Flag("use_env", None)])
NO_VARIABLE = ("logs_specs", "numa_binding", "print_completion", "use_env")  # the others are also read from PET_NAME
RARELY_A_SCRIPTS = (
    "nproc_per_node",
    "nnodes",
    "master_port",
    "master_addr",
    "rdzv_endpoint",
    "rdzv_backend",
    "standalone",
)
OTHER_DEVICES = ("xpu", "npu", "mlu", "musa", "hpu")


def read_torchrun(argv: Sequence[str], context: Context) -> Launch:
    return _read(argv, context, TORCHRUN, GRAMMAR)


def read_torch_launch(argv: Sequence[str], context: Context) -> Launch:
    return _read(argv, context, TORCH_LAUNCH, LEGACY_GRAMMAR)


def _read(argv: Sequence[str], context: Context, launcher: Launcher, grammar: Grammar) -> Launch:
    parsed = grammar.parse(argv, context.python, context.interpreter)
    values, sources = _with_variables(parsed.values, grammar, context)
    least, most = _nodes(values.get("nnodes", "1"))
    ranks = _ranks(values.get("nproc_per_node", "1"), context)
    env = dict(context.environ.variables)
    if ranks != 1:
        env.setdefault("OMP_NUM_THREADS", "1")
    injects = "omit_local_rank" in launcher.options and not values.get("use_env")
    job = Job(
        launcher=launcher,
        program=_program(parsed, values, injects, context),
        after_flags=parsed.after_flags,
        nnodes=most,
        min_nodes=least,
        nproc_per_node=ranks,
        rendezvous_id=values.get("rdzv_id", "none"),
        env=env,
        sources=sources,
    )
    job = with_rendezvous(job, values, context)
    problems = (*grammar.misplaced(parsed.arguments, RARELY_A_SCRIPTS), *_lonely_nodes(job, values))
    return Launch(job=job, problems=problems)


def _with_variables(
    given: Mapping[str, Any], grammar: Grammar, context: Context
) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings from flags and from PET_ variables, and where each one came from."""
    values = dict(given)
    sources = {name: f"--{name}" for name in given}
    for flag in grammar.flags:
        if flag.name in values or flag.name in NO_VARIABLE:
            continue
        variable = f"PET_{flag.name.upper()}"
        text = context.environ.variables.get(variable)
        if text is not None:
            values[flag.name] = grammar.convert(flag, text, variable, context.python)
            sources[flag.name] = variable
    return values, sources


def _nodes(text: str) -> tuple[int, int]:
    """The fewest and the most nodes."""
    try:
        numbers = [int(part) for part in text.split(":")]
    except ValueError:
        numbers = []
    if len(numbers) not in (1, 2) or not 0 < numbers[0] <= numbers[-1]:
        raise Refused(f"--nnodes can't be {text!r}", fix="Give a number, or MIN:MAX:\n  --nnodes=1")
    return numbers[0], numbers[-1]


def _ranks(text: str, context: Context) -> int | None:
    """The ranks on this node. None where they depend on devices that were not seen."""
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
        can_count = context.hostname and hasattr(os, "sched_getaffinity")
        return len(os.sched_getaffinity(0)) if can_count else None
    if text in OTHER_DEVICES:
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


def _program(parsed: Parsed, values: Mapping[str, Any], injects: bool, context: Context) -> Program:
    injected = None
    if injects:
        if values.get("no_python"):
            raise Refused("--no_python needs --use_env", fix="Add it before the script:\n  --use_env")
        has_hyphens = versions.TORCH_FLAGS_TAKE_HYPHENS.holds_for(context.python)
        injected = "--local-rank" if has_hyphens else "--local_rank"
    if values.get("run_path"):  # it overrules --module and --no_python
        return parsed.program({}, injected)
    return parsed.program(values, injected)


def _lonely_nodes(job: Job, values: Mapping[str, Any]) -> list[Problem]:
    """The ways in which each of several nodes would wait at a rendezvous of its own."""
    if job.min_nodes == 1:
        return []
    if values.get("standalone"):
        problem = Problem(
            summary=f"--standalone with {job.min_nodes} nodes",
            cause="Each node would wait alone at a rendezvous of its own.",
            fix=f"Name a rendezvous:\n  --rdzv_backend=c10d --rdzv_endpoint=FIRST_NODE:{C10D_PORT}\n"
            "  # remove --standalone",
        )
        return [problem]
    if job.rendezvous == "c10d" and not values.get("rdzv_endpoint"):
        problem = Problem(
            summary="c10d on several nodes has no --rdzv_endpoint",
            cause="It ignores --master_addr, so each node would wait alone at localhost.",
            fix=f"Add:\n  --rdzv_endpoint={quote(values.get('master_addr', 'FIRST_NODE'))}:{C10D_PORT}",
            certain=False,
        )
        return [problem]
    return []
