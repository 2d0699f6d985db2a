"""The deepspeed command [DeepSpeed launcher/runner.py, 0.9 to 0.20]."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from preflight.core.text import quote
from preflight.facts.command import Problem
from preflight.facts.job import Job, Launch, Launcher
from preflight.job.context import Context, Refused
from preflight.job.launchers.deepspeed_devices import choose, inclusion_filter, overruling_flag
from preflight.job.launchers.deepspeed_files import read_exported, read_hostfile
from preflight.job.launchers.descriptors import DEEPSPEED
from preflight.job.launchers.flags import Flag, Grammar, flags
from preflight.knowledge import versions

GRAMMAR = Grammar(
    tool="deepspeed",
    newer_than_read=versions.DEEPSPEED_RUNNER_IS_NEWER_THAN_READ,
    source="deepspeed/launcher/runner.py",
    hyphens=False,
    flags=[
        Flag("hostfile", alias="-H"),
        Flag("include", alias="-i"),
        Flag("exclude", alias="-e"),
        *flags(str, "master_addr", "launcher", "launcher_args", "enable_each_rank_log"),
        Flag("num_nodes", int),
        Flag("num_gpus", int, alias="--num_accelerators"),
        Flag("master_port", int),
        Flag("autotuning", ("tune", "run")),
        *flags(None, "module", "no_python", "no_local_rank", "no_ssh_check", "force_multi", "save_pid"),
        Flag("bind_cores_to_rank", None, since=versions.DEEPSPEED_BINDS_CORES, absent_before=True),
        Flag("bind_core_list", since=versions.DEEPSPEED_BINDS_CORES, absent_before=True),
        Flag("ssh_port", int, since=versions.DEEPSPEED_TAKES_SSH_PORT, absent_before=True),
        Flag("node_rank", int, since=versions.DEEPSPEED_HAS_NO_SSH, absent_before=True),
        Flag("no_ssh", None, since=versions.DEEPSPEED_HAS_NO_SSH),
        Flag("venv_script", since=versions.DEEPSPEED_TAKES_VENV_SCRIPT, absent_before=True),
        Flag("log_level", since=versions.DEEPSPEED_TAKES_LOG_LEVEL, absent_before=True),
        Flag("quiet", None, alias="-q", since=versions.DEEPSPEED_TAKES_LOG_LEVEL, absent_before=True),
        *flags(int, "min_elastic_nodes", "max_elastic_nodes", dropped=True),
        Flag("elastic_training", None, dropped=True),
    ],
)
RARELY_A_SCRIPTS = ("master_port", "master_addr", "num_gpus", "hostfile")
DEFAULT_HOSTFILE = "/job/hostfile"
NO_HOSTFILE = ("", "None", "none", "/dev/null")  # what people write to switch the default one off
USUAL_PORT = 29500
RENDEZVOUS_TIMEOUT = 1800
# What each --launcher looks for [launcher/multinode_runner.py backend_exists].
BACKENDS = {"pdsh": "pdsh", "openmpi": "ompi_info", "mpich": "mpirun", "impi": "mpirun", "slurm": "sinfo"}


def read_deepspeed(argv: Sequence[str], context: Context) -> Launch:
    parsed = GRAMMAR.parse(argv, context.python, context.interpreter)
    values = parsed.values
    if "no_ssh" in values and not versions.DEEPSPEED_HAS_NO_SSH.holds_for(context.python):
        values["no_ssh_check"] = values.pop("no_ssh")  # there it is an abbreviation
    port = _port(values)
    listed = read_hostfile(values.get("hostfile", DEFAULT_HOSTFILE), context.environ)

    env = dict(context.environ.variables)
    devices = "" if listed else env.pop("CUDA_VISIBLE_DEVICES", "")
    include = inclusion_filter(values, devices)
    pool = choose(listed, include, values, context.with_variables(env))
    hosts = list(pool)
    here = _this_host(hosts, values, context) if listed else 0
    slots = pool[hosts[here or 0]]
    if slots:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, slots))

    job = Job(
        launcher=_launcher(parsed.typed, hosts),
        program=parsed.program(values, None if values.get("no_local_rank") else "--local_rank"),
        after_flags=parsed.after_flags,
        nproc_per_node=len(slots) or None,
        master_addr="127.0.0.1",
        master_port=port,
        rendezvous_timeout=RENDEZVOUS_TIMEOUT,
        devices_note=_devices_note(values, devices),
        env=env,
        sources={"master_port": "--master_port"} if "master_port" in values else {},
    )
    problems = GRAMMAR.misplaced(parsed.arguments, RARELY_A_SCRIPTS)
    if listed:
        job = _on_hosts(job, hosts, here, values, context)
    else:
        problems += _missing_hostfile(values)
    if include and not listed:
        problems += _miscounted(slots, context)
    return Launch(job=job, problems=tuple(problems))


def _port(values: Mapping[str, Any]) -> int:
    port: int = values.get("master_port", USUAL_PORT)
    if not 0 < port < 2**16:
        lone_rank_picks = port == 0 and values.get("num_gpus") == 1
        fix = f"Use one such as:\n  --master_port {USUAL_PORT}"
        raise Refused(f"--master_port {port} is not from 1 to 65535", fix=fix, certain=not lone_rank_picks)
    return port


def _launcher(typed: Mapping[str, str], hosts: Sequence[str]) -> Launcher:
    """The descriptor for this command: deepspeed takes either numbers of devices or lists of them, never both."""

    def given(*names: str) -> tuple[str, ...]:
        return tuple(typed[name] for name in names if name in typed)

    host = hosts[0] if len(hosts) == 1 else "HOST"
    ranks, devices = DEEPSPEED.options["nproc_per_node"], DEEPSPEED.options["devices"]
    return DEEPSPEED.with_options(
        nproc_per_node=ranks._replace(replaces=given("include", "exclude")),
        devices=devices._replace(prefix=f"{host}:", replaces=given("num_gpus", "num_nodes", "exclude")),
    )


def _on_hosts(job: Job, hosts: list[str], here: int | None, values: Mapping[str, Any], context: Context) -> Job:
    """The job on the hosts of a hostfile, of which this machine is number `here`."""
    fans_out = len(hosts) > 1 and not values.get("no_ssh")
    env, sources = dict(job.env), dict(job.sources)
    if fans_out:
        for name, exported in read_exported(context.environ).items():
            env[name] = exported.value
            sources[f"${name}"] = exported.file
    return replace(
        job,
        nnodes=len(hosts),
        min_nodes=len(hosts),
        node_rank=here,
        hosts=tuple(hosts),
        fans_out=fans_out,
        programs=_programs(values, len(hosts)),
        master_addr=values.get("master_addr") or hosts[0],
        doubt="this machine's name is not in the hostfile" if here is None else "",
        env=env,
        sources=sources,
    )


def _programs(values: Mapping[str, Any], hosts: int) -> tuple[str, ...]:
    """The programs through which deepspeed reaches the hosts of a hostfile."""
    programs = []
    asks_for_address = not values.get("master_addr")
    tries_login = not values.get("no_ssh") and not values.get("no_ssh_check")
    if asks_for_address or tries_login:
        programs.append("ssh")
    several = hosts > 1 or values.get("force_multi")
    backend = values.get("launcher", "pdsh").lower()
    if several and not values.get("no_ssh") and backend in BACKENDS:
        programs.append(BACKENDS[backend])
    return tuple(programs)


def _this_host(hosts: list[str], values: Mapping[str, Any], context: Context) -> int | None:
    """This machine's place among the hosts. None where no name of it is there."""
    if values.get("no_ssh"):
        rank: int = values.get("node_rank", -1)
        if not 0 <= rank < len(hosts):
            fix = "On the first node:\n  --node_rank 0"
            raise Refused(f"--no_ssh needs a --node_rank from 0 to {len(hosts) - 1}", fix=fix)
        return rank
    if len(hosts) == 1 and not values.get("force_multi"):
        return 0  # one host is always run here, whatever its name
    own_names = ("localhost", (context.hostname or "localhost").split(".")[0])
    own_addresses = ("127.0.0.1", *context.addresses)
    for index, host in enumerate(hosts):
        if host.split(".")[0] in own_names or host in own_addresses:
            return index
    return None


