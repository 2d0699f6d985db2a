"""FSDP's settings: accelerate's, with the Trainer's `fsdp` and `fsdp_config` over them.

Follows accelerate 1.16 (utils/launch.py, FullyShardedDataParallelPlugin) and transformers 5.27 (_process_fsdp_args).
"""

import json
from typing import Any

from preflight.core.plugins import Unavailable
from preflight.core.text import quote, shorten
from preflight.facts.command import Problem
from preflight.facts.training import Fsdp, Setting
from preflight.job import vocabulary
from preflight.job.arguments import truth
from preflight.job.training.draft import Draft
from preflight.system.files import BadFile, read_json

TRAINER_PREFERS_FSDP2 = (5, 10)
SHARDING: dict[str, Any] = {
    **dict.fromkeys(("full_shard", "1"), "full"),
    **dict.fromkeys(("shard_grad_op", "2"), "grad_op"),
    **dict.fromkeys(("no_shard", "3"), "none"),
    **dict.fromkeys(("hybrid_shard", "4"), "hybrid"),
    **dict.fromkeys(("hybrid_shard_zero2", "5"), "hybrid_grad_op"),
}


def read(draft: Draft) -> None:
    basis, config = _from_accelerate(draft)
    flag = draft.given.get("fsdp")
    if flag and flag.value and truth(flag.value) is not False:
        basis = flag
        config |= _from_trainer(draft, flag, launched=bool(config))
    basis = basis or vocabulary.switched_on(draft.given, "enable_fsdp use_fsdp")
    if not basis:
        return
    version = 2 if str(config.get("version")) == "2" else 1
    reshard = str(config.get("reshard_after_forward")).lower()
    sharding = SHARDING.get(reshard) or SHARDING.get(str(config.get("sharding_strategy")).lower(), "full")
    if version == 2:
        sharding = "grad_op" if reshard in ("false", "shard_grad_op") else "full"
    state_dict = str(config.get("state_dict_type") or ("FULL" if version == 1 else "SHARDED")).upper()
    fsdp = Fsdp(
        version=version,
        sharding=sharding,
        wrapped=str(config.get("auto_wrap_policy", "")).upper() != "NO_WRAP",
        layers=vocabulary.names(config.get("transformer_layer_cls_to_wrap")) or (),
        state_dict_type="full" if state_dict.startswith("FULL") else "sharded",
        cpu_ram_efficient_loading=bool(truth(config.get("cpu_ram_efficient_loading"))),
    )
    draft.set("strategy", basis, "fsdp")
    basis = basis.guessed("unread" in config)
    draft.set("fsdp", basis, fsdp)
    offloaded = truth(config.get("offload_params")) or truth(config.get("cpu_offload"))
    draft.set("offload", basis, "all" if offloaded else "none")
    if truth(config.get("activation_checkpointing")):
        draft.set("gradient_checkpointing", basis, True)


def _from_accelerate(draft: Draft) -> tuple[Setting | None, dict[str, Any]]:
    settings, env = draft.job.accelerate, draft.job.env
    config: dict[str, Any] = {"auto_wrap_policy": "NO_WRAP"}
    config |= {name[5:].lower(): value for name, value in env.items() if name.startswith("FSDP_")}
    if settings and settings.distributed_type == "FSDP":
        config["cpu_ram_efficient_loading"] = True  # the launcher's default, unlike the plugin's
        config |= _unprefixed(settings.fsdp)
    elif not truth(env.get("ACCELERATE_USE_FSDP")):
        return None, {}
    return draft.launched(True, "ACCELERATE_USE_FSDP"), config


def _from_trainer(draft: Draft, flag: Setting, launched: bool) -> dict[str, Any]:
    words = [word.lower() for word in vocabulary.names(flag.value) or ()]
    version = draft.version("transformers")
    config: dict[str, Any] = {}
    if sharding := [word for word in words if word in SHARDING]:
        config["reshard_after_forward"] = sharding[0]
    if "offload" in words:
        config["cpu_offload"] = True
    if version and version >= TRAINER_PREFERS_FSDP2:
        config |= {"version": 2, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "state_dict_type": "FULL"}
        config["cpu_ram_efficient_loading"] = False
    elif "auto_wrap" in words or flag.value is True:
        config["auto_wrap_policy"] = "TRANSFORMER_BASED_WRAP"
    elif not launched:
        config["auto_wrap_policy"] = "NO_WRAP"
    if layers := draft.given.get("fsdp_transformer_layer_cls_to_wrap"):
        config["transformer_layer_cls_to_wrap"] = layers.value
    return config | _read_config(draft)


def _read_config(draft: Draft) -> dict[str, Any]:
    if not (given := draft.given.get("fsdp_config")):
        return {}
    config = given.value
    if draft.is_written(config):
        return {"unread": True}
    try:
        if isinstance(config, str):
            config = json.loads(config) if config.startswith("{") else read_json(draft.environ.path(config))
    except (BadFile, ValueError) as refusal:
        name, why = shorten(given.value, 40), refusal if isinstance(refusal, BadFile) else "is not valid JSON"
        cause = "The Trainer reads --fsdp_config as strict JSON, and each rank would stop there."
        fix = f"Correct {quote(name)} or its path."
        certain = given.certain and not (draft.script and draft.script.changes_folder)
        draft.problems.append(Problem(summary=f"{name} {why}", cause=cause, fix=fix, certain=certain))
    except (Unavailable, RecursionError):
        pass
    if not isinstance(config, dict):
        return {} if config is None and given.certain else {"unread": True}
    return _unprefixed(config) | ({} if given.certain else {"unread": True})


def _unprefixed(config: Any) -> dict[str, Any]:
    return {str(name).removeprefix("fsdp_"): value for name, value in config.items() if value is not None}
