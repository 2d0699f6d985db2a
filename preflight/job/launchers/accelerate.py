"""accelerate launch [accelerate commands/launch.py and utils/launch.py, 0.16 to 1.16]."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from preflight.core.plugins import Unavailable
from preflight.core.text import listing, quote
from preflight.facts import rtx40
from preflight.facts.command import Problem
from preflight.facts.job import AccelerateSettings, Job, Launch, Launcher
from preflight.job.context import Context, Refused
from preflight.job.launchers.accelerate_config import find_config, read_config
from preflight.job.launchers.accelerate_flags import DEEPSPEED_FLAGS, GRAMMAR
from preflight.job.launchers.deepspeed import read_deepspeed
from preflight.job.launchers.descriptors import ACCELERATE
from preflight.job.launchers.rendezvous import STATIC_PORT, with_rendezvous
from preflight.knowledge import versions

MODES = {"cpu": "MULTI_CPU", "tpu": "XLA", "use_deepspeed": "DEEPSPEED", "use_fsdp": "FSDP", "multi_gpu": "MULTI_GPU"}
ONE_PROCESS_MODES = ("NO", "MULTI_CPU", "XLA")  # the launcher itself starts a single process
# With a deepspeed_config_file these may be flags, but not keys of accelerate's file [DeepSpeedPlugin].
IN_THE_JSON = (
    "gradient_accumulation_steps",
    "gradient_clipping",
    "zero_stage",
    "zero3_save_16bit_model",
    "offload_optimizer_device",
    "offload_optimizer_nvme_path",
    "offload_param_device",
    "offload_param_nvme_path",
)
RARELY_A_SCRIPTS = ("main_process_port", "main_process_ip", "multi_gpu", "num_machines", "machine_rank")
# accelerate has no flag for these, so torch's parser takes them from its variables.
TORCHRUN_VARIABLES = {"local_addr": "PET_LOCAL_ADDR", "signals_to_handle": "PET_SIGNALS_TO_HANDLE"}
JOB_FIELDS = {"nproc_per_node": "num_processes", "nnodes": "num_machines", "master_port": "main_process_port"}


@dataclass(frozen=True)
class FlagsAndFile:
    """What the launcher was told. A flag beats the key of the same name."""

    flags: Mapping[str, Any]
    config: Mapping[str, Any]  # empty where no file is read
    path: Path | None
    name: str  # the file's, as a message gives it

    def get(self, key: str, default: Any = None) -> Any:
        value = self.flags.get(key, self.config.get(key))
        return default if value is None else value

    def number(self, key: str) -> int | None:
        value = self.get(key)
        if value is None:
            return None
        try:
            return int(value)
        except (TypeError, ValueError, OverflowError):
            raise Refused(f"{key} in {self.name} is not a number", fix=f"Give one:\n  {key}: 1") from None

    def sources(self) -> dict[str, str]:
        """Where each of the job's fields was set."""
        sources = {}
        for field, key in JOB_FIELDS.items():
            if key in self.flags:
                sources[field] = f"--{key}"
            elif self.get(key) is not None:
                sources[field] = self.name
        return sources


def read_accelerate(argv: Sequence[str], context: Context) -> Launch:
    parsed = GRAMMAR.parse(argv, context.python)
    told = _with_file(parsed.values, context)
    visible = 0 if told.flags.get("cpu") else context.visible_gpus()
    mode = _mode(told, visible)
    nodes = told.number("num_machines") or 1
    total = _total_processes(told, visible)
    settings = _settings(told, mode, context)
    starts_ranks = mode not in ONE_PROCESS_MODES
    if starts_ranks and not _hostfile_counts(settings) and total is not None and total < nodes:
        raise Refused(
            f"{total} processes on {nodes} machines leave none for each",
            cause="The setting num_processes is the total over all machines.",
            fix=f"Give the total:\n  --num_processes {nodes * (visible or 1)}",
        )

    job = Job(
        launcher=_launcher(told),
        program=parsed.program(told.flags),
        after_flags=parsed.after_flags,
        on_cpu=bool(told.config.get("use_cpu")) or mode == "MULTI_CPU",
        rendezvous="none",
        env=_environment(told, mode, nodes, context),
        devices_note=_devices_note(told, context),
        accelerate=settings,
        sources=told.sources(),
    )
    if starts_ranks:
        per_node = None if total is None else total // nodes
        job = replace(job, nnodes=nodes, min_nodes=nodes, nproc_per_node=per_node, rendezvous="static")
        job = _with_master(job, settings, told, context)
    problems = (
        *GRAMMAR.misplaced(parsed.arguments, RARELY_A_SCRIPTS),
        *_processes_ignored(told, mode, total),
        *_said_twice(told, settings),
    )
    return Launch(job=job, problems=problems)


