"""Changes to where a job's tensors live. Each gives None where it doesn't apply."""

import json
from dataclasses import replace
from typing import Any

from preflight.core.text import quote
from preflight.facts.training import DeepSpeed, Fsdp
from preflight.knowledge import versions
from preflight.memory.host import fills_zeros
from preflight.memory.plan import Plan


def _zero(plan: Plan, **settings: Any) -> DeepSpeed:
    used = plan.workload.training.deepspeed or DeepSpeed()
    zero = used.config.get("zero_optimization")
    config = {**used.config, "zero_optimization": {**(zero if isinstance(zero, dict) else {}), **settings}}
    return replace(used, config=config)


def _in_zero(plan: Plan, text: str, setting: str, value: str) -> str:
    """A line of DeepSpeed's file or, where accelerate makes the config, of accelerate's."""
    path = (plan.workload.training.deepspeed or DeepSpeed()).path
    if not path and plan.job.accelerate:
        return plan.accelerate(setting, value)
    return f"{text}  # in {quote(path.name) if path else 'the DeepSpeed config'}, under zero_optimization"


def full_sharding(plan: Plan) -> Plan | None:
    workload, training = plan.workload, plan.workload.training
    if workload.on_cpu or training.strategy == "zero3" or training.tuning == "qlora":
        return None
    if training.deepspeed:
        used = replace(_zero(plan, stage=3), zero_init=training.deepspeed.reader != "deepspeed")
        line = plan.spelled("deepspeed", 3) or _in_zero(plan, '"stage": 3', "zero_stage", "3")
        return plan.after("ZeRO-3", line, strategy="zero3", deepspeed=used)
    fsdp = (
        training.fsdp
        if training.strategy == "fsdp"
        else Fsdp(version=1 + versions.TRAINER_USES_FSDP_2.holds_for(workload))
    )
    if workload.world == 1 or (training.strategy == "fsdp" and fsdp.sharding == "full" and fsdp.wrapped):
        return None
    lines = [plan.argument("fsdp", "full_shard auto_wrap")]
    if plan.job.accelerate and training.strategy == "fsdp" and not training.arguments.get("fsdp"):
        reshard = (
            ("fsdp_reshard_after_forward", "true") if fsdp.version == 2 else ("fsdp_sharding_strategy", "FULL_SHARD")
        )
        lines = [plan.accelerate(*reshard), plan.accelerate("fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP")]
    elif plan.job.accelerate and not lines[0]:
        lines = ["accelerate launch --use_fsdp --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP ..."]
    elif not lines[0]:
        lines = [f"# shard the model with FSDP, in {plan.job.framework or 'the script'}'s own way"]
    fsdp = replace(fsdp, sharding="full", wrapped=True, version=1 if workload.described else fsdp.version)
    return plan.after("FSDP's full sharding", *lines, strategy="fsdp", fsdp=fsdp)


def offload(plan: Plan) -> Plan | None:
    """The next level: DeepSpeed offloads the optimizer and then, at stage 3, the weights."""
    training = plan.workload.training
    if training.strategy == "ddp" or training.offload == "all":
        return None
    if training.strategy == "fsdp":
        by_trainer = training.arguments.get("fsdp") or any("full_shard auto_wrap" in each for each in plan.lines)
        by_accelerate = "" if by_trainer else plan.accelerate("fsdp_offload_params", "true")
        line = plan.argument("fsdp", "full_shard auto_wrap offload")
        plan = plan._replace(lines=tuple(each for each in plan.lines if "full_shard auto_wrap" not in each))
        return plan.after("offload to the host", by_accelerate or line, offload="all")
    if training.offload == "optimizer" and training.strategy != "zero3":
        return None
    section, level = ("optimizer", "optimizer") if training.offload == "none" else ("param", "all")
    line = _in_zero(plan, f'"offload_{section}": {{"device": "cpu"}}', f"offload_{section}_device", "cpu")
    return plan.after(f"offload of the {'weights' if level == 'all' else level}", line, offload=level)


