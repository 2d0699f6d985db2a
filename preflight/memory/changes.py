"""Changes that make a job's tensors fewer or smaller. Each gives None where it doesn't apply."""

from preflight.knowledge import versions
from preflight.memory.optimizers import optimizer_of
from preflight.memory.plan import Plan
from preflight.memory.setup import loaded_dtype, setup_of


def smaller_batch(plan: Plan, size: int) -> Plan:
    """`size` divides the micro batch, so the global batch stays as it is."""
    training = plan.workload.training
    steps = training.gradient_accumulation * training.micro_batch // size
    lines = plan.spelled("micro_batch", size), plan.spelled("gradient_accumulation", steps)
    words = f"a micro batch of {size} in {steps} steps"
    return plan.after(words, *lines, micro_batch=size, gradient_accumulation=steps)


def checkpointing(plan: Plan) -> Plan | None:
    if plan.workload.training.gradient_checkpointing:
        return None
    line = plan.spelled("gradient_checkpointing", True) or "model.gradient_checkpointing_enable()"
    return plan.after("gradient checkpointing", line, gradient_checkpointing=True)


def fused_loss(plan: Plan) -> Plan | None:
    workload, line = plan.workload, plan.spelled("fused_loss", True)
    liger_has_it = workload.shape.modelled and workload.shape.gated and workload.training.objective == "sft"
    if workload.training.fused_loss or not liger_has_it or not (line or workload.described) or workload.on_cpu:
        return None
    return plan.after("a fused loss (pip install liger-kernel)", line, fused_loss=True)


def fused_attention(plan: Plan) -> Plan | None:
    workload = plan.workload
    if workload.training.attention != "eager" or workload.shape.capped_attention:
        return None
    line = "--attention sdpa" if workload.described else plan.spelled("attention", "sdpa")
    return plan.after("SDPA attention", line or 'from_pretrained(..., attn_implementation="sdpa")', attention="sdpa")


def smaller_evaluation(plan: Plan) -> Plan | None:
    training = plan.workload.training
    if (training.eval_batch or 1) == 1:
        return None
    return plan.after("an evaluation batch of 1", plan.spelled("eval_batch", 1), eval_batch=1)


def sixteen_bit_load(plan: Plan) -> Plan | None:
    workload, training = plan.workload, plan.workload.training
    setup = setup_of(workload)
    loses_masters = setup.full and training.strategy == "ddp" and not setup.zero
    if loaded_dtype(workload) != "fp32" or training.precision == "fp32" or plan.job.framework:
        return None
    # fp16 weights can't be trained as they are, and only accelerate's FSDP makes fp32 ones of them.
    upcasts = setup.zero or (training.strategy == "fsdp" and versions.FSDP_GETS_FP32_MASTERS.holds_for(workload))
    if training.precision == "fp16" and setup.full and not upcasts:
        return None
    keyword = "dtype" if versions.DTYPE_IS_AUTO.holds_for(workload) else "torch_dtype"
    line = f"from_pretrained(..., {keyword}=torch.{'bfloat16' if training.precision == 'bf16' else 'float16'})"
    words = f"weights loaded in {training.precision}"
    return plan.after(words, line, result=loses_masters, weights_dtype=training.precision)


def eight_bit_optimizer(plan: Plan) -> Plan | None:
    training = plan.workload.training
    if (
        optimizer_of(plan.workload).copies < 2
        or training.strategy != "ddp"
        or training.deepspeed
        or plan.workload.on_cpu
    ):
        return None
    line = plan.spelled("optimizer", "adamw_bnb_8bit") or "bitsandbytes.optim.AdamW8bit(...)"
    return plan.after("8-bit Adam", line, result=True, optimizer="adamw_bnb_8bit")


def shorter_sequences(plan: Plan, length: int) -> Plan:
    return plan.after(f"a limit of {length} tokens", plan.spelled("seq_len", length), result=True, seq_len=length)


def lora(plan: Plan) -> Plan | None:
    if plan.workload.training.tuning != "full":
        return None
    line = (
        plan.spelled("tuning", "lora")
        if plan.job.framework
        else "model = peft.get_peft_model(model, peft.LoraConfig())"
    )
    return plan.after("LoRA", line, result=True, tuning="lora")


def qlora(plan: Plan) -> Plan | None:
    workload = plan.workload
    if setup_of(workload).quantized or workload.on_cpu:
        return None
    lines = [*(lora(plan) or plan).lines[len(plan.lines) :]]
    if plan.job.framework == "axolotl":
        lines = [plan.spelled("tuning", "qlora"), "load_in_4bit: true"]
    elif plan.job.framework:
        lines.append(plan.spelled("quantization_bits", 4))
    else:
        lines.insert(0, "from_pretrained(..., quantization_config=BitsAndBytesConfig(load_in_4bit=True))")
    return plan.after("QLoRA", *lines, result=True, tuning="qlora")
