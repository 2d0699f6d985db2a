"""Reads FSDP's settings: accelerate's, with the Trainer's `fsdp` and `fsdp_config` over them.

Follows accelerate 1.16 (utils/launch.py, FullyShardedDataParallelPlugin) and transformers 5.27 (_process_fsdp_args).
"""

import json
from collections.abc import Mapping
from typing import Any

from preflight.core.plugins import Unavailable
from preflight.core.text import quote, shorten
from preflight.facts.command import Problem
from preflight.facts.training import Fsdp, Setting
from preflight.job import vocabulary
from preflight.job.arguments import truth
from preflight.job.training.draft import Draft
from preflight.knowledge import versions
from preflight.system.files import BadFile, read_json

Config = dict[str, Any]  # under accelerate's keys, without their "fsdp_"

SHARDING: dict[str, Any] = {
    **dict.fromkeys(("full_shard", "1"), "full"),
    **dict.fromkeys(("shard_grad_op", "2"), "grad_op"),
    **dict.fromkeys(("no_shard", "3"), "none"),
    **dict.fromkeys(("hybrid_shard", "4"), "hybrid"),
    **dict.fromkeys(("hybrid_shard_zero2", "5"), "hybrid_grad_op"),
}


def read(draft: Draft) -> None:
    basis, config = _from_accelerate(draft)
    all_seen = True
    flag = draft.given.get("fsdp")
    if flag and flag.value and truth(flag.value) is not False:
        basis = flag
        own_config, all_seen = _trainers_config(draft)
        config |= _trainers_words(draft, flag, launched=bool(config)) | own_config
        if "version" not in own_config and not draft.has_seen("transformers"):
            all_seen = False
    basis = basis or vocabulary.switched_on(draft.given, "enable_fsdp", "use_fsdp")
    if basis is None:
        return
    draft.derive("strategy", "fsdp", basis)
    basis = basis.guessed(not all_seen)
    draft.derive("fsdp", _fsdp_of(config), basis)
    offloaded = truth(config.get("offload_params")) or truth(config.get("cpu_offload"))
    draft.derive("offload", "all" if offloaded else "none", basis)
    if truth(config.get("activation_checkpointing")):
        draft.derive("gradient_checkpointing", True, basis)


def _fsdp_of(config: Config) -> Fsdp:
    reshard = str(config.get("reshard_after_forward")).lower()
    if str(config.get("version")) == "2":
        version, usual_state_dict = 2, "SHARDED"
        sharding: Any = "grad_op" if reshard in ("false", "shard_grad_op") else "full"
    else:
        version, usual_state_dict = 1, "FULL"
        sharding = SHARDING.get(reshard) or SHARDING.get(str(config.get("sharding_strategy")).lower(), "full")
    state_dict = str(config.get("state_dict_type") or usual_state_dict).upper()
    return Fsdp(
        version=version,
        sharding=sharding,
        wrapped=str(config.get("auto_wrap_policy", "")).upper() != "NO_WRAP",
        layers=vocabulary.names(config.get("transformer_layer_cls_to_wrap")) or (),
        state_dict_type="full" if state_dict.startswith("FULL") else "sharded",
        cpu_ram_efficient_loading=bool(truth(config.get("cpu_ram_efficient_loading"))),
    )


def _from_accelerate(draft: Draft) -> tuple[Setting | None, Config]:
    """Return what turns FSDP on in accelerate, if anything does, and its settings."""
    launch, env = draft.job.accelerate, draft.job.env
    config: Config = {"auto_wrap_policy": "NO_WRAP"}
    config |= {name.removeprefix("FSDP_").lower(): value for name, value in env.items() if name.startswith("FSDP_")}
    if launch and launch.distributed_type == "FSDP":
        config["cpu_ram_efficient_loading"] = True  # the launcher's default, unlike the plugin's
        config |= _unprefixed(launch.fsdp)
    elif not truth(env.get("ACCELERATE_USE_FSDP")):
        return None, {}
    return draft.from_accelerate(True, "ACCELERATE_USE_FSDP"), config


def _trainers_words(draft: Draft, flag: Setting, launched: bool) -> Config:
    """Return what the Trainer makes of `fsdp`, as in "full_shard auto_wrap"."""
    words = [word.lower() for word in vocabulary.names(flag.value) or ()]
    config: Config = {}
    if not launched and "FSDP_STATE_DICT_TYPE" in draft.job.env:  # accelerate's plugin reads it under any launcher
        config["state_dict_type"] = draft.job.env["FSDP_STATE_DICT_TYPE"]
    if sharding := [word for word in words if word in SHARDING]:
        config["reshard_after_forward"] = sharding[0]
    if "offload" in words:
        config["cpu_offload"] = True
    if versions.TRAINER_USES_FSDP_2.holds_for(draft.python):
        config |= {"version": 2, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "state_dict_type": "FULL"}
        config["cpu_ram_efficient_loading"] = False
    elif "auto_wrap" in words or flag.value is True:
        config["auto_wrap_policy"] = "TRANSFORMER_BASED_WRAP"
    elif not launched:
        config["auto_wrap_policy"] = "NO_WRAP"
    if layers := draft.given.get("fsdp_transformer_layer_cls_to_wrap"):
        config["transformer_layer_cls_to_wrap"] = layers.value
    return config


def _trainers_config(draft: Draft) -> tuple[Config, bool]:
    """Return the content of `fsdp_config`, and whether that is surely all of it."""
    given = draft.given.get("fsdp_config")
    if given is None:
        return {}, True
    if given.value is None:
        return {}, given.certain
    if draft.is_written(given.value):
        return {}, False
    config = _load(draft, given)
    if not isinstance(config, dict):
        return {}, False
    return _unprefixed(config), given.certain


def _load(draft: Draft, given: Setting) -> Any:
    """Return a mapping, inline JSON or a file as its content; None where it was not read."""
    if not isinstance(given.value, str):
        return given.value
    try:
        if given.value.startswith("{"):
            return json.loads(given.value)
        return read_json(draft.environ.path(given.value))
    except BadFile as refusal:
        reason = str(refusal)
    except ValueError:
        reason = "is not valid JSON"
    except (Unavailable, RecursionError):
        return None
    name = shorten(given.value, 40)
    problem = Problem(
        summary=f"{name} {reason}",
        cause="The Trainer reads --fsdp_config as strict JSON, and each rank would stop there.",
        fix=f"Correct {quote(name)} or its path.",
        certain=given.certain and not draft.changes_folder,
    )
    draft.problems.append(problem)
    return None


def _unprefixed(config: Mapping[Any, Any]) -> Config:
    return {str(name).removeprefix("fsdp_"): value for name, value in config.items() if value is not None}
