"""Unsloth's loader and its get_peft_model, whose defaults differ from those of transformers [models/loader.py].

What it may save in memory is not modelled, and it may fetch its own copy of a model from the Hub. So what would
decide either stays a guess.
"""

from preflight.job import vocabulary
from preflight.job.script.evidence import ScriptEvidence
from preflight.job.script.flow import LibraryCall
from preflight.job.script.values import truth

ALL_PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def read_unsloth(evidence: ScriptEvidence, load: LibraryCall) -> None:
    take = evidence.take
    if evidence.values["model"].value and not evidence.values["model"].value.startswith(("/", ".")):
        evidence.doubt("model")
    take("seq_len", load, load.get("max_seq_length", 1, 2048), vocabulary.positive, False, "max_seq_length")
    take("weights_dtype", load, load.get("dtype", 2) or "auto", vocabulary.load_dtype, False, "dtype")
    take("device_map", load, "device", sure=False)
    adapters = [call for call in evidence.named("get_peft_model") if call.library == "unsloth"]
    last = adapters[0] if adapters else load
    checkpoints = truth(last.get("use_gradient_checkpointing", default=True))
    take("gradient_checkpointing", last, checkpoints is not False, sure=bool(checkpoints))
    if truth(load.get("full_finetuning")):
        take("tuning", load, "full", sure=False)
    elif adapters:
        _read_adapter(evidence, load, adapters[0])


def _read_adapter(evidence: ScriptEvidence, load: LibraryCall, adapter: LibraryCall) -> None:
    take = evidence.take
    take("lora_rank", adapter, adapter.get("r", 1, 16), vocabulary.positive, key="r")
    take("lora_targets", adapter, adapter.get("target_modules", 2, ALL_PROJECTIONS), vocabulary.targets, False)
    four_bits = truth(load.get("load_in_4bit", 3, True))
    if truth(load.get("load_in_8bit")):
        take("tuning", adapter, "qlora")
        take("quantization_bits", load, 8)
    elif four_bits is False or truth(load.get("load_in_16bit")):
        take("tuning", adapter, "lora")
    else:
        take("tuning", adapter, "qlora", sure=bool(four_bits))
        take("quantization_bits", load, 4, sure=bool(four_bits))
        take("double_quantization", load, True, sure=bool(four_bits))