def _with_file(flags: Mapping[str, Any], context: Context) -> FlagsAndFile:
    path = None
    if "config_file" in flags or not flags.get("cpu"):
        path = find_config(flags.get("config_file"), context.environ)
    name = flags.get("config_file", str(path))
    config = read_config(path, name, GRAMMAR.knows(context.python), context) if path else {}
    if config.get("compute_environment") == "AMAZON_SAGEMAKER":
        raise Unavailable("the job runs on SageMaker, not here")
    return FlagsAndFile(flags, config, path, name)


def _launcher(told: FlagsAndFile) -> Launcher:
    """The descriptor for this command: --multi_gpu refuses a single process."""
    if not told.flags.get("multi_gpu"):
        return ACCELERATE
    ranks = ACCELERATE.options["nproc_per_node"]._replace(replaces_when_one=("--multi_gpu",))
    return ACCELERATE.with_options(nproc_per_node=ranks)


def _mode(told: FlagsAndFile, visible: int | None) -> str:
    """accelerate's distributed_type."""
    chosen = [flag for flag in MODES if told.flags.get(flag)]
    if len(chosen) > 1:
        removals = "".join(f"\n  # remove --{flag}" for flag in chosen[1:])
        summary = f"{listing(f'--{flag}' for flag in chosen)} exclude each other"
        raise Refused(summary, fix=f"Keep only one of them:\n  --{chosen[0]}{removals}")
    several_processes = told.flags.get("num_processes", 2) > 1
    if told.flags.get("multi_gpu") and not several_processes:
        fix = "Remove --multi_gpu, or ask for more:\n  --num_processes 2"
        raise Refused("--multi_gpu needs at least 2 processes", fix=fix)
    if chosen:
        return MODES[chosen[0]]
    if told.flags.get("use_megatron_lm"):
        return "MEGATRON_LM"
    if told.config:
        return str(told.config["distributed_type"])
    several_gpus = visible is None or visible > 1
    return "MULTI_GPU" if several_gpus and several_processes else "NO"


def _total_processes(told: FlagsAndFile, visible: int | None) -> int | None:
    """The processes on all machines. None where that is the number of GPUs, and they were not seen."""
    total = told.number("num_processes")
    if total is not None:
        return total
    if told.config and told.config["distributed_type"] != "NO":
        fix = f"Give it before the script:\n  --num_processes {visible or 1}"
        raise Refused(f"{told.name} has no num_processes", fix=fix)
    if told.config or visible == 0:
        return 1
    return visible


def _settings(told: FlagsAndFile, mode: str, context: Context) -> AccelerateSettings:
    precision = told.get("mixed_precision") or None
    if precision is None and told.get("fp16"):
        precision = "fp16"
    deepspeed_flags = [flag.name for flag in DEEPSPEED_FLAGS]
    return AccelerateSettings(
        file=told.path,
        distributed_type=mode,
        mixed_precision=precision,
        fsdp=_prefixed_section(told, "fsdp_config", "fsdp_", context),
        deepspeed=_merged(told.config.get("deepspeed_config") or {}, deepspeed_flags, told, context),
        parallelism=_prefixed_section(told, "parallelism_config", "parallelism_config_", context),
    )


