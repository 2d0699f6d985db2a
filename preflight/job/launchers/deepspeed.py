"""The deepspeed command [DeepSpeed launcher/runner.py, 0.9 to 0.20]."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from preflight.core.plugins import Unavailable
from preflight.core.text import listing, quote, shorten
from preflight.facts.command import Problem
from preflight.facts.job import Job, Launch
from preflight.job.context import Context, Refused
from preflight.job.launchers.descriptors import DEEPSPEED
from preflight.job.launchers.flags import Grammar, flags
from preflight.system.files import BadFile, read_text

HAS_NO_SSH = (0, 14, 5)  # before, --no_ssh is short for --no_ssh_check
GRAMMAR = Grammar(
    tool="deepspeed",
    newest=(0, 20),
    source="deepspeed/launcher/runner.py",
    hyphens=False,
    flags=[
        *flags(str, "hostfile/-H include/-i exclude/-e master_addr launcher launcher_args enable_each_rank_log"),
        *flags(int, "num_nodes num_gpus/--num_accelerators master_port"),
        *flags(("tune", "run"), "autotuning"),
        *flags(None, "module no_python no_local_rank no_ssh_check force_multi save_pid"),
        *flags(None, "bind_cores_to_rank", (0, 9), absent_before=True),
        *flags(str, "bind_core_list", (0, 9), absent_before=True),
        *flags(int, "ssh_port", (0, 10, 2), absent_before=True),
        *flags(int, "node_rank", (0, 14, 5), absent_before=True),
        *flags(None, "no_ssh", HAS_NO_SSH),
        *flags(str, "venv_script", (0, 17, 1), absent_before=True),
        *flags(str, "log_level", (0, 17, 6), absent_before=True),
        *flags(None, "quiet/-q", (0, 17, 6), absent_before=True),
        *flags(int, "min_elastic_nodes max_elastic_nodes", (99,)),  # gone from 0.20, so never counted on
        *flags(None, "elastic_training", (99,)),
    ],
)
RARELY_A_SCRIPTS = ("master_port", "master_addr", "num_gpus", "hostfile")
DEFAULT_HOSTFILE = "/job/hostfile"
SLOTS_UNCHECKED = ((0, 15, 2), (0, 19, 5))  # in these, --include takes any slot, and a bare host selects nothing
MOST_SLOTS, MOST_RANKS = 4096, 1_000_000  # of one host, and of all
COUNTS_TOO_EARLY = (0, 10, 0)  # from here, `import deepspeed` may have torch count the GPUs, and keep that count
# What each --launcher looks for [launcher/multinode_runner.py backend_exists].
BACKENDS = {"pdsh": "pdsh", "openmpi": "ompi_info", "mpich": "mpirun", "impi": "mpirun", "slurm": "sinfo"}
Pool = dict[str, list[int]]


def read_deepspeed(words: Sequence[str], context: Context) -> Launch:
    version = context.version("deepspeed")
    parsed = GRAMMAR.parse(words, version, context.interpreter)
    values, env = parsed.values, dict(context.environ.variables)
    if version and version < HAS_NO_SSH and values.pop("no_ssh", False):
        values["no_ssh_check"] = True
    problems = GRAMMAR.misplaced(parsed.arguments, RARELY_A_SCRIPTS)
    port = values.get("master_port", 29500)
    if not 0 < port < 2**16:
        lone_rank_picks = port == 0 and values.get("num_gpus") == 1
        fix = "Use one such as:\n  --master_port 29500"
        raise Refused(f"--master_port {port} is not from 1 to 65535", fix=fix, certain=not lone_rank_picks)
    listed = _hostfile(values, context, problems)
    include, note = _include(values, "" if listed else env.pop("CUDA_VISIBLE_DEVICES", ""))
    pool = _pool(listed, include, values, context, env)
    hosts = list(pool)
    here = _this_host(hosts, values, context) if listed else 0
    slots = pool[hosts[here or 0]]
    problems += _miscounted(slots, context) if not listed and include else []
    if slots:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, slots))
    exported = _environment_files(context) if len(hosts) > 1 and not values.get("no_ssh") else {}
    env |= {key: value for key, (value, _) in exported.items()}
    job = Job(
        launcher=DEEPSPEED,
        after_flags=parsed.after_flags,
        program=parsed.program(values, None if values.get("no_local_rank") else "--local_rank"),
        nnodes=len(hosts),
        min_nodes=len(hosts),
        nproc_per_node=len(slots) or None,
        node_rank=here,
        hosts=tuple(hosts) if listed else (),
        fans_out=len(hosts) > 1 and not values.get("no_ssh"),
        programs=_programs(values, len(hosts)) if listed else (),
        master_addr=(values.get("master_addr") or hosts[0]) if listed else "127.0.0.1",
        master_port=port,
        rendezvous_timeout=1800,
        devices_note=note,
        env=env,
        sources={f"${key}": file for key, (_, file) in exported.items()}
        | ({"master_port": "--master_port"} if "master_port" in values else {}),
    )
    if here is None:
        job = replace(job, doubt="this machine's name is not in the hostfile")
    return Launch(job=job, problems=tuple(problems))


def _programs(values: Mapping[str, Any], hosts: int) -> tuple[str, ...]:
    asks = not values.get("master_addr") or not (values.get("no_ssh") or values.get("no_ssh_check"))
    fans_out = (hosts > 1 or values.get("force_multi")) and not values.get("no_ssh")
    backend = BACKENDS.get(values.get("launcher", "pdsh").lower()) if fans_out else None
    return tuple(filter(None, ("ssh" if asks else None, backend)))


def _miscounted(slots: list[int], context: Context) -> list[Problem]:
    version, visible = context.version("deepspeed"), context.visible_gpus()
    if not version or not COUNTS_TOO_EARLY <= version < SLOTS_UNCHECKED[0] or not context.gpus or not visible:
        return []
    if not visible <= max(slots, default=0) < len(context.gpus.devices):
        return []
    return [
        Problem(
            summary=f"deepspeed may count {visible} of the GPUs, and miss number {max(slots)}",
            cause="Before 0.15.2 it often counts them under CUDA_VISIBLE_DEVICES, numbers them from 0, and exits with "
            f"\"No slot '{max(slots)}' specified on host\".",
            fix="Name them to deepspeed alone:\n  env -u CUDA_VISIBLE_DEVICES deepspeed --include localhost:"
            f"{','.join(map(str, slots))} ...",
            certain=False,
        )
    ]


def _hostfile(values: Mapping[str, Any], context: Context, problems: list[Problem]) -> Pool:
    name = values.get("hostfile", DEFAULT_HOSTFILE)
    path = context.environ.path(name)
    if not os.path.isfile(path):
        if "hostfile" in values and name not in ("", "None", "none", "/dev/null"):
            problems.append(
                Problem(
                    summary=f"the hostfile {name} does not exist",
                    cause="The launcher only warns, and then runs on this machine alone.",
                    fix=f"Correct the path, or write the file:\n  echo 'HOST slots=8' >> {quote(name)}",
                    certain=False,
                )
            )
        return {}
    form = "Each line names one host:\n  HOST slots=8"
    try:
        text = read_text(path)
        if text.startswith("\ufeff"):
            raise BadFile("begins with a byte-order mark, which deepspeed takes for part of the first line")
    except BadFile as error:
        raise Refused(f"{name} {error}", fix=f"Save it as plain UTF-8. {form}") from None
    pool: Pool = {}
    total = 0
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        if not (found := re.match(r"(\S+)\s+slots=(\d{1,9})", line)):
            raise Refused(f"{name}, line {number}: deepspeed can't read {shorten(line, 40)!r}", fix=form)
        if found[1] in pool:
            raise Refused(f"{name}, line {number}: {found[1]} is listed twice", fix=form)
        pool[found[1]] = list(range(min(int(found[2]), MOST_SLOTS)))
        if (total := total + len(pool[found[1]])) > MOST_RANKS:
            raise Unavailable(f"{name} is over the limit of {MOST_RANKS:,} slots, so it is left unread")
    if not pool:
        raise Refused(f"{name} lists no host", fix=form)
    return pool


def _include(values: Mapping[str, Any], devices: str) -> tuple[str, str]:
    """The filter that applies, and a note where CUDA_VISIBLE_DEVICES is thrown away."""
    include, note = values.get("include", ""), ""
    overruling = [name for name in ("include", "exclude") if values.get(name)]
    overruling += [name for name, least in (("num_gpus", 1), ("num_nodes", 2)) if values.get(name, 0) >= least]
    if devices and overruling:
        note = f"deepspeed discards CUDA_VISIBLE_DEVICES when given --{overruling[0]}. To use those GPUs, write only:"
        note += f"\n  --include {quote('localhost:' + devices)}"
    elif devices:
        include = f"localhost:{devices}"
    counted = [name for name in ("num_gpus", "num_nodes") if values.get(name, -1) >= 0]
    chosen = "--include" if values.get("include") else "--exclude" if values.get("exclude") else "CUDA_VISIBLE_DEVICES"
    if counted and (include or values.get("exclude")):
        raise Refused(
            f"--{counted[0]} and {chosen} exclude each other",
            cause="The launcher exits at once.",
            fix=f"Remove --{counted[0]}, and keep:\n  {chosen}={quote(values.get(chosen[2:], devices))}",
        )
    if include and values.get("exclude"):
        raise Refused("--include and --exclude exclude each other", fix=f"Keep only:\n  --include {quote(include)}")
    return include, note


def _pool(listed: Pool, include: str, values: Mapping[str, Any], context: Context, env: Mapping[str, str]) -> Pool:
    """Each host's devices. A list is empty where they are not known."""
    if not listed and values.get("num_nodes", 0) > 1:
        raise Refused(
            f"--num_nodes {values['num_nodes']} without a hostfile",
            cause="The launcher exits at once: it has no other host to use.",
            fix="Name a file with a line 'HOST slots=8' for each:\n  --hostfile FILE",
        )
    pool = listed or {"localhost": list(range(context.visible_gpus(env) or 0))}
    if text := include or values.get("exclude"):
        pool = _filtered(pool, text, bool(include), context.version("deepspeed"))
    hosts = list(pool)[: values["num_nodes"] if values.get("num_nodes", 0) > 0 else None]
    count = min(values.get("num_gpus", 0), MOST_SLOTS)
    return {host: list(range(count)) if count > 0 else pool[host] for host in hosts}


