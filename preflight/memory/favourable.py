"""The reading of a job that needs the least memory. Only this one may fail it."""

from dataclasses import replace
from typing import Any

from preflight.facts.shape import Shape
from preflight.facts.training import DeepSpeed, Fsdp, Setting, Source, Training
from preflight.facts.workload import Workload
from preflight.memory import unmodelled
from preflight.memory.activations import WITHOUT_LOGITS
from preflight.memory.host import fills_zeros
from preflight.memory.optimizers import optimizer_of
from preflight.memory.setup import loaded_dtype

# For each field of `Training`, the value that takes the least.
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
    """Replace every guess by what would take the least on a GPU, or on the host."""
    training = workload.training
    changes = {name: value for name, value in LEAST.items() if not training.certain(name)}
    changes["objective"] = "classification" if training.objective in WITHOUT_LOGITS else "sft"
    changes["arguments"] = {"gradient_checkpointing_kwargs": {"use_reentrant": False}}
    if length := _sure_length(workload):
        changes["seq_len"] = length
    else:
        changes.update(seq_len=1, micro_batch=1)
    # With no command the options are the whole job, and what they leave out has its usual value.
    if not workload.described:
        if _may_keep_no_states(workload):
            changes["optimizer"] = "sgd"
        changes |= _least_placement(training, for_host)
    if for_host:
        changes |= _leanest_load(training)
    elif unmodelled.uses(training, unmodelled.OTHER_STATES):
        changes |= _weights_alone(training)
    least = workload._replace(shape=_least_shape(workload), training=replace(training, **changes))
    surely_loads_on_one_rank = training.fsdp.cpu_ram_efficient_loading and training.certain("fsdp")
    if fills_zeros(least) and not surely_loads_on_one_rank:  # plain loading is the leaner way in this transformers
        least = least.with_training(fsdp=least.training.fsdp._replace(cpu_ram_efficient_loading=False))
    if loaded_dtype(least) != "fp32" and _may_be_pure(workload, least):
        least = least.with_training(pure=True)
        if not training.certain("weights_dtype"):  # the adapters may be cast too, and then copy no input to fp32
            declared = {**least.training.settings, "pure": Setting(True, Source("option"))}
            least = least._replace(training=replace(least.training, settings=declared))
    return least


def favourable_readings(workload: Workload) -> list[Workload]:
    """List the readings of which one takes the least on a GPU.

    A saving can cost more than it saves, as QLoRA does with long batches. So the guesses are also tried as they are.
    """
    training = workload.training
    guessed = [name for name in (*LEAST, "strategy", "offload", "fsdp") if not training.certain(name)]
    readings = [training]
    if guessed:
        readings.append(training.with_source(Source("option"), *guessed))
    if "tuning" in guessed:
        readings.append(training.with_values(tuning="lora").with_source(Source("option"), "tuning"))
    return [favourable(workload._replace(training=reading)) for reading in readings]


def _sure_length(workload: Workload) -> int | None:
    """Give a length that some batch surely has, in a job whose activations are modelled."""
    training, shape = workload.training, workload.shape
    has_frozen_layers = training.tuning == "full" and shape.trainable(training) < shape.parameters
    if not shape.modelled or training.objective != "sft" or training.unmodelled or has_frozen_layers:
        return None
    surely_packed = training.packed and training.certain("packed")
    if surely_packed and training.certain("seq_len"):
        return training.seq_len
    if training.sure_length and training.seq_len:  # a suggestion may have lowered the limit
        return min(training.sure_length, training.seq_len)
    return None


def _may_keep_no_states(workload: Workload) -> bool:
    """Tell whether the optimizer may take as little as SGD."""
    training = workload.training
    seen = training.certain("optimizer") or training.arguments_complete
    if not seen or not optimizer_of(workload).known:
        return True
    deepspeed = training.deepspeed
    return deepspeed is not None and any(deepspeed.get(key) is True for key in NARROW_STATES)


def _least_placement(training: Training, for_host: bool) -> dict[str, Any]:
    """Choose the sharding and the offload that take the least, where they were not seen."""
    strategy_guessed = not training.certain("strategy")
    lean_fsdp = Fsdp(cpu_ram_efficient_loading=True, state_dict_type="sharded")
    divided = not for_host and unmodelled.uses(training, (*unmodelled.DIVIDING, "sequence parallelism"))
    changes: dict[str, Any] = {}
    if divided or strategy_guessed:
        changes.update(strategy="fsdp", deepspeed=None, fsdp=lean_fsdp)
    elif training.strategy == "fsdp" and not training.certain("fsdp"):
        changes["fsdp"] = lean_fsdp
    if strategy_guessed and for_host:
        changes.update(strategy="zero3", deepspeed=DeepSpeed(zero_init=True), offload="none")
    elif strategy_guessed:
        changes["weights_dtype"] = "bf16"  # DeepSpeed would cast them
    can_offload = training.strategy != "ddp" or strategy_guessed
    if can_offload and not training.certain("offload"):
        changes["offload"] = "none" if for_host else "all"
    return changes


def _leanest_load(training: Training) -> dict[str, Any]:
    """Send each tensor straight to the GPU, where the way of loading was not seen."""
    changes: dict[str, Any] = {}
    if not training.certain("weights_dtype"):
        changes.update(weights_dtype="auto", device_map="device")
    if "device_map" in training.sources and not training.certain("device_map"):
        changes["device_map"] = "device"
    if "low_cpu_mem_usage" in training.sources and not training.certain("low_cpu_mem_usage"):
        changes["low_cpu_mem_usage"] = True
    return changes


def _weights_alone(training: Training) -> dict[str, Any]:
    """Train next to nothing, for a job of which only the weights are sure."""
    may_be_quantized = training.tuning == "qlora" or not training.certain("tuning")
    tuning = "qlora" if may_be_quantized else "lora"
    return {"tuning": tuning, "lora_rank": 1, "lora_targets": (), "optimizer": "sgd"}


def _least_shape(workload: Workload) -> Shape:
    shape = workload.shape
    parameters = shape.parameters
    if workload.model.origin == "size":
        parameters = int(parameters * ROUGH_SIZE)
    elif not shape.counted:
        parameters = int(parameters * ROUGH_COUNT)
    if workload.training.objective in WITHOUT_LOGITS and not shape.tied:
        parameters -= shape.outside_layers // 2
    return shape._replace(parameters=parameters)


def _may_be_pure(workload: Workload, least: Workload) -> bool:
    """Tell whether it may be that nothing upcasts the job's 16-bit weights."""
    training = workload.training
    if least.training.tuning == "qlora" or not training.certain("precision"):
        return True
    if least.training.strategy != training.strategy:
        return True
    if workload.described:
        return False
    own_loop = not training.uses_trainer and not training.certain("pure")
    return own_loop or not training.certain("strategy")
