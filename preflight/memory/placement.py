"""Adjustments to where a job's tensors live. Each gives None where it doesn't apply."""

from typing import Any

from preflight.core.edits import DeepSpeedKey, Edit
from preflight.facts.training import DeepSpeed, Fsdp
from preflight.knowledge import versions
from preflight.memory.host import fills_zeros
from preflight.memory.plan import AdjustedJob, Adjustment

GATHERS_ON_SAVE = "stage3_gather_16bit_weights_on_model_save"
SHARDED_STATE_DICT = Edit("state_dict_type", "sharded")
NO_GATHER_ON_SAVE = DeepSpeedKey(f"zero_optimization.{GATHERS_ON_SAVE}", False)


def full_sharding(plan: AdjustedJob) -> AdjustedJob | None:
    """Shard the weights too: with ZeRO-3 for a job that uses DeepSpeed, else with FSDP."""
    workload, training = plan.workload, plan.workload.training
    if workload.on_cpu or training.strategy == "zero3" or training.tuning == "qlora":
        return None
    if training.deepspeed:
        deepspeed = _with_zero_settings(training.deepspeed, stage=3)
        deepspeed = deepspeed._replace(zero_init=deepspeed.reader != "deepspeed")
        return plan.after(Adjustment("ZeRO-3", (Edit("strategy", "zero3"),)), strategy="zero3", deepspeed=deepspeed)
    fully_sharded = training.strategy == "fsdp" and training.fsdp.sharding == "full" and training.fsdp.wrapped
    if workload.world == 1 or fully_sharded:
        return None
    if training.strategy == "fsdp":
        fsdp = training.fsdp._replace(sharding="full", wrapped=True)
    elif versions.TRAINER_USES_FSDP_2.holds_for(workload) and not workload.described:
        fsdp = Fsdp(version=2)
    else:
        fsdp = Fsdp(version=1)
    return plan.after(Adjustment("FSDP's full sharding", (Edit("strategy", "fsdp"),)), strategy="fsdp", fsdp=fsdp)


def offload(plan: AdjustedJob) -> AdjustedJob | None:
    """Offload one level more: DeepSpeed offloads the optimizer and then, at stage 3, the weights."""
    training = plan.workload.training
    if training.strategy == "ddp" or training.offload == "all":
        return None
    if training.strategy == "fsdp":
        return plan.setting("offload to the host", offload="all")
    if training.offload == "none":
        return plan.setting("offload of the optimizer", offload="optimizer")
    if training.strategy == "zero3":
        return plan.setting("offload of the weights", offload="all")
    return None


def no_offload(plan: AdjustedJob) -> AdjustedJob | None:
    if plan.workload.training.offload == "none":
        return None
    return plan.setting("no offload", offload="none")


def more_gpus(plan: AdjustedJob, ranks: int, nodes: int) -> AdjustedJob:
    """Run on this many nodes, with this many ranks on each."""
    edits = []
    if ranks != plan.workload.ranks:
        edits.append(Edit("nproc_per_node", ranks))
    if nodes != plan.workload.nodes:
        edits.append(Edit("nnodes", nodes))
    description = f"{ranks} GPUs"
    if nodes > 1:
        description = f"{nodes} nodes of {description}"
    return plan.after(Adjustment(description, tuple(edits))).with_workload(ranks=ranks, nodes=nodes)


def lean_load(plan: AdjustedJob) -> AdjustedJob | None:
    """Let one rank load for all, or each load straight to its GPU."""
    workload, training = plan.workload, plan.workload.training
    already_lean = workload.described or training.device_map or training.strategy == "zero3"
    if already_lean or workload.on_cpu:
        return None
    if training.strategy != "fsdp":
        if not plan.can_take(Edit("device_map", "device")):
            return None
        return plan.setting("loading straight to the GPU", device_map="device")
    if fills_zeros(workload):
        return _newer_transformers(plan)
    if training.fsdp.cpu_ram_efficient_loading or not versions.FSDP_CAN_LOAD_ON_ONE_RANK.holds_for(workload):
        return None
    adjustment = Adjustment("loading on one rank", (Edit("cpu_ram_efficient_loading", True),))
    return plan.after(adjustment, fsdp=training.fsdp._replace(cpu_ram_efficient_loading=True))


def partitioned_load(plan: AdjustedJob) -> AdjustedJob | None:
    """Turn to ZeRO-3, which builds the model in shards, where no other way of loading spares the host."""
    workload, training = plan.workload, plan.workload.training
    can_shard = workload.world > 1 and not workload.on_cpu and training.tuning != "qlora"
    if not can_shard or training.deepspeed or workload.described:
        return None
    edits = (Edit("strategy", "zero3"), Edit("offload", "none"))
    if not plan.can_take(*edits):
        return None
    deepspeed = _with_zero_settings(DeepSpeed(zero_init=True), stage=3, **{GATHERS_ON_SAVE: True})
    return plan.after(Adjustment("DeepSpeed's ZeRO-3", edits), strategy="zero3", deepspeed=deepspeed, offload="none")


def sharded_saves(plan: AdjustedJob) -> AdjustedJob | None:
    """Let each rank write its own shards, so that rank 0 gathers nothing."""
    training = plan.workload.training
    if training.strategy == "fsdp" and training.fsdp.state_dict_type == "full":
        fsdp = training.fsdp._replace(state_dict_type="sharded")
        return plan.after(Adjustment("sharded saves", (SHARDED_STATE_DICT,)), fsdp=fsdp)
    if training.strategy == "zero3" and training.deepspeed:
        deepspeed = _with_zero_settings(training.deepspeed, **{GATHERS_ON_SAVE: False})
        return plan.after(Adjustment("sharded saves", (NO_GATHER_ON_SAVE,)), deepspeed=deepspeed)
    return None


def _newer_transformers(plan: AdjustedJob) -> AdjustedJob:
    mended = versions.OTHER_FSDP_RANKS_STAY_EMPTY
    adjustment = Adjustment(f"{mended.package} {mended.since}", upgrade=mended)
    return plan.after(adjustment).with_workload(transformers=mended.version)


def _with_zero_settings(deepspeed: DeepSpeed, **settings: Any) -> DeepSpeed:
    """Copy DeepSpeed's config with these values under zero_optimization."""
    section = deepspeed.config.get("zero_optimization")
    if not isinstance(section, dict):
        section = {}
    return deepspeed._replace(config={**deepspeed.config, "zero_optimization": section | settings})
