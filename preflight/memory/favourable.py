"""The reading of a job that needs the least memory. Only this one may fail it."""

from dataclasses import replace
from typing import Any

from preflight.facts.training import DeepSpeed, Fsdp
from preflight.facts.workload import Workload
from preflight.memory.optimizers import optimizer_of

LEAST: dict[str, Any] = {
    "tuning": "qlora",
    "lora_rank": 1,
    "lora_targets": (),
    "quantization_bits": 4,
    "double_quantization": True,
    "precision": "bf16",
    "weights_dtype": "bf16",
    "micro_batch": 1,
    "gradient_accumulation": 1,
    "gradient_checkpointing": True,
    "fused_loss": True,
    "eval_batch": None,
    "loader_workers": 0,
    "saves_checkpoints": False,
}
ROUGH_SIZE = 0.9  # "7B" may be 6.7 billion
ROUGH_COUNT = 0.5  # a strange config's layers may have no gate, or share weights


def favourable(workload: Workload, *, for_host: bool = False) -> Workload:
    """Every guess is replaced by what would take the least on a GPU, or on the host."""
    training, shape, certain = workload.training, workload.shape, workload.training.certain
    changes = {name: value for name, value in LEAST.items() if not certain(name)}
    changes |= {"objective": "sft", "attention": training.attention if certain("attention") else "flash"}
    changes["arguments"] = {"gradient_checkpointing_kwargs": {"use_reentrant": False}}
    packed = training.packed and certain("packed") and certain("seq_len") and training.seq_len
    if not packed or not shape.modelled or training.objective != "sft" or training.unmodelled:
        changes |= {"seq_len": 1, "micro_batch": 1}
    if training.objective == "reward":
        shape = replace(shape, parameters=shape.parameters - shape.outside_layers // 2)
    if not certain("precision") or (not certain("pure") and not training.uses_trainer and not workload.described):
        changes["pure"] = True
    # With no command the options are the whole job, and what they leave out has its usual value.
    if not workload.described:
        changes |= _least_sharing(workload, for_host)
    if for_host and not certain("weights_dtype"):
        changes |= {"weights_dtype": "auto", "low_cpu_mem_usage": True, "device_map": "device"}
    scale = ROUGH_SIZE if workload.model.origin == "size" else 1 if shape.counted else ROUGH_COUNT
    shape = replace(shape, parameters=int(shape.parameters * scale))
    return replace(workload, shape=shape, training=replace(training, **changes))


def _least_sharing(workload: Workload, for_host: bool) -> dict[str, Any]:
    training, certain = workload.training, workload.training.certain
    changes: dict[str, Any] = {}
    if (
        not (certain("optimizer") or training.arguments_complete or training.deepspeed)
        or not optimizer_of(workload).known
    ):
        changes["optimizer"] = "sgd"
    if training.unmodelled or not certain("strategy"):
        changes |= {"strategy": "fsdp", "deepspeed": None, "pure": True}
    if "strategy" in changes or (training.strategy == "fsdp" and not certain("fsdp")):
        changes["fsdp"] = Fsdp(cpu_ram_efficient_loading=True, state_dict_type="sharded")
    if not certain("strategy") and for_host:
        changes |= {"strategy": "zero3", "deepspeed": DeepSpeed(zero_init=True)}
    if not certain("offload") and (training.strategy != "ddp" or not certain("strategy")):
        changes["offload"] = "none" if for_host else "all"
    return changes
