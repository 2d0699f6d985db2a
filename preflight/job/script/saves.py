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
    """The calls that ask for a wrapped model's weights, each with the condition that keeps some ranks from it."""
    found = list(_saves(evidence))
    # A call that the other ranks make in a branch of their own is reached by all.
    on_first = {save.call for save, guard in found if guard and guard.first}
    on_others = {save.call for save, guard in found if guard and not guard.first}
    # Another call there, or unread code, may be their part of the same gather.
    may_gather = {guard for _, guard in found if guard}
    may_gather |= {call.reach.guard for call in evidence.calls if call.reach.guard and _may_gather(call)}
    saves = []
    for save, guard in found:
        if save.call in on_first & on_others:
            saves.append(save._replace(guard=None))
        elif guard and Guard(guard.where, first=not guard.first) in may_gather:
            saves.append(save._replace(certain=False))
        else:
            saves.append(save)
    return tuple(dict.fromkeys(saves))


def _may_gather(call: LibraryCall) -> bool:
    return call.library not in FAMILIAR and any(_is_model(argument) for argument in call.possible_arguments())


def _saves(evidence: ScriptEvidence) -> Iterator[tuple[Save, Guard | None]]:
    wrapped: list[Any] = []  # the models that are sharded by now, and the Trainers that have run
    surely_wrapped = False
    trainers = [call.result for call in evidence.trainers]
    type_blocks = evidence.named("state_dict_type")
    lasting_type: LibraryCall | None = None
    for call in evidence.calls:
        owner = call.target.owner
        if call.name in WRAPS and call.library in ("torch", "accelerate", "deepspeed"):
            wrapped += _models_wrapped_by(call)
            surely_wrapped |= call.reach.certain
        elif call.name == "train" and owner in trainers:
            wrapped += [owner, *filter(_is_model, options(owner.attrs.get("model")))]
            surely_wrapped |= call.reach.certain
        elif call.name == "set_state_dict_type":
            lasting_type = call
        elif wrapped:
            name = _name_of_save(call, wrapped)
            if name is None:
                continue
            setter = next((block for block in type_blocks if block.result in call.reach.contexts), lasting_type)
            certain = call.reach.certain and surely_wrapped and not _may_be_local(setter)
            kind, offloaded = _state_dict_type(setter)
            guard = call.reach.guard
            yield Save(name, call.where, certain, guard.where if guard else None, kind, offloaded), guard


def _models_wrapped_by(call: LibraryCall) -> list[Any]:
    position = 1 if call.name == "initialize" else 0
    models = [model for model in options(call.get(("model", "module"), position)) if _is_model(model)]
    return models + [arg for arg in call.args[1:] if _is_model(arg) and arg.short_name == "from_pretrained"]


def _is_model(value: Any) -> bool:
    others = ("optim", "DataLoader", "cheduler")
    return isinstance(value, LibraryObject) and value is not UNKNOWN and not any(word in value.name for word in others)


def _name_of_save(call: LibraryCall, wrapped: list[Any]) -> str | None:
    """The call's name for `Save`, if it needs every rank to take part."""
    owner = call.target.owner
    name = call.name
    if any(values.short_name(context) in GATHERED for context in call.reach.contexts):
        return None
    if values.short_name(owner).endswith("Trainer"):
        if name in OF_TRAINER and owner in wrapped:
            return f"Trainer.{name}"
    elif values.short_name(owner).lower() == "accelerator":
        model = call.get("model", 0)
        is_unwrapped = isinstance(model, LibraryObject) and model.is_instance and model not in wrapped
        if name == "save_state" or (name in OF_ACCELERATOR and not is_unwrapped):
            return f"Accelerator.{name}"
    elif owner in wrapped:
        gathers_by_itself = name == "save_pretrained" and call.get("state_dict") is None
        if name in OF_MODEL or gathers_by_itself:
            return name
    elif name in FUNCTIONS and call.library in ("torch", "deepspeed"):
        is_disabled = name == "GatheredParameters" and truth(call.get("enabled", default=True)) is False
        if not is_disabled:
            return name
    return None


def _may_be_local(setter: LibraryCall | None) -> bool:
    """Whether the type may be LOCAL_STATE_DICT, which holds one rank's own shards and needs no other rank."""
    if setter is None:
        return False
    return values.short_name(setter.get("state_dict_type", 1)) not in ("FULL_STATE_DICT", "SHARDED_STATE_DICT")


def _state_dict_type(call: LibraryCall | None) -> tuple[Any, bool]:
    """The type, and whether it is offloaded. What we can't tell counts as offloaded, the favourable reading."""
    if call is None:
        return None, False
    kind = values.short_name(call.get("state_dict_type", 1))
    if kind in ("SHARDED_STATE_DICT", "LOCAL_STATE_DICT"):
        return "sharded", False
    if kind != "FULL_STATE_DICT":
        return None, True
    config = call.get("state_dict_config", 2)
    if config is None:
        return "full", False
    was_seen = values.short_name(config) == "FullStateDictConfig" and config.attrs
    stays_on_gpu = was_seen and truth(config.attrs.get("offload_to_cpu")) is False
    return "full", not stays_on_gpu