def _filtered(pool: Pool, text: str, including: bool, version: tuple[int, ...] | None) -> Pool:
    flag = "--include" if including else "--exclude"
    named: Pool = {}
    for entry in text.split("@"):
        host, colon, slots = entry.partition(":")
        try:
            named.setdefault(host, []).extend(int(slot) for slot in slots.split(",") if colon)
        except ValueError:
            raise Refused(
                f"deepspeed can't read the devices {shorten(slots, 30)!r}",
                cause=f"In {flag} and in CUDA_VISIBLE_DEVICES it takes only whole numbers.",
                fix="Name them by index:\n  --include localhost:0,1",
            ) from None
        if host not in pool:
            raise Refused(
                f"{flag} names {host!r}, which is not a known host",
                cause=f"The launcher knows only {listing(pool, 4)}.",
                fix=f"Put the host before the devices:\n  {flag} {quote(next(iter(pool)))}:0,1",
            )
    lax = including and version is not None and SLOTS_UNCHECKED[0] <= version <= SLOTS_UNCHECKED[1]
    chosen: Pool = {}
    for host, has in pool.items():
        wanted = sorted(set(named.get(host, ())))
        if has and not including and not set(wanted) <= set(has):
            raise Refused(f"{flag} names a device that {host} lacks", fix=f"Name only 0 to {len(has) - 1}.")
        if including and host in named and (wanted or not lax):
            chosen[host] = wanted or has  # devices that don't exist are gpu-count's to report
        elif not including and (host not in named or (wanted and set(has) != set(wanted))):
            chosen[host] = [slot for slot in has if slot not in wanted]
    if not chosen:
        cause = "In this version of deepspeed, a host without a list of devices selects none." if lax else ""
        raise Refused(
            f"{flag} leaves no device", cause=cause, fix=f"List them:\n  --include {quote(next(iter(pool)))}:0,1"
        )
    return chosen