def _prefixed_section(told: FlagsAndFile, section: str, prefix: str, context: Context) -> dict[str, Any]:
    """A section whose keys the file may give with or without the prefix that its flags have."""
    stored = told.config.get(section) or {}
    prefixed = {prefix + str(key).removeprefix(prefix): value for key, value in stored.items()}
    return _merged(prefixed, [name for name in told.flags if name.startswith(prefix)], told, context)


def _merged(section: Mapping[Any, Any], names: Sequence[str], told: FlagsAndFile, context: Context) -> dict[str, Any]:
    """A section of the file together with the flags of these names."""
    stored = {str(key): value for key, value in section.items()}
    typed = {name: told.flags[name] for name in names if name in told.flags}
    if versions.FLAGS_BEAT_SECTIONS.holds_for(context.python):
        return stored | typed
    return typed | stored


def _hostfile_counts(settings: AccelerateSettings) -> bool:
    """Whether accelerate would leave several machines to the deepspeed command."""
    by_torchrun = settings.deepspeed.get("deepspeed_multinode_launcher") == "standard"
    return settings.distributed_type == "DEEPSPEED" and not by_torchrun


def _processes_ignored(told: FlagsAndFile, mode: str, total: int | None) -> list[Problem]:
    if mode != "NO" or not told.config or (total or 1) <= 1:
        return []
    problem = Problem(
        summary=f"{total} processes are asked for, but one will run",
        cause=f"{told.name} has distributed_type: 'NO', which ignores num_processes.",
        fix="Add before the script:\n  --multi_gpu",
        certain=False,
    )
    return [problem]


def _said_twice(told: FlagsAndFile, settings: AccelerateSettings) -> list[Problem]:
    """The keys of accelerate's file that may not stand beside a JSON file for DeepSpeed."""
    json_file = settings.deepspeed.get("deepspeed_config_file") or "none"
    if settings.distributed_type != "DEEPSPEED" or json_file == "none":
        return []
    keys = [key for key in told.config.get("deepspeed_config") or {} if key in IN_THE_JSON]
    stored_precision = told.config.get("mixed_precision", told.config.get("fp16") or None)
    if stored_precision is not None and "mixed_precision" not in told.flags:
        keys.append("mixed_precision")
    if not keys:
        return []
    deletion = f"/^ *({'|'.join(keys)}):/d"
    problem = Problem(
        summary=f"accelerate's config sets {listing(keys, 2)} beside a DeepSpeed JSON",
        cause='Each rank would stop with "the following accelerate config variables will be ignored".',
        fix="Set them in the JSON, and remove them from accelerate's file:\n"
        f"  sed -i -E {quote(deletion)} {quote(told.name)}",
        certain=False,  # a script that makes no Accelerator, or its own plugin from flags, gets past it
    )
    return [problem]


def _environment(told: FlagsAndFile, mode: str, nodes: int, context: Context) -> dict[str, str]:
    """The variables that the ranks will see."""
    env = dict(context.environ.variables)
    ids = str(told.get("gpu_ids", "all"))
    if ids != "all":
        multi_gpu_on_one_node = mode == "MULTI_GPU" and nodes == 1
        if multi_gpu_on_one_node and told.config and "," not in ids:
            raise Refused(
                f"multi-GPU with the single GPU id {ids}",
                cause="The launcher wants at least two.",
                fix="Name more, or use them all:\n  --gpu_ids all",
            )
        env["CUDA_VISIBLE_DEVICES"] = ids
    env.setdefault("OMP_NUM_THREADS", str(told.flags.get("num_cpu_threads_per_process", 1)))
    if context.gpus and mode != "NO" and rtx40.accelerate_objects(context.gpus, context.python):
        for switch in rtx40.SWITCHES:
            env.setdefault(switch, "1")
    return env


def _devices_note(told: FlagsAndFile, context: Context) -> str:
    ids = str(told.get("gpu_ids", "all"))
    if ids in ("all", context.environ.variables.get("CUDA_VISIBLE_DEVICES", ids)):
        return ""
    return "accelerate's gpu_ids overwrites CUDA_VISIBLE_DEVICES. To keep the variable, add:\n  --gpu_ids all"


