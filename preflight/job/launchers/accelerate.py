"""accelerate launch [accelerate commands/launch.py and utils/launch.py, 0.16 to 1.16]."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from preflight.core.plugins import Unavailable
from preflight.core.text import listing, quote
from preflight.facts import rtx40
from preflight.facts.command import Problem
from preflight.facts.job import AccelerateSettings, Job, Launch
from preflight.job.context import Context, Refused
from preflight.job.launchers.accelerate_config import find_config, read_config
from preflight.job.launchers.deepspeed import read_deepspeed
from preflight.job.launchers.descriptors import ACCELERATE
from preflight.job.launchers.flags import Grammar, flags
from preflight.job.launchers.torchrun import with_rendezvous


def _prefixed(prefix: str, names: str) -> str:
    return " ".join(prefix + name for name in names.split())


DEEPSPEED_FLAGS = [
    *flags(int, "zero_stage gradient_accumulation_steps"),
    *flags(float, "gradient_clipping"),
    *flags(str, "offload_optimizer_device offload_param_device offload_optimizer_nvme_path offload_param_nvme_path"),
    *flags(str, "zero3_init_flag zero3_save_16bit_model"),
    *flags(str, _prefixed("deepspeed_", "config_file hostfile exclusion_filter inclusion_filter multinode_launcher")),
    *flags(str, "deepspeed_moe_layer_cls_names"),
]
_FSDP = (
    "version offload_params min_num_params sharding_strategy reshard_after_forward auto_wrap_policy backward_prefetch "
    "backward_prefetch_policy transformer_layer_cls_to_wrap state_dict_type forward_prefetch use_orig_params "
    "cpu_ram_efficient_loading sync_module_states activation_checkpointing activation_checkpointing_offload"
)
_PARALLELISM = (
    "dp_replicate_size dp_shard_size tp_size cp_size cp_backend cp_comm_strategy sp_size sp_backend sp_seq_length "
    "sp_seq_length_is_variable sp_attn_implementation"
)
GRAMMAR = Grammar(
    tool="accelerate launch",
    newest=(1, 16),
    source="accelerate/commands/launch.py",
    abbreviations=False,
    open_prefixes=("megatron_lm_", "fp8_", "dynamo_", "aws_", "mpirun_"),
    flags=[
        *flags(None, "cpu multi_gpu tpu use_deepspeed use_fsdp use_megatron_lm use_parallelism_config same_network"),
        *flags(None, "module/-m no_python debug quiet/-q enable_cpu_affinity downcast_bf16 ipex use_xpu"),
        *flags(None, "dynamo_use_fullgraph dynamo_use_dynamic dynamo_use_regional_compilation fp16 use_mps_device"),
        *flags(None, "tpu_cluster no_tpu_cluster tpu_use_sudo fp8_use_autocast_during_eval use_tp mps ipex_enabled"),
        *flags(
            int, "num_processes num_machines num_cpu_threads_per_process machine_rank main_process_port max_restarts"
        ),
        *flags(float, "monitor_interval"),
        *flags(("no", "fp16", "bf16", "fp8"), "mixed_precision"),
        *flags(str, "config_file gpu_ids main_process_ip tee/-t log_dir role rdzv_backend rdzv_conf vm env"),
        *flags(str, "main_training_function tp_size"),
        *flags(str, _prefixed("fsdp_", _FSDP)),
        *flags(str, _prefixed("parallelism_config_", _PARALLELISM)),
        *DEEPSPEED_FLAGS,
    ],
)
MODES = {"cpu": "MULTI_CPU", "tpu": "XLA", "use_deepspeed": "DEEPSPEED", "use_fsdp": "FSDP", "multi_gpu": "MULTI_GPU"}
FROM_FILE = ("num_processes", "num_machines", "machine_rank", "gpu_ids", "main_process_ip", "main_process_port",
             "mixed_precision")  # fmt: skip
# With a deepspeed_config_file these may be flags, but not keys of accelerate's file [DeepSpeedPlugin].
IN_THE_JSON = ("gradient_accumulation_steps", "gradient_clipping", "zero_stage", "zero3_save_16bit_model",
               "offload_optimizer_device", "offload_optimizer_nvme_path", "offload_param_device",
               "offload_param_nvme_path")  # fmt: skip
RARELY_A_SCRIPTS = ("main_process_port", "main_process_ip", "multi_gpu", "num_machines", "machine_rank")
# accelerate has no flag for these, so torch's parser takes them from its variables.
TORCHRUN_VARIABLES = {"local_addr": "PET_LOCAL_ADDR", "signals_to_handle": "PET_SIGNALS_TO_HANDLE"}

FLAGS_BEAT_SECTIONS = (1, 5)
PORT_ZERO_PICKS = (1, 7)
BUSY_PORT_MOVES = (1, 8)


def read_accelerate(words: Sequence[str], context: Context) -> Launch:
    version = context.version("accelerate")
    parsed = GRAMMAR.parse(words, version)
    given = parsed.values
    path = (
        None
        if given.get("cpu") and "config_file" not in given
        else find_config(given.get("config_file"), context.environ)
    )
    name = given.get("config_file", str(path))
    config = read_config(path, name, GRAMMAR.knows(version), context) if path else {}
    if config.get("compute_environment") == "AMAZON_SAGEMAKER":
        raise Unavailable("the job runs on SageMaker, not here")
    values = {key: config[key] for key in FROM_FILE if config.get(key) is not None} | given
    problems = GRAMMAR.misplaced(parsed.arguments, RARELY_A_SCRIPTS)
    visible = 0 if given.get("cpu") else context.visible_gpus()
    mode = _mode(given, config, visible)
    nodes = _number(values, "num_machines", name) or 1
    total = _number(values, "num_processes", name)
    if total is None and config and config["distributed_type"] != "NO":
        raise Refused(
            f"{name} has no num_processes", fix=f"Give it before the script:\n  --num_processes {visible or 1}"
        )
    total = (1 if config else visible if visible != 0 else 1) if total is None else total
    alone = mode in ("NO", "MULTI_CPU", "XLA")
    if mode == "NO" and config and (total or 1) > 1:
        problems.append(
            Problem(
                summary=f"{total} processes are asked for, but one will run",
                cause=f"{name} has distributed_type: 'NO', which ignores num_processes.",
                fix="Add before the script:\n  --multi_gpu",
                certain=False,
            )
        )
    deepspeed = _section(config, "deepspeed_config", "", given, version)
    hostfile_counts = mode == "DEEPSPEED" and deepspeed.get("deepspeed_multinode_launcher") != "standard"
    if not alone and not hostfile_counts and total is not None and total < nodes:
        raise Refused(
            f"{total} processes on {nodes} machines leave none for each",
            cause="The setting num_processes is the total over all machines.",
            fix=f"Give the total:\n  --num_processes {nodes * (visible or 1)}",
        )
    settings = AccelerateSettings(
        file=path,
        distributed_type=mode,
        mixed_precision=values.get("mixed_precision") or ("fp16" if config.get("fp16") or given.get("fp16") else None),
        fsdp=_section(config, "fsdp_config", "fsdp_", given, version),
        deepspeed=deepspeed,
        parallelism=_section(config, "parallelism_config", "parallelism_config_", given, version),
    )
    if mode == "DEEPSPEED" and (settings.deepspeed.get("deepspeed_config_file") or "none") != "none":
        problems += _said_twice(config, given, name)
    job = Job(
        launcher=ACCELERATE,
        program=parsed.program(given),
        after_flags=parsed.after_flags,
        on_cpu=bool(given.get("cpu") or config.get("use_cpu") or mode == "MULTI_CPU"),
        rendezvous="none",
        env=_environment(values, mode, nodes, bool(config), context),
        devices_note=_devices_note(values, context),
        accelerate=settings,
        sources={
            field: f"--{key}" if key in given else name
            for field, key in (
                ("nproc_per_node", "num_processes"),
                ("nnodes", "num_machines"),
                ("master_port", "main_process_port"),
            )
            if key in values
        },
    )
    if not alone:
        job = replace(job, nnodes=nodes, min_nodes=nodes, nproc_per_node=total and total // nodes, rendezvous="static")
        job = _with_master(job, values, name, context)
    return Launch(job=job, problems=tuple(problems))


def _said_twice(config: Mapping[str, Any], given: Mapping[str, Any], name: str) -> list[Problem]:
    keys = [key for key in config.get("deepspeed_config") or {} if key in IN_THE_JSON]
    stored = config.get("mixed_precision", config.get("fp16") or None)
    keys += ["mixed_precision"] * (stored is not None and "mixed_precision" not in given)
    if not keys:
        return []
    return [
        Problem(
            summary=f"accelerate's config sets {listing(keys, 2)} beside a DeepSpeed JSON",
            cause='Each rank would stop with "the following accelerate config variables will be ignored".',
            fix=f"Set them in the JSON, and remove them from accelerate's file:\n"
            f"  sed -i -E {quote('/^ *(' + '|'.join(keys) + '):/d')} {quote(name)}",
            certain=False,  # a script that makes no Accelerator, or its own plugin from flags, gets past it
        )
    ]


def _mode(given: Mapping[str, Any], config: Mapping[str, Any], visible: int | None) -> str:
    chosen = [flag for flag in MODES if given.get(flag)]
    if chosen[1:]:
        raise Refused(
            f"{listing(f'--{flag}' for flag in chosen)} exclude each other", fix=f"Keep only:\n  --{chosen[0]}"
        )
    if given.get("multi_gpu") and given.get("num_processes", 2) < 2:
        raise Refused(
            "--multi_gpu needs at least 2 processes", fix="Remove --multi_gpu, or ask for more:\n  --num_processes 2"
        )
    if chosen or given.get("use_megatron_lm"):
        return MODES[chosen[0]] if chosen else "MEGATRON_LM"
    if config:
        return str(config["distributed_type"])
    several_gpus = visible is None or visible > 1
    return "MULTI_GPU" if several_gpus and given.get("num_processes", 2) > 1 else "NO"


def _number(values: Mapping[str, Any], key: str, name: str) -> int | None:
    try:
        return int(values[key]) if key in values else None
    except (TypeError, ValueError, OverflowError):
        raise Refused(f"{key} in {name} is not a number", fix=f"Give one:\n  {key}: 1") from None


def _section(
    config: Mapping[str, Any], key: str, prefix: str, given: Mapping[str, Any], version: tuple[int, ...] | None
) -> dict[str, Any]:
    stored = {prefix + str(name).removeprefix(prefix): value for name, value in (config.get(key) or {}).items()}
    own = [name for name in given if name.startswith(prefix)] if prefix else [flag.name for flag in DEEPSPEED_FLAGS]
    typed = {name: given[name] for name in own if name in given}
    return typed | stored if version and version < FLAGS_BEAT_SECTIONS else stored | typed


def _environment(values: Mapping[str, Any], mode: str, nodes: int, has_file: bool, context: Context) -> dict[str, str]:
    env = dict(context.environ.variables)
    if (ids := str(values.get("gpu_ids", "all"))) != "all":
        if mode == "MULTI_GPU" and has_file and "," not in ids and nodes == 1:
            raise Refused(
                f"multi-GPU with the single GPU id {ids}",
                cause="The launcher wants at least two.",
                fix="Name more, or use them all:\n  --gpu_ids all",
            )
        env["CUDA_VISIBLE_DEVICES"] = ids
    env.setdefault("OMP_NUM_THREADS", str(values.get("num_cpu_threads_per_process", 1)))
    version = context.version("accelerate") or GRAMMAR.newest
    if context.gpus and mode != "NO" and rtx40.accelerate_objects(context.gpus, version):
        env = dict.fromkeys(rtx40.SWITCHES, "1") | env
    return env


def _devices_note(values: Mapping[str, Any], context: Context) -> str:
    ids = str(values.get("gpu_ids", "all"))
    if ids in ("all", context.environ.variables.get("CUDA_VISIBLE_DEVICES", ids)):
        return ""
    return "accelerate's gpu_ids overwrites CUDA_VISIBLE_DEVICES. To keep the variable, add:\n  --gpu_ids all"


def _with_master(job: Job, values: Mapping[str, Any], name: str, context: Context) -> Job:
    version = context.version("accelerate")
    port, address = _number(values, "main_process_port", name), values.get("main_process_ip")
    port = 29500 if port is None else port
    rank = 0
    if job.nnodes > 1:  # on one machine the launcher never looks at it
        rank = _number(values, "machine_rank", name) or 0
    deepspeed = job.accelerate.deepspeed if job.accelerate and job.accelerate.distributed_type == "DEEPSPEED" else None
    if job.nnodes > 1 and deepspeed is not None and deepspeed.get("deepspeed_multinode_launcher") != "standard":
        return _through_deepspeed(job, deepspeed, address, port or 29500, rank, context)
    if job.nnodes > 1 and not address:
        raise Refused(
            f"{job.nnodes} machines, but no main_process_ip",
            cause='They would all look for a master called "None".',
            fix="Name the first machine:\n  --main_process_ip HOST",
            certain="PET_RDZV_ENDPOINT" not in job.env,  # with same_network, torch takes that instead
        )
    settings: dict[str, Any] = {key: job.env[name] for key, name in TORCHRUN_VARIABLES.items() if name in job.env}
    if port == 0 and job.nnodes == 1 and (not version or version >= PORT_ZERO_PICKS):
        return replace(with_rendezvous(job, settings, None), master_port=None)
    if port == 0 and values.get("rdzv_backend", "static") == "static":
        raise Refused(
            "port 0 doesn't work " + ("on several machines" if job.nnodes > 1 else "before accelerate 1.7"),
            cause="The ranks would not learn which port was picked, and they would hang.",
            fix=f"Name a free one:\n  {ACCELERATE.with_port(29501)}",
            certain=job.distributed,
        )
    settings |= {key: values[key] for key in ("rdzv_backend", "rdzv_conf") if key in values}
    settings |= {"rdzv_endpoint": f"{address}:{port}", "node_rank": rank} if job.nnodes > 1 else {"master_port": port}
    job = replace(with_rendezvous(job, settings, context.version("torch")), launcher=ACCELERATE, sources=job.sources)
    moves = job.nnodes == 1 and (not version or version >= BUSY_PORT_MOVES)
    return replace(job, if_port_taken="moves" if moves else job.if_port_taken)


def _through_deepspeed(
    job: Job, settings: Mapping[str, Any], address: object, port: int, rank: int, context: Context
) -> Job:
    """On several machines accelerate runs the deepspeed command."""
    words = ["--hostfile", str(settings.get("deepspeed_hostfile")), "--master_port", str(port)]
    words += ["--master_addr", str(address)] if address else []
    through = str(settings.get("deepspeed_multinode_launcher") or "pdsh")
    words += ["--no_ssh", "--node_rank", str(rank)] if through == "nossh" else ["--launcher", through]
    chosen = {
        "--exclude": settings.get("deepspeed_exclusion_filter"),
        "--include": settings.get("deepspeed_inclusion_filter"),
    }
    chosen["--num_gpus"] = job.nproc_per_node
    words += next(([flag, str(value)] for flag, value in chosen.items() if value), [])
    inner = read_deepspeed([*words, "script"], context.with_variables(job.env)).job
    assert inner
    return replace(
        inner, launcher=ACCELERATE, program=job.program, after_flags=job.after_flags, accelerate=job.accelerate
    )
