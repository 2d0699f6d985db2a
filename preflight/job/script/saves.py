"""Where the script asks a wrapped model for its weights, and which ranks get there."""

from collections.abc import Iterator
from typing import Any

from preflight.facts.script import Save
from preflight.job.script import values
from preflight.job.script.evidence import ScriptEvidence
from preflight.job.script.flow import Guard, LibraryCall
from preflight.job.script.modules import FAMILIAR
from preflight.job.script.values import UNKNOWN, LibraryObject, options, truth

WRAPS = ("FullyShardedDataParallel", "fully_shard", "prepare", "prepare_model", "initialize")
GATHERED = ("summon_full_params", "GatheredParameters")  # inside these every rank has already taken part
OF_TRAINER = ("save_model", "push_to_hub")  # its save_state writes one small file, on rank 0
OF_ACCELERATOR = ("save_state", "save_model", "get_state_dict")
OF_MODEL = ("state_dict", "save_checkpoint", "save_16bit_model")  # the last two are those of DeepSpeed's engine
FUNCTIONS = ("get_model_state_dict", "get_state_dict", "optim_state_dict", "full_optim_state_dict", *GATHERED)


def find_saves(evidence: ScriptEvidence) -> tuple[Save, ...]:
    found = list(_saves(evidence))
    # A call that the other ranks make in a branch of their own is reached by all.
    sides = {(save.call, guard.first) for save, guard in found if guard}
    shared = {name for name, first in sides if (name, not first) in sides}
    # Another call there, or unread code, may be their part of the same gather.
    busy = {guard for _, guard in found if guard}
    busy |= {call.reach.guard for call in evidence.calls if call.reach.guard and _may_gather(call)}
    saves = []
    for save, guard in found:
        if save.call in shared:
            saves.append(save._replace(guard=None))
        elif guard and guard._replace(first=not guard.first) in busy:
            saves.append(save._replace(certain=False))
        else:
            saves.append(save)
    return tuple(dict.fromkeys(saves))


def _may_gather(call: LibraryCall) -> bool:
    return call.library not in FAMILIAR and any(_is_model(argument) for argument in call.possible_arguments())


def _saves(evidence: ScriptEvidence) -> Iterator[tuple[Save, Guard | None]]:
    wrapped: list[Any] = []  # the models that are sharded by now, and the Trainers that have run
    trainers = [call.result for call in evidence.trainers]
    scopes = evidence.named("state_dict_type")
    lasting: LibraryCall | None = None
    surely_wrapped = False
    for call in evidence.calls:
        owner, guard = call.target.owner, call.reach.guard
        if call.name in WRAPS and call.library in ("torch", "accelerate", "deepspeed"):
            wrapped += filter(_is_model, options(call.get(("model", "module"), int(call.name == "initialize"))))
            wrapped += [arg for arg in call.args[1:] if _is_model(arg) and arg.short_name == "from_pretrained"]
            surely_wrapped |= call.reach.certain
        elif call.name == "train" and owner in trainers:
            wrapped += [owner, *filter(_is_model, options(owner.attrs.get("model")))]
            surely_wrapped |= call.reach.certain
        elif call.name == "set_state_dict_type":
            lasting = call
        elif wrapped and (name := _name_of(call, wrapped)):
            around = next((scope for scope in scopes if scope.result in call.reach.contexts), lasting)
            where = guard.where if guard else None
            certain = call.reach.certain and surely_wrapped and not _may_be_local(around)
            yield Save(name, call.where, certain, where, *_state_dict_type(around)), guard


def _is_model(value: Any) -> bool:
    others = ("optim", "DataLoader", "cheduler")
    return isinstance(value, LibraryObject) and value is not UNKNOWN and not any(word in value.name for word in others)


def _name_of(call: LibraryCall, wrapped: list[Any]) -> str | None:
    owner, name = call.target.owner, call.name
    if any(values.short_name(context) in GATHERED for context in call.reach.contexts):
        return None
    if isinstance(owner, LibraryObject) and owner.short_name.endswith("Trainer"):
        return f"Trainer.{name}" if name in OF_TRAINER and owner in wrapped else None
    if isinstance(owner, LibraryObject) and owner.short_name.lower() == "accelerator":
        model = call.get("model", 0)
        other = name != "save_state" and isinstance(model, LibraryObject) and model.is_instance and model not in wrapped
        return f"Accelerator.{name}" if name in OF_ACCELERATOR and not other else None
    if owner in wrapped:
        return name if name in OF_MODEL or (name == "save_pretrained" and call.get("state_dict") is None) else None
    if name == "GatheredParameters" and truth(call.get("enabled", None, True)) is False:
        return None
    return name if name in FUNCTIONS and call.library in ("torch", "deepspeed") else None


def _may_be_local(setter: LibraryCall | None) -> bool:
    """A LOCAL_STATE_DICT holds one rank's own shards, and needs no other rank."""
    if setter is None:
        return False
    return values.short_name(setter.get("state_dict_type", 1)) not in ("FULL_STATE_DICT", "SHARDED_STATE_DICT")


def _state_dict_type(call: LibraryCall | None) -> tuple[Any, bool]:
    """The type, and whether it is offloaded. What we can't tell counts as offloaded, the favourable reading."""
    if call is None:
        return None, False
    kind, config = values.short_name(call.get("state_dict_type", 1)), call.get("state_dict_config", 2)
    if kind != "FULL_STATE_DICT":
        return ("sharded", False) if kind in ("SHARDED_STATE_DICT", "LOCAL_STATE_DICT") else (None, True)
    seen = values.short_name(config) == "FullStateDictConfig" and config.attrs
    return "full", not (config is None or (seen and truth(config.attrs.get("offload_to_cpu")) is False))
