"""Signs of the mistakes that a script makes only on several GPUs, or only under ZeRO."""

import re

from preflight.job.script import values
from preflight.job.script.evidence import ScriptEvidence
from preflight.job.script.flow import LibraryCall

PREPARE_ZERO = ("Arguments", "Accelerator", "HfArgumentParser", "TrlParser", "DeepSpeedConfig", "SFTConfig")


def gloo_group(evidence: ScriptEvidence) -> bool:
    named = [call.get("backend", 0) for call in evidence.named("init_process_group")]
    named += [call.get("backend", 2) for call in evidence.named("new_group")]
    return any(isinstance(name, str) and name.lower() == "gloo" for name in named)


def global_device(evidence: ScriptEvidence) -> str | None:
    far = evidence.reader.far_rank
    for call in evidence.calls if far else ():
        given = [call.get("device", 0)] if call.name in ("set_device", "cuda", "to") else []
        if call.name == "DistributedDataParallel" and isinstance(ids := call.get("device_ids", 1), list):
            given = ids
        if any(isinstance(one, values.Ranked) and one.options[1] in (far, f"cuda:{far}") for one in given):
            return call.where
    return None


def own_optimizer(evidence: ScriptEvidence) -> str | None:
    for call in evidence.calls:
        given = call.get("optimizer", 2) if call.target.name == "deepspeed.initialize" else None
        if isinstance(given, values.LibraryObject) and given.library in (
            "torch",
            "transformers",
            "bitsandbytes",
            "apex",
        ):
            return call.where
    return None


def stock_model(evidence: ScriptEvidence) -> bool:
    loads = [call for call in _loads(evidence) if call.reach.certain and ".AutoModel" in call.target.name]
    return bool(loads) and not evidence.reader.unread and not _mentions(evidence, b".register(")


def early_load(evidence: ScriptEvidence) -> bool:
    loads = _loads(evidence)
    before = evidence.calls[: evidence.calls.index(loads[-1])] if loads else []
    return bool(loads) and not any(call.name.endswith(PREPARE_ZERO) for call in before)


def tunes_ddp(evidence: ScriptEvidence) -> bool:
    return _mentions(evidence, b"use_reentrant", b"find_unused_parameters", b"static_graph")


def _loads(evidence: ScriptEvidence) -> list[LibraryCall]:
    calls = evidence.named("from_pretrained")
    return [call for call in calls if call.library == "transformers" and re.search("Model|For", call.target.name)]


def _mentions(evidence: ScriptEvidence, *words: bytes) -> bool:
    return any(word in source for word in words for source in evidence.reader.modules.sources)
