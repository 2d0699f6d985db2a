"""The reading of a job that needs the least memory. Only this one may fail it."""

from dataclasses import replace
from typing import Any

from preflight.facts.shape import Shape
from preflight.facts.training import DeepSpeed, Fsdp
from preflight.facts.workload import Workload
from preflight.memory import unmodelled
from preflight.memory.host import fills_zeros
from preflight.memory.optimizers import optimizer_of
from preflight.memory.setup import loaded_dtype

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
    "attention": "flash",
    "fused_loss": True,
    "eval_batch": None,
    "loader_workers": 0,
    "saves_checkpoints": False,
}
# DeepSpeed's switches for 16-bit masters and states, with which Adam keeps no less than SGD does without them.
NARROW_STATES = ("bf16.bf16_master_weights_and_grads", "fp16.fp16_master_weights_and_grads")
ROUGH_SIZE = 0.9  # "7B" may be 6.7 billion
ROUGH_COUNT = 0.5  # a strange config's layers may have no gate, or share weights


def favourable(workload: Workload, *, for_host: bool = False) -> Workload:
    """Every guess is replaced by what would take the least on a GPU, or on the host."""
    training, certain = workload.training, workload.training.certain
    changes = {name: value for name, value in LEAST.items() if not certain(name)}
    changes |= {"objective": "sft", "arguments": {"gradient_checkpointing_kwargs": {"use_reentrant": False}}}
    packed = training.packed and certain("packed") and certain("seq_len") and training.seq_len
    if not packed or not workload.shape.modelled or training.objective != "sft" or training.unmodelled:
        changes |= {"seq_len": 1, "micro_batch": 1}
    # With no command the options are the whole job, and what they leave out has its usual value.
    if not workload.described:
        changes |= _least_states(workload, for_host)
    if not for_host and unmodelled.uses(training, unmodelled.OTHER_STATES):  # only the weights are sure
        changes |= {"tuning": "lora", "lora_rank": 1, "lora_targets": (), "optimizer": "sgd"}
        if training.tuning == "qlora" or not certain("tuning"):
            changes["tuning"] = "qlora"
    if for_host:
        changes |= _leanest_load(workload)
    least = replace(workload, shape=_least_shape(workload), training=replace(training, **changes))
    if fills_zeros(least) and not (training.fsdp.cpu_ram_efficient_loading and certain("fsdp")):
        plain = replace(least.training.fsdp, cpu_ram_efficient_loading=False)  # the leaner way in this transformers
        least = replace(least, training=replace(least.training, fsdp=plain))
    if loaded_dtype(least) != "fp32" and _may_be_pure(workload, least):
        return replace(least, training=replace(least.training, pure=True))
    return least


def _leanest_load(workload: Workload) -> dict[str, Any]:
    """A way of loading that was not seen may send each tensor straight to the GPU."""
    training = workload.training
    changes: dict[str, Any] = {}
    if not training.certain("weights_dtype"):
        changes |= {"weights_dtype": "auto", "device_map": "device"}
    if "device_map" in training.sources and not training.certain("device_map"):
        changes["device_map"] = "device"
    if "low_cpu_mem_usage" in training.sources and not training.certain("low_cpu_mem_usage"):
        changes["low_cpu_mem_usage"] = True
    return changes


def _least_shape(workload: Workload) -> Shape:
    shape = workload.shape
    scale = ROUGH_SIZE if workload.model.origin == "size" else 1 if shape.counted else ROUGH_COUNT
    headless = workload.training.objective == "reward" and not shape.tied
    return replace(shape, parameters=int(shape.parameters * scale) - headless * shape.outside_layers // 2)


def _may_be_pure(workload: Workload, least: Workload) -> bool:
    """Whether it may be that nothing upcasts the job's 16-bit weights."""
    training = workload.training
    own_loop = not training.certain("pure") and not training.uses_trainer and not workload.described
    other_sharding = least.training.strategy != training.strategy or (
        not workload.described and not training.certain("strategy")
    )
    return own_loop or other_sharding or least.training.tuning == "qlora" or not training.certain("precision")


def _least_states(workload: Workload, for_host: bool) -> dict[str, Any]:
    training, certain = workload.training, workload.training.certain
    changes: dict[str, Any] = {}
    if not (certain("optimizer") or training.arguments_complete) or not optimizer_of(workload).known:
        changes["optimizer"] = "sgd"
    if training.deepspeed and any(training.deepspeed.get(key) is True for key in NARROW_STATES):
        changes["optimizer"] = "sgd"
    divided = not for_host and unmodelled.uses(training, (*unmodelled.DIVIDING, "sequence parallelism"))
    if divided or not certain("strategy"):
        changes |= {"strategy": "fsdp", "deepspeed": None}
    if not certain("strategy") and not for_host:  # DeepSpeed would cast them
        changes["weights_dtype"] = "bf16"
    if "strategy" in changes or (training.strategy == "fsdp" and not certain("fsdp")):
        changes["fsdp"] = Fsdp(cpu_ram_efficient_loading=True, state_dict_type="sharded")
    if not certain("strategy") and for_host:
        changes |= {"strategy": "zero3", "deepspeed": DeepSpeed(zero_init=True), "offload": "none"}
    if not certain("offload") and (training.strategy != "ddp" or not certain("strategy")):
        changes["offload"] = "none" if for_host else "all"
    return changes
