"""Signs of the mistakes that a script makes only on several GPUs, or only under ZeRO."""

import re

from preflight.job.script import values
from preflight.job.script.evidence import ScriptEvidence
from preflight.job.script.flow import LibraryCall

OPTIMIZER_LIBRARIES = ("torch", "transformers", "bitsandbytes", "apex")
PREPARE_ZERO = ("Arguments", "Accelerator", "HfArgumentParser", "TrlParser", "DeepSpeedConfig", "SFTConfig")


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