def _this_host(hosts: list[str], values: Mapping[str, Any], context: Context) -> int | None:
    if values.get("no_ssh"):
        if not 0 <= (rank := values.get("node_rank", -1)) < len(hosts):
            raise Refused(
                f"--no_ssh needs a --node_rank from 0 to {len(hosts) - 1}", fix="On the first node:\n  --node_rank 0"
            )
        return int(rank)
    if len(hosts) == 1 and not values.get("force_multi"):
        return 0  # one host is always run here, whatever its name
    own = ("localhost", (context.hostname or "localhost").split(".")[0])
    mine = (i for i, host in enumerate(hosts) if host.split(".")[0] in own or host in ("127.0.0.1", *context.addresses))
    return next(mine, None)


def _environment_files(context: Context) -> dict[str, tuple[str, str]]:
    """Each variable's value, and the file that gives it."""
    variables = {}
    name = context.environ.variables.get("DS_ENV_FILE", ".deepspeed_env")
    for path in filter(os.path.isfile, (context.environ.home / name, context.environ.cwd / name)):
        try:
            lines = read_text(path).removesuffix("\n").split("\n") if os.path.getsize(path) else []
        except BadFile as error:
            raise Refused(f"{path} {error}", fix="Save it as UTF-8, with NAME=value on each line.") from None
        for number, line in enumerate(lines, 1):
            key, equals, value = line.partition("=")
            if not equals:
                raise Refused(
                    f"{name}, line {number}, has no '='",
                    cause="The launcher crashes on such a line, even a blank one or a comment.",
                    fix=f"Delete those lines:\n  sed -i '/=/!d' {quote(path)}",
                )
            variables[key.strip()] = value.strip().strip("'\""), str(path)
    return variables
