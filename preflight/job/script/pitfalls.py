"""Signs of the mistakes that a script makes with its libraries, on several GPUs, or under ZeRO."""

import ast
import re

from preflight.job.script import values
from preflight.job.script.evidence import ScriptEvidence
from preflight.job.script.flow import LibraryCall
from preflight.knowledge.issues import WORKAROUNDS

OPTIMIZER_LIBRARIES = ("torch", "transformers", "bitsandbytes", "apex")
PREPARE_ZERO = ("Arguments", "Accelerator", "HfArgumentParser", "TrlParser", "DeepSpeedConfig", "SFTConfig")
ANY_PARAMETERS = "*args, **kwargs"
TORCH_MODULE = r"torch\.nn\.(?!Parameter)[A-Z]\w+\(\)"  # the name of an instance, of the script's own subclass too
# Code with one of these words may pick each rank's GPU in a way that `_devices` doesn't see.
PICK_A_DEVICE = (
    b"Accelerator", b"Arguments", b"PartialState", b"cuda.device(", b"deepspeed", b"device_id=", b"device_index",
    b"device_map", b"device_mesh", b"set_default_device",
)  # fmt: skip


def gloo_group(evidence: ScriptEvidence) -> bool:
    """Whether it may make a gloo group."""
    named = [call.get("backend", 0) for call in evidence.named("init_process_group")]
    named += [call.get("backend", 2) for call in evidence.named("new_group")]
    return any(isinstance(name, str) and name.lower() == "gloo" for name in named)


def global_device(evidence: ScriptEvidence) -> str | None:
    """Where it takes the rank among all nodes for the number of a GPU."""
    rank = evidence.reader.far_rank
    if rank is None:
        return None
    for call in evidence.calls:
        for device in _devices(call):
            if isinstance(device, values.Ranked) and values.on_rank(device, 1) in (rank, f"cuda:{rank}"):
                return call.where
    return None


def _devices(call: LibraryCall) -> list[object]:
    """The devices that a call picks."""
    if call.name in ("set_device", "cuda", "to"):
        return [call.get("device", 0)]
    device_ids = call.get("device_ids", 1)
    if call.name == "DistributedDataParallel" and isinstance(device_ids, list):
        return device_ids
    return []


def fixed_device(evidence: ScriptEvidence) -> str | None:
    """Where it wraps the model in DDP, if every GPU that it picks is the same on all ranks."""
    wraps = [call for call in evidence.named("DistributedDataParallel") if call.reach.certain]
    if not wraps or evidence.reader.unread or evidence.reader.modules.mention(*PICK_A_DEVICE):
        return None
    if evidence.reader.modules.mention(b"set_device") and not evidence.named("set_device"):
        return None
    if any(_may_set_up_ranks(call) for call in evidence.calls):
        return None
    picked = []
    for call in evidence.calls:
        if call.reach.guard and _devices(call):
            return None
        picked += [_plain_device(evidence, device) for device in _devices(call)]
    if not all(map(values.is_scalar, picked)):
        return None
    gpus = {_gpu_number(device) for device in picked} - {None}
    takes_the_current_one = "cuda" in picked or any(not call.args for call in evidence.named("cuda"))
    if len(gpus) == 1 or (not gpus and takes_the_current_one):
        return wraps[0].where
    return None


def _may_set_up_ranks(call: LibraryCall) -> bool:
    """Whether it is a call of another library's helper, which may pick the rank's GPU."""
    return call.library != "torch" and re.search(r"(?i)^(init|set_?up)(?!__)|dist", call.name) is not None


def fixed_device_map(evidence: ScriptEvidence) -> str | None:
    """Where it loads the model onto a GPU whose number is the same on all ranks."""
    for call in _loads(evidence):
        device = call.get("device_map")
        if isinstance(device, dict) and list(device) == [""]:
            device = device[""]
        is_fixed = _gpu_number(_plain_device(evidence, device)) is not None
        if is_fixed and call.reach.certain and not call.reach.guard:
            return call.where
    return None


def _plain_device(evidence: ScriptEvidence, device: object) -> object:
    """What a torch.device was made from. Any other value is given back."""
    for call in evidence.calls:
        if call.target.name == "torch.device" and call.result is device:
            return call.get("index", 1, call.get("type", 0))
    return device


def _gpu_number(device: object) -> int | None:
    """The number in a constant such as 0 or "cuda:0"."""
    if isinstance(device, int | str) and (number := re.fullmatch(r"(?:cuda:)?(\d{1,3})", str(device))):
        return int(number[1])
    return None


def models_prepared_together(evidence: ScriptEvidence) -> str | None:
    """Where one call of accelerate's prepare() surely gets several models."""
    loaded = [call.result for call in _loads(evidence)]
    for call in evidence.named("prepare"):
        if call.library != "accelerate" or not call.reach.certain:
            continue
        objects = [argument for argument in call.args if isinstance(argument, values.LibraryObject)]
        models = [each for each in objects if each in loaded or re.fullmatch(TORCH_MODULE, each.name)]
        if len(models) > 1:
            return call.where
    return None