def _with_master(job: Job, settings: AccelerateSettings, told: FlagsAndFile, context: Context) -> Job:
    """The job with the rendezvous that accelerate sets up through torchrun or deepspeed."""
    port = told.number("main_process_port")
    if port is None:
        port = STATIC_PORT
    if job.nnodes == 1:
        return _on_one_machine(job, port, told, context)

    address = told.get("main_process_ip")
    rank = told.number("machine_rank") or 0
    if _hostfile_counts(settings):
        return _through_deepspeed(job, settings.deepspeed, address, port or STATIC_PORT, rank, context)
    if not address:
        raise Refused(
            f"{job.nnodes} machines, but no main_process_ip",
            cause='They would all look for a master called "None".',
            fix="Name the first machine:\n  --main_process_ip HOST",
            certain="PET_RDZV_ENDPOINT" not in job.env,  # with same_network, torch takes that instead
        )
    if port == 0:
        _refuse_port_zero(job, told, "on several machines")
    return _through_torchrun(job, {"rdzv_endpoint": f"{address}:{port}", "node_rank": rank}, told.flags, context)


def _on_one_machine(job: Job, port: int, told: FlagsAndFile, context: Context) -> Job:
    if port == 0 and versions.PORT_ZERO_PICKS.holds_for(context.python):
        return replace(_through_torchrun(job, {"master_port": STATIC_PORT}, {}, context), master_port=None)
    if port == 0:
        _refuse_port_zero(job, told, f"before accelerate {versions.PORT_ZERO_PICKS.since}")
    job = _through_torchrun(job, {"master_port": port}, told.flags, context)
    if versions.BUSY_PORT_MOVES.holds_for(context.python):
        return replace(job, if_port_taken="moves")
    return job


def _refuse_port_zero(job: Job, told: FlagsAndFile, when: str) -> None:
    if told.flags.get("rdzv_backend", "static") == "static":
        raise Refused(
            f"port 0 doesn't work {when}",
            cause="The ranks would not learn which port was picked, and they would hang.",
            fix=f"Name a free one:\n  --main_process_port {STATIC_PORT + 1}",
            certain=job.distributed,
        )


def _through_torchrun(job: Job, master: Mapping[str, Any], flags: Mapping[str, Any], context: Context) -> Job:
    values = {key: job.env[name] for key, name in TORCHRUN_VARIABLES.items() if name in job.env}
    values |= {key: flags[key] for key in ("rdzv_backend", "rdzv_conf") if key in flags}
    meeting = with_rendezvous(job, {**values, **master}, context)
    return replace(meeting, launcher=job.launcher, sources=job.sources)  # the user still speaks to accelerate


def _through_deepspeed(
    job: Job, settings: Mapping[str, Any], address: object, port: int, rank: int, context: Context
) -> Job:
    """On several machines accelerate runs the deepspeed command."""
    argv = ["--hostfile", str(settings.get("deepspeed_hostfile")), "--master_port", str(port)]
    if address:
        argv += ["--master_addr", str(address)]
    through = str(settings.get("deepspeed_multinode_launcher") or "pdsh")
    if through == "nossh":
        argv += ["--no_ssh", "--node_rank", str(rank)]
    else:
        argv += ["--launcher", through]
    if settings.get("deepspeed_exclusion_filter"):
        argv += ["--exclude", str(settings["deepspeed_exclusion_filter"])]
    elif settings.get("deepspeed_inclusion_filter"):
        argv += ["--include", str(settings["deepspeed_inclusion_filter"])]
    elif job.nproc_per_node:
        argv += ["--num_gpus", str(job.nproc_per_node)]
    inner = read_deepspeed([*argv, "script"], context.with_variables(job.env)).job
    assert inner
    return replace(
        inner, launcher=job.launcher, program=job.program, after_flags=job.after_flags, accelerate=job.accelerate
    )