def no_offload(plan: Plan) -> Plan | None:
    training = plan.workload.training
    if training.offload == "none":
        return None
    sections = ("optimizer", "param")[: 1 + (training.offload == "all")] if training.deepspeed else ()
    lines = [_in_zero(plan, f'"offload_{s}": {{"device": "none"}}', f"offload_{s}_device", "none") for s in sections]
    by_accelerate = "" if training.arguments.get("fsdp") else plan.accelerate("fsdp_offload_params", "false")
    return plan.after(
        "no offload", *lines or [by_accelerate or plan.argument("fsdp", "full_shard auto_wrap")], offload="none"
    )


def more_gpus(plan: Plan, ranks: int, nodes: int) -> Plan:
    line = f"--nproc-per-node {ranks}" if plan.workload.described else plan.job.launcher.with_ranks(ranks)
    words = f"{ranks} GPUs" if nodes == 1 else f"{nodes} nodes of {ranks} GPUs"
    takes_nnodes = plan.workload.described or (
        "nnodes" in plan.job.launcher.options and not plan.job.launcher.counts_all_nodes
    )
    lines = line * (ranks != plan.workload.ranks), f"--nnodes {nodes}" * (takes_nnodes and nodes != plan.workload.nodes)
    grown = plan.after(words, *lines)
    return grown._replace(workload=replace(grown.workload, ranks=ranks, nodes=nodes))


def lean_load(plan: Plan) -> Plan | None:
    """One rank loads for all, or each loads straight to its GPU."""
    workload, training = plan.workload, plan.workload.training
    if workload.described or workload.on_cpu or training.device_map or training.strategy == "zero3":
        return None
    if training.strategy != "fsdp":
        if plan.job.framework:  # the call is not the user's to change
            return None
        line = 'from_pretrained(..., device_map={"": int(os.environ.get("LOCAL_RANK", 0))})'
        return plan.after("loading straight to the GPU", line, device_map="device")
    if fills_zeros(workload):
        mended = versions.OTHER_FSDP_RANKS_STAY_EMPTY.since
        newer = plan._replace(workload=replace(workload, transformers=mended))
        return newer.after(f"transformers {mended}", f"pip install 'transformers>={mended}'")
    if training.fsdp.cpu_ram_efficient_loading or not versions.FSDP_CAN_LOAD_ON_ONE_RANK.holds_for(workload):
        return None
    settings = '"cpu_ram_efficient_loading": true, "sync_module_states": true'
    lines = [plan.accelerate("fsdp_cpu_ram_efficient_loading", "true") or f"{settings}  # in fsdp_config"]
    flag = plan.argument("fsdp_config", "fsdp-lean.json")
    if flag and not plan.job.accelerate and not training.arguments.get("fsdp_config"):
        lines = [f"echo '{{{settings}}}' > fsdp-lean.json", flag]
    return plan.after("loading on one rank", *lines, fsdp=replace(training.fsdp, cpu_ram_efficient_loading=True))


def partitioned_load(plan: Plan) -> Plan | None:
    """ZeRO-3 builds the model in shards, where no other way of loading spares the host."""
    workload, training = plan.workload, plan.workload.training
    line = plan.argument("deepspeed", "zero3-lean.json")
    if not line or training.deepspeed or workload.world == 1 or workload.on_cpu or training.tuning == "qlora":
        return None
    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
    config: dict[str, Any] = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    config |= {"fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}, "zero_optimization": zero}
    lines = (
        f"echo '{json.dumps(config)}' > zero3-lean.json",
        line + "  # in place of fsdp" * (training.strategy == "fsdp"),
    )
    used = DeepSpeed(config=config, zero_init=True)
    return plan.after("DeepSpeed's ZeRO-3", *lines, strategy="zero3", deepspeed=used, offload="none")
