"""Adjustments that make a job's tensors fewer or smaller. Each gives None where it doesn't apply."""

from preflight.core.edits import Edit
from preflight.knowledge import versions
from preflight.memory.optimizers import optimizer_of
from preflight.memory.plan import AdjustedJob, Adjustment
from preflight.memory.setup import loaded_dtype, setup_of


def smaller_batch(plan: AdjustedJob, size: int) -> AdjustedJob:
    """Take smaller steps, and more of them. `size` divides the micro batch, so the global batch stays as it is."""
    training = plan.workload.training
    steps = training.gradient_accumulation * training.micro_batch // size
    edits = (Edit("micro_batch", size), Edit("gradient_accumulation", steps))
    adjustment = Adjustment(f"a micro batch of {size} in {steps} steps", edits, splits_batch=True)
    return plan.after(adjustment, micro_batch=size, gradient_accumulation=steps)


def checkpointing(plan: AdjustedJob) -> AdjustedJob | None:
    if plan.workload.training.gradient_checkpointing:
        return None
    return plan.setting("gradient checkpointing", gradient_checkpointing=True)


def fused_loss(plan: AdjustedJob) -> AdjustedJob | None:
    workload, training = plan.workload, plan.workload.training
    liger_has_it = workload.shape.modelled and workload.shape.gated and training.objective == "sft"
    if training.fused_loss or workload.on_cpu or not liger_has_it:
        return None
    if not plan.can_take(Edit("fused_loss", True)):
        return None
    return plan.setting("a fused loss (pip install liger-kernel)", fused_loss=True)


def fused_attention(plan: AdjustedJob) -> AdjustedJob | None:
    workload = plan.workload
    if workload.training.attention != "eager" or workload.shape.capped_attention:
        return None
    return plan.setting("SDPA attention", attention="sdpa")


def smaller_evaluation(plan: AdjustedJob) -> AdjustedJob | None:
    if plan.workload.training.eval_batch in (None, 0, 1):
        return None
    return plan.setting("an evaluation batch of 1", eval_batch=1)


def sixteen_bit_load(plan: AdjustedJob) -> AdjustedJob | None:
    """Load the weights in the dtype that the job computes in."""
    workload, training = plan.workload, plan.workload.training
    if loaded_dtype(workload) != "fp32" or training.precision == "fp32":
        return None
    if not plan.can_take(Edit("weights_dtype", training.precision)):
        return None
    setup = setup_of(workload)
    # fp16 weights can't be trained as they are. DeepSpeed makes fp32 ones of them, and so may FSDP.
    fsdp_upcasts = training.strategy == "fsdp" and versions.FSDP_GETS_FP32_MASTERS.holds_for(workload)
    trains_fp16_weights = training.precision == "fp16" and setup.full
    if trains_fp16_weights and not setup.zero and not fsdp_upcasts:
        return None
    loses_masters = setup.full and training.strategy == "ddp" and not setup.zero
    description = f"weights loaded in {training.precision}"
    return plan.setting(description, changes_result=loses_masters, weights_dtype=training.precision)


def eight_bit_optimizer(plan: AdjustedJob) -> AdjustedJob | None:
    workload, training = plan.workload, plan.workload.training
    plain_ddp = training.strategy == "ddp" and not training.deepspeed
    if not plain_ddp or workload.on_cpu or optimizer_of(workload).copies < 2:
        return None
    return plan.setting("8-bit Adam", changes_result=True, optimizer="adamw_bnb_8bit")


def shorter_sequences(plan: AdjustedJob, length: int) -> AdjustedJob:
    return plan.setting(f"a limit of {length} tokens", changes_result=True, seq_len=length)


def lora(plan: AdjustedJob) -> AdjustedJob | None:
    if plan.workload.training.tuning != "full":
        return None
    return plan.setting("LoRA", changes_result=True, tuning="lora")


def qlora(plan: AdjustedJob) -> AdjustedJob | None:
    if setup_of(plan.workload).quantized or plan.workload.on_cpu:
        return None
    return plan.setting("QLoRA", changes_result=True, tuning="qlora")