def _devices_note(values: Mapping[str, Any], devices: str) -> str:
    flag = overruling_flag(values)
    if not devices or not flag:
        return ""
    line = f"--include {quote('localhost:' + devices)}"
    if flag != "--include":
        line += f"  # in place of {flag}"
    return f"deepspeed discards CUDA_VISIBLE_DEVICES when given {flag}. To use those GPUs, write:\n  {line}"


def _missing_hostfile(values: Mapping[str, Any]) -> list[Problem]:
    name = values.get("hostfile", "")
    if name in NO_HOSTFILE:
        return []
    problem = Problem(
        summary=f"the hostfile {name} does not exist",
        cause="The launcher only warns, and then runs on this machine alone.",
        fix=f"Correct the path, or write the file:\n  echo 'HOST slots=8' >> {quote(name)}",
        certain=False,
    )
    return [problem]


def _miscounted(slots: list[int], context: Context) -> list[Problem]:
    """Some releases count the GPUs before they set CUDA_VISIBLE_DEVICES aside."""
    mended = versions.DEEPSPEED_TAKES_ANY_SLOT
    affected = versions.DEEPSPEED_COUNTS_TOO_EARLY.holds_for(context.python) and not mended.holds_for(context.python)
    visible = context.visible_gpus()
    if not affected or not context.gpus or not visible:
        return []
    highest = max(slots, default=0)
    if not visible <= highest < len(context.gpus.devices):
        return []
    problem = Problem(
        summary=f"deepspeed may count {visible} of the GPUs, and miss number {highest}",
        cause=f"Before {mended.since} it often counts them under CUDA_VISIBLE_DEVICES, numbers them from 0, and "
        f"exits with \"No slot '{highest}' specified on host\".",
        fix="Name them to deepspeed alone:\n"
        f"  env -u CUDA_VISIBLE_DEVICES deepspeed --include localhost:{','.join(map(str, slots))} ...",
        certain=False,
    )
    return [problem]
