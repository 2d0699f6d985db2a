"""Where the script asks a wrapped model for its weights, and which ranks get there."""

from collections.abc import Iterator
from typing import Any

from preflight.facts.script import Save
from preflight.job.script.evidence import is_trainer
from preflight.job.script.flow import Call
from preflight.job.script.values import UNKNOWN, Thing, options, truth

WRAPS = ("FullyShardedDataParallel", "fully_shard", "prepare", "prepare_model", "initialize")
GATHERED = ("summon_full_params", "GatheredParameters")  # inside these every rank has already taken part
OF_TRAINER = ("save_model", "push_to_hub")
OF_ACCELERATOR = ("save_state", "save_model", "get_state_dict")
OF_ENGINE = ("save_checkpoint", "save_16bit_model")
FUNCTIONS = ("get_model_state_dict", "get_state_dict", "optim_state_dict", "full_optim_state_dict", *GATHERED)


def find_saves(calls: list[Call]) -> tuple[Save, ...]:
    found = list(_saves(calls))
    # A call that the other ranks make in a branch of their own is reached by all.
    sides = {(save.call, guard.first) for save, guard in found if guard}
    shared = {name for name, first in sides if (name, not first) in sides}
    return tuple(dict.fromkeys(save._replace(guard=None) if save.call in shared else save for save, _ in found))


def _saves(calls: list[Call]) -> Iterator[tuple[Save, Any]]:
    wrapped: list[Any] = []
    trainers = [call.result for call in calls if is_trainer(call)]
    lasting: Call | None = None
    for call in calls:
        owner = call.target.owner
        if call.name in WRAPS and call.library in ("torch", "accelerate", "deepspeed"):
            wrapped += [
                model for model in options(call.get("model module", call.name == "initialize")) if _is_model(model)
            ]
            wrapped += [arg for arg in call.args[1:] if _is_model(arg) and "from_pretrained" in arg.name]
        elif call.name == "train" and owner in trainers:
            wrapped += [owner, *filter(_is_model, options(owner.attrs.get("model")))]
        elif call.name == "set_state_dict_type":
            lasting = call
        elif name := _name_of(call, wrapped):
            contexts = [each for each in calls if each.name == "state_dict_type" and each.result in call.reach.contexts]
            kind, offloaded = _state_dict_type(contexts[-1] if contexts else lasting)
            guard = call.reach.guard
            yield Save(name, call.where, call.reach.certain, guard and guard.where, kind, offloaded), guard


def _is_model(value: Any) -> bool:
    others = ("optim", "DataLoader", "cheduler")
    return isinstance(value, Thing) and value is not UNKNOWN and not any(word in value.name for word in others)


def _name_of(call: Call, wrapped: list[Any]) -> str | None:
    owner, name = call.target.owner, call.name
    if not wrapped or any(getattr(context, "last", "") in GATHERED for context in call.reach.contexts):
        return None
    if isinstance(owner, Thing) and owner.last.endswith("Trainer"):
        return f"Trainer.{name}" if name in OF_TRAINER and owner in wrapped else None
    if isinstance(owner, Thing) and owner.last.lower() == "accelerator":
        return f"Accelerator.{name}" if name in OF_ACCELERATOR else None
    if owner in wrapped:
        own_weights = name == "save_pretrained" and call.get("state_dict") is None
        return name if own_weights or name == "state_dict" or name in OF_ENGINE else None
    return name if name in FUNCTIONS and call.library in ("torch", "deepspeed") else None


def _state_dict_type(call: Call | None) -> tuple[Any, bool]:
    """What we can't tell counts as offloaded, the favourable reading."""
    if call is None:
        return None, False
    kind, config = call.get("state_dict_type", 1), call.get("state_dict_config", 2)
    if getattr(kind, "last", "") in ("SHARDED_STATE_DICT", "LOCAL_STATE_DICT"):
        return "sharded", False
    if getattr(kind, "last", "") != "FULL_STATE_DICT":
        return None, True
    plain = config is None or (
        getattr(config, "last", "") == "FullStateDictConfig"
        and config.attrs
        and truth(config.attrs.get("offload_to_cpu")) is False
    )
    return "full", not plain
