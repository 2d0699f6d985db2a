"""A job's settings, turned into bytes per value and counts of tokens."""

from typing import Any, NamedTuple

from preflight.facts.shape import Linear, Shape
from preflight.facts.training import Dtype, Training
from preflight.facts.workload import Workload
from preflight.memory.optimizers import Optimizer, optimizer_of
from preflight.memory.versions import since

WIDTH = {"fp32": 4, "fp16": 2, "bf16": 2}
ASSUMED_TOKENS = 512  # in a sequence, where no limit was read
PAIRED = ("dpo", "orpo", "cpo", "reward")  # each example is a chosen and a rejected sequence


class Setup(NamedTuple):
    """Widths are the bytes of one value."""

    workload: Workload
    shape: Shape
    training: Training
    optimizer: Optimizer
    trainable: int
    adapted: tuple[Linear, ...]
    loaded: int  # the width of a weight as it is loaded
    master: int  # of a trainable weight, and of its gradient
    weight: int  # of a base weight as its layer sees it; more than `compute` where autocast copies it
    adapter: int  # of a LoRA weight as its layer sees it
    stream: int  # of the hidden states between layers
    compute: int  # of what a matrix product takes and gives
    autocast: bool
    sequences: int
    length: int
    attention: str
    reenters_fsdp: bool  # checkpoints are reentrant, and outside the units of FSDP
    second_model: bool  # a frozen one: a reference or a teacher

    @property
    def tokens(self) -> int:
        return self.sequences * self.length

    @property
    def hidden_states(self) -> int:
        """The bytes that pass from one layer to the next."""
        return self.tokens * self.shape.hidden * self.stream

    @property
    def full(self) -> bool:
        return self.training.tuning == "full"

    @property
    def quantized(self) -> bool:
        return self.training.tuning == "qlora" or bool(self.workload.model.quantized_bits and not self.full)

    @property
    def zero(self) -> bool:
        return self.training.strategy.startswith("zero") or self.training.deepspeed is not None

    @property
    def stacked_experts(self) -> bool:
        """Whether a layer's experts are one tensor. bitsandbytes quantises only modules of their own."""
        return since(self.workload, "experts are stacked") and not self.quantized

    @property
    def largest_tensor(self) -> int:
        """In values. Where a layer's experts are stacked, so are their gate and up projections."""
        stacked = self.stacked_experts
        sizes = (
            each.weights * (1 + (each.role == "up")) if stacked and each.copies > 1 else each.inputs * each.outputs
            for each in self.shape.linears
        )
        return max(self.shape.embedding, *sizes)

    def zero_setting(self, key: str) -> Any:
        """A value under zero_optimization in DeepSpeed's config, or None."""
        return self.training.deepspeed.get(f"zero_optimization.{key}") if self.training.deepspeed else None


def stored_dtype(workload: Workload) -> Dtype:
    return workload.model.stored_dtype or workload.model.declared_dtype or "bf16"


def loaded_dtype(workload: Workload) -> Dtype:
    """What from_pretrained gives."""
    training = workload.training
    if training.weights_dtype == "auto":
        return stored_dtype(workload)
    if training.weights_dtype:
        return training.weights_dtype
    if training.is_option("pure") and training.pure:
        return stored_dtype(workload) if training.precision == "fp32" else training.precision
    if training.is_option("precision") and training.precision == "fp32":
        return "fp32"
    if not training.certain("weights_dtype") and training.precision == "fp16" and training.tuning == "full":
        return "fp32"  # the gradient scaler refuses fp16 gradients
    return stored_dtype(workload) if since(workload, "dtype is auto") else "fp32"


def setup_of(workload: Workload) -> Setup:
    training, shape = workload.training, workload.shape
    full, sixteen = training.tuning == "full", training.precision != "fp32"
    loaded = WIDTH[loaded_dtype(workload)]
    autocast = sixteen and not training.pure
    # PEFT makes its adapters fp32, whatever the base model is.
    master = loaded if full or (training.pure and training.is_option("pure")) else 4
    weight, adapter, compute = loaded, master, 2 if autocast else loaded
    if training.strategy.startswith("zero") or training.deepspeed:  # it casts the whole model, and autocasts nothing
        master = weight = adapter = compute = 2 if sixteen else loaded
        autocast = False
    elif training.strategy == "fsdp" and autocast:  # accelerate upcasts what is trained; FSDP gathers it in 16 bits
        master, weight, adapter = 4 if since(workload, "FSDP gets fp32 masters") else master, 2, 2
    # PEFT's preparation for quantised training upcasts the norms, and with them all that flows between layers.
    upcast = training.tuning == "qlora" and autocast and training.strategy == "ddp"
    return Setup(
        workload=workload,
        shape=shape,
        training=training,
        optimizer=optimizer_of(workload),
        trainable=shape.trainable(training),
        adapted=() if full else shape.adapted(training.lora_targets),
        loaded=loaded,
        master=master,
        weight=4 if upcast else weight,
        adapter=adapter,
        stream=4 if upcast else weight,
        compute=compute,
        autocast=autocast,
        sequences=training.micro_batch * (2 if training.objective in PAIRED else 1),
        length=training.seq_len or min(shape.context or ASSUMED_TOKENS, ASSUMED_TOKENS),
        attention=training.attention or ("sdpa" if since(workload, "attention is SDPA") else "eager"),
        reenters_fsdp=_reenters_fsdp(workload),
        second_model=_has_second_model(training),
    )


def _has_second_model(training: Training) -> bool:
    """With adapters, the reference is the model itself. GRPO loads none where its beta is 0."""
    if training.objective in ("ppo", "distill"):
        return True
    beta = training.argument("beta")
    if training.objective == "grpo" and beta and beta.value == 0:
        return False
    return training.tuning == "full" and training.objective in ("dpo", "kto", "grpo")


def _reenters_fsdp(workload: Workload) -> bool:
    """Without the Trainer, whose version would tell, the costlier way is assumed. It is torch's own default."""
    options = workload.training.arguments.get("gradient_checkpointing_kwargs")
    if isinstance(options, dict) and not options.get("use_reentrant", True):
        return False
    return not (workload.training.uses_trainer and since(workload, "layers checkpoint themselves"))
