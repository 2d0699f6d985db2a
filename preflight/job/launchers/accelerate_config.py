"""accelerate's config file [accelerate commands/config/config_args.py, 0.16 to 1.16]."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from preflight.core.text import closest, listing, quote
from preflight.facts.request import Environ
from preflight.job.context import Context, Refused
from preflight.system.files import BadFile, read_json, read_yaml

SOURCE = "accelerate/commands/config/config_args.py"
SECTIONS = ("deepspeed_config", "fsdp_config", "parallelism_config", "megatron_lm_config", "mpirun_config",
            "fp8_config", "dynamo_config")  # fmt: skip
KEYS = (
    *SECTIONS, "compute_environment", "distributed_type", "mixed_precision", "use_cpu", "debug", "num_processes",
    "machine_rank", "num_machines", "gpu_ids", "main_process_ip", "main_process_port", "rdzv_backend", "same_network",
    "main_training_function", "enable_cpu_affinity", "downcast_bf16", "tpu_name", "tpu_zone", "tpu_use_cluster",
    "tpu_use_sudo", "command_file", "commands", "tpu_vm", "tpu_env", "fp16", "dynamo_backend", "ipex_config",
    "tp_config",
)  # fmt: skip
TYPES = ("NO", "DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA", "TPU", "TP")  # and MULTI_*


def find_config(named: str | None, environ: Environ) -> Path | None:
    """The file that --config_file names, or else the default one if it is there."""
    if named is not None:
        return environ.path(named)
    folder = environ.path(environ.expand_user(environ.hugging_face_home))
    default = folder / "accelerate/default_config.yaml"
    return default if os.path.isfile(default) else None


def read_config(path: Path, name: str, certain: bool, context: Context) -> Mapping[str, Any]:
    """Read and validate the file. `certain` says that the installed accelerate is no newer than these tables."""
    rewrite = f"Correct it, or write it anew:\n  accelerate config --config_file {quote(name)}"
    try:
        config = read_json(path) if path.name.endswith(".json") else read_yaml(path)
        if not isinstance(config, dict):
            raise BadFile("holds no settings")
        if config.get("compute_environment") == "AMAZON_SAGEMAKER":
            return config
        # Left empty, or as an unquoted NO that YAML reads as false, it is none of the distributed kinds.
        if config.get("distributed_type", "") in (None, False):
            config["distributed_type"] = "NO"
        _validate(config, certain)
    except BadFile as error:
        raise Refused(f"{name} {error}", cause="The launcher exits at once.", fix=rewrite) from None
    if certain:
        _refuse_unknown_keys(config, name, rewrite, context)
    return config


def _refuse_unknown_keys(config: Mapping[Any, Any], name: str, rewrite: str, context: Context) -> None:
    strange = [str(key) for key in config if key not in KEYS]
    if not strange:
        return
    source = context.installed_source(SOURCE)
    strange = [key for key in strange if f"\n    {key}: " not in source]  # a field of a fork, or of an old release
    if not strange:
        return
    close = closest(strange[0], KEYS)
    raise Refused(
        f"{name} has unknown keys: {listing(strange, 3)}",
        cause="The launcher exits at once.",
        fix=f"Rename {strange[0]}:\n  {close}" if close else rewrite,
    )


def _validate(config: Mapping[str, Any], certain: bool) -> None:
    if "distributed_type" not in config:
        raise BadFile("has no distributed_type")
    kind = config["distributed_type"]
    is_known = kind in TYPES or str(kind).startswith("MULTI_")
    may_be_newer = not certain and isinstance(kind, str) and kind.isupper()
    if not is_known and not may_be_newer:
        raise BadFile(f"has the unknown distributed_type {kind!r}")
    for section in SECTIONS:
        if not isinstance(config.get(section) or {}, dict):
            raise BadFile(f"has a {section} that is not a set of keys")