def adapted_twice(evidence: ScriptEvidence) -> str | None:
    """Where the trainer surely gets a peft_config, and a model that get_peft_model gave."""
    trainer = evidence.trainer
    if trainer is None or not trainer.reach.certain or not values.truth(trainer.get("peft_config")):
        return None
    if evidence.reader.modules.mention(b"unload(") or _own_class(trainer):
        return None
    model = trainer.get("model", 0)
    earlier = [call for call in evidence.calls[: evidence.calls.index(trainer)] if call.reach.certain]
    wraps = [call for call in earlier if call.name == "get_peft_model" and call.result is model]
    keywords = evidence.reader.keyword_nodes.get(trainer.where, ())
    names = [ast.unparse(keyword.value) for keyword in keywords if keyword.arg == "model"]
    if not wraps or not names or wraps[-1].get("mixed", 3):  # a mixed model is no PeftModel
        return None
    from preflight.job.script.wrapped_names import is_kept_as

    line = int(wraps[-1].where.rpartition(":")[2])
    if is_kept_as(names[0], line, evidence.reader.modules.sources):
        return trainer.where
    return None


def early_evaluation(evidence: ScriptEvidence) -> str | None:
    """Where the Trainer surely evaluates or predicts before any call of train()."""
    trainer = evidence.trainer
    if trainer is None or evidence.reader.unread or _own_class(trainer):
        return None
    for call in evidence.named("train", "evaluate", "predict"):
        if call.target.owner is not trainer.result:
            continue
        if call.name == "train":
            return None
        if call.reach.certain:
            return call.where
    return None


def applies_liger(evidence: ScriptEvidence) -> bool:
    """Whether Liger surely loads or patches the model, which by default fuses the loss."""
    calls = [call for call in evidence.calls if call.library == "liger_kernel" and call.reach.certain]
    return any(call.name == "from_pretrained" or call.name.startswith("apply_liger_kernel_to_") for call in calls)


def trainer_methods(evidence: ScriptEvidence) -> dict[str, str]:
    """The methods of the script's subclass of the Trainer, if that surely trains, each with its parameters."""
    trainer = evidence.trainer
    cls = _own_class(trainer) if trainer else None
    if trainer is None or cls is None or len(cls.library_bases) != 1:
        return {}
    trains = any(call.target.owner is trainer.result and call.reach.certain for call in evidence.named("train"))
    is_patched = any("Trainer" in name and "()" not in name for name in evidence.reader.assigned)
    if not trains or is_patched or evidence.reader.unread:
        return {}
    # What is set on the instance hides the class's method. A mixin's may be hidden by the Trainer's.
    unseen = {name for name in trainer.result.attrs if isinstance(name, str)}
    unseen |= {name for ancestor in cls.mro if not ancestor.library_bases for name in ancestor.members}
    methods = dict.fromkeys(unseen, ANY_PARAMETERS)
    for name in {name for ancestor in cls.mro for name in ancestor.members} - unseen:
        methods[name] = _parameters(cls.member(name))
    return methods


def _parameters(member: object) -> str:
    if isinstance(member, values.Function) and not getattr(member.node, "decorator_list", None):
        return ast.unparse(member.node.args)
    return ANY_PARAMETERS


def _own_class(trainer: LibraryCall) -> values.Class | None:
    if isinstance(trainer.result, values.LibraryObject):
        return trainer.result.cls
    return None


def workarounds(evidence: ScriptEvidence) -> frozenset[str]:
    """The words in its code which show that it deals with a known issue."""
    return frozenset(word for word in WORKAROUNDS if evidence.reader.modules.mention(word.encode()))


def own_optimizer(evidence: ScriptEvidence) -> str | None:
    """Where it hands deepspeed.initialize an optimizer that is not DeepSpeed's."""
    for call in evidence.calls:
        if call.target.name == "deepspeed.initialize":
            optimizer = call.get("optimizer", 2)
            if isinstance(optimizer, values.LibraryObject) and optimizer.library in OPTIMIZER_LIBRARIES:
                return call.where
    return None


def stock_model(evidence: ScriptEvidence) -> bool:
    """Whether one of transformers' Auto classes builds the model, and none is registered."""
    loads = [call for call in _loads(evidence) if call.reach.certain and ".AutoModel" in call.target.name]
    return bool(loads) and not evidence.reader.unread and not evidence.reader.modules.mention(b".register(")


def early_load(evidence: ScriptEvidence) -> bool:
    """Whether the model loads before TrainingArguments or an Accelerator is made."""
    loads = _loads(evidence)
    if not loads:
        return False
    before = evidence.calls[: evidence.calls.index(loads[-1])]
    return not any(call.name.endswith(PREPARE_ZERO) for call in before)


def tunes_ddp(evidence: ScriptEvidence) -> bool:
    """Whether its code speaks of the settings that let DDP work with checkpointing."""
    return evidence.reader.modules.mention(b"use_reentrant", b"find_unused_parameters", b"static_graph")


def _loads(evidence: ScriptEvidence) -> list[LibraryCall]:
    calls = evidence.named("from_pretrained")
    return [call for call in calls if call.library == "transformers" and re.search("Model|For", call.target.name)]
