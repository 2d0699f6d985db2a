"""The changes that save memory, each in the words of the job's own launcher and script."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from preflight.facts.job import Job
from preflight.facts.training import DeepSpeed, Fsdp, Source
from preflight.facts.workload import Workload
from preflight.memory.optimizers import optimizer_of
from preflight.memory.setup import loaded_dtype, setup_of
from preflight.memory.versions import since
from preflight.text import quote


class Plan(NamedTuple):
    """A job after some changes."""

    workload: Workload
    job: Job
    words: tuple[str, ...] = ()  # what was changed
    lines: tuple[str, ...] = ()  # to paste
    changes_result: bool = False  # the model that comes out is another

    def after(self, words: str, *lines: str, result: bool = False, **fields: Any) -> "Plan":
        """With no command, the lines are our own options."""
        training = self.workload.training
        if self.workload.described:
            lines = tuple(_option(name, value) for name, value in fields.items() if name in OPTIONS) or lines
        sources = {**training.sources, **dict.fromkeys(fields, Source("option"))}
        workload = replace(self.workload, training=replace(training, **fields, sources=sources))
        pasted = (*self.lines, *filter(None, lines))
        return Plan(workload, self.job, (*self.words, words), pasted, self.changes_result or result)

    def spelled(self, field: str, value: object) -> str:
        """How this job sets a field of `Training`; empty where that is not known."""
        template = self.workload.training.spellings.get(field, "")
        in_python = "=" in template and not template.startswith("-")
        return template.format(repr(value) if in_python else quote(value))

    def argument(self, name: str, value: str) -> str:
        """How this job sets one of the Trainer's arguments; empty where it has no Trainer."""
        usual, trainer = "gradient_accumulation_steps", self.workload.training.uses_trainer and not self.job.framework
        line = self.spelled("gradient_accumulation", value)
        return line.replace(usual, name, 1) if trainer and usual in line and not line.startswith('"') else ""

    def accelerate(self, setting: str, value: str) -> str:
        """How this job gives accelerate a setting; empty where another launcher starts it."""
        settings = self.job.accelerate
        if settings and settings.file and settings.distributed_type in ("FSDP", "DEEPSPEED"):
            return f"{setting}: {value}  # in {quote(settings.file.name)}"
        return f"accelerate launch --{setting} {value} ..." if settings else ""


Change = Callable[[Plan], Plan | None]
OPTIONS = "micro_batch gradient_checkpointing fused_loss strategy offload optimizer tuning weights_dtype".split()  # noqa: SIM905


def _option(name: str, value: object) -> str:
    return "--" + name.replace("_", "-") + ("" if value is True else f" {value}")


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
    fsdp = training.fsdp if training.strategy == "fsdp" else Fsdp(version=1 + since(workload, "Trainer uses FSDP 2"))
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
    fsdp = replace(fsdp, sharding="full", wrapped=True, version=1 if workload.described else fsdp.version)
    return plan.after("FSDP's full sharding", *lines, strategy="fsdp", fsdp=fsdp)


def offload(plan: Plan) -> Plan | None:
    """The next level: DeepSpeed offloads the optimizer and then, at stage 3, the weights."""
    training = plan.workload.training
    if training.strategy == "ddp" or training.offload == "all":
        return None
    if training.strategy == "fsdp":
        by_accelerate = "" if training.arguments.get("fsdp") else plan.accelerate("fsdp_offload_params", "true")
        line = plan.argument("fsdp", "full_shard auto_wrap offload")
        plan = plan._replace(lines=tuple(each for each in plan.lines if "full_shard auto_wrap" not in each))
        return plan.after(
            "offload to the host", (not plan.words and by_accelerate) or line or by_accelerate, offload="all"
        )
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
    takes_nnodes = plan.workload.described or plan.job.launcher.name == "torchrun"
    lines = line * (ranks != plan.workload.ranks), f"--nnodes {nodes}" * (takes_nnodes and nodes != plan.workload.nodes)
    grown = plan.after(words, *lines)
    return grown._replace(workload=replace(grown.workload, ranks=ranks, nodes=nodes))


def sixteen_bit_load(plan: Plan) -> Plan | None:
    workload, training = plan.workload, plan.workload.training
    setup = setup_of(workload)
    loses_masters = setup.full and training.strategy == "ddp" and not setup.zero
    if loaded_dtype(workload) != "fp32" or training.precision == "fp32":
        return None
    # fp16 weights can't be trained as they are, and only accelerate's FSDP makes fp32 ones of them.
    upcasts = setup.zero or (training.strategy == "fsdp" and since(workload, "Trainer uses accelerate"))
    if training.precision == "fp16" and setup.full and not upcasts:
        return None
    keyword = "dtype" if since(workload, "dtype is auto") else "torch_dtype"
    line = f"from_pretrained(..., {keyword}=torch.{'bfloat16' if training.precision == 'bf16' else 'float16'})"
    words = f"weights loaded in {training.precision}"
    return plan.after(words, line, result=loses_masters, weights_dtype=training.precision)


def lean_load(plan: Plan) -> Plan | None:
    """One rank loads for all, or each loads straight to its GPU."""
    workload, training = plan.workload, plan.workload.training
    if workload.described or workload.on_cpu or training.device_map or training.strategy == "zero3":
        return None
    if training.strategy != "fsdp":
        line = 'from_pretrained(..., device_map={"": int(os.environ.get("LOCAL_RANK", 0))})'
        return plan.after("loading straight to the GPU", line, device_map="device")
    if training.fsdp.cpu_ram_efficient_loading or not since(workload, "FSDP can load on one rank"):
        return None
    line = plan.accelerate("fsdp_cpu_ram_efficient_loading", "true")
    line = line or '"cpu_ram_efficient_loading": true, "sync_module_states": true  # in fsdp_config'
    return plan.after("loading on one rank", line, fsdp=replace(training.fsdp, cpu_ram_efficient_loading=True))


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
