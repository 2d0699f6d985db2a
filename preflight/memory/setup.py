"""A job's settings, turned into bytes per value and counts of tokens."""

from typing import Any, NamedTuple

from preflight.facts.shape import Linear, Shape
from preflight.facts.training import Dtype, Training
from preflight.facts.workload import Workload
from preflight.knowledge import versions
from preflight.memory.optimizers import Optimizer, optimizer_of

FP32, HALF = 4, 2  # the bytes of one value
WIDTH = {"fp32": FP32, "fp16": HALF, "bf16": HALF}
ASSUMED_TOKENS = 512  # in a sequence, where no limit was read
PAIRED = ("dpo", "orpo", "cpo", "reward")  # each example is a chosen and a rejected sequence


class Setup(NamedTuple):
    """What the arithmetic starts from. Widths are the bytes of one value."""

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
        """Whether all the weights are trained."""
        return self.training.tuning == "full"

    @property
    def quantized(self) -> bool:
        if self.training.tuning == "qlora":
            return True
        return bool(self.workload.model.quantized_bits) and not self.full

    @property
    def zero(self) -> bool:
        """Whether DeepSpeed runs the job, at any stage."""
        return _uses_deepspeed(self.training)

    @property
    def stacked_experts(self) -> bool:
        """Whether a layer's experts are one tensor. bitsandbytes quantises only modules of their own."""
        return versions.EXPERTS_ARE_STACKED.holds_for(self.workload) and not self.quantized

    @property
    def largest_tensor(self) -> int:
        """The number of values in the largest weight."""
        sizes = [self.shape.embedding]
        for linear in self.shape.linears:
            if linear.copies == 1 or not self.stacked_experts:
                sizes.append(linear.inputs * linear.outputs)
            elif linear.role == "up":  # the experts' gate and up projections are stacked together
                sizes.append(2 * linear.weights)
            else:
                sizes.append(linear.weights)
        return max(sizes)

    def zero_setting(self, key: str) -> Any:
        """Look up a value under zero_optimization in DeepSpeed's config. None if it is not there."""
        if not self.training.deepspeed:
            return None
        return self.training.deepspeed.get(f"zero_optimization.{key}")


def stored_dtype(workload: Workload) -> Dtype:
    """Give the dtype of the weights in the model's files."""
    return workload.model.stored_dtype or workload.model.declared_dtype or "bf16"


def loaded_dtype(workload: Workload) -> Dtype:
    """Give the dtype of the model that from_pretrained returns."""
    training = workload.training
    if training.weights_dtype == "auto":
        return stored_dtype(workload)
    if training.weights_dtype:
        return training.weights_dtype
    if _is_declared_pure(training):
        if training.precision == "fp32":
            return stored_dtype(workload)
        return training.precision
    if training.is_option("precision") and training.precision == "fp32":
        return "fp32"
    scales_all_gradients = training.precision == "fp16" and training.tuning == "full"
    if scales_all_gradients and not training.certain("weights_dtype"):
        return "fp32"  # the gradient scaler refuses fp16 gradients
    if versions.DTYPE_IS_AUTO.holds_for(workload):
        return stored_dtype(workload)
    return "fp32"


def sequences_in(training: Training, batch: int) -> int:
    """Count the sequences in a batch of this many examples."""
    if training.objective in PAIRED:
        return 2 * batch
    return batch


def setup_of(workload: Workload) -> Setup:
    """Work out the widths and counts of a job."""
    training, shape = workload.training, workload.shape
    full = training.tuning == "full"
    sixteen_bit = training.precision != "fp32"
    autocast = sixteen_bit and not training.pure
    loaded = WIDTH[loaded_dtype(workload)]
    weight = loaded
    compute = HALF if autocast else loaded
    master = FP32  # PEFT makes its adapters fp32, whatever the base model is
    if full or _is_declared_pure(training):
        master = loaded
    adapter = master
    if _uses_deepspeed(training):  # it casts the whole model, and autocasts nothing
        master = weight = adapter = compute = HALF if sixteen_bit else loaded
        autocast = False
    elif training.strategy == "fsdp" and autocast:  # accelerate upcasts what is trained; FSDP gathers it in 16 bits
        weight = adapter = HALF
        if versions.FSDP_GETS_FP32_MASTERS.holds_for(workload):
            master = FP32
    # PEFT's preparation for quantised training upcasts the norms, and with them all that flows between layers.
    if training.tuning == "qlora" and autocast and training.strategy == "ddp":
        weight = FP32
    return Setup(
        workload=workload,
        shape=shape,
        training=training,
        optimizer=optimizer_of(workload),
        trainable=shape.trainable(training),
        adapted=() if full else shape.adapted(training.lora_targets),
        loaded=loaded,
        master=master,
        weight=weight,
        adapter=adapter,
        stream=weight,
        compute=compute,
        autocast=autocast,
        sequences=sequences_in(training, training.micro_batch),
        length=training.seq_len or min(shape.context or ASSUMED_TOKENS, ASSUMED_TOKENS),
        attention=_attention(workload),
        reenters_fsdp=_reenters_fsdp(workload),
        second_model=_has_second_model(training),
    )


def _uses_deepspeed(training: Training) -> bool:
    return training.strategy.startswith("zero") or training.deepspeed is not None


def _is_declared_pure(training: Training) -> bool:
    """Tell whether one of our options says that everything, adapters too, is in one dtype."""
    return training.pure and training.is_option("pure")


def _attention(workload: Workload) -> str:
    if workload.training.attention:
        return workload.training.attention
    if versions.ATTENTION_IS_SDPA.holds_for(workload):
        return "sdpa"
    return "eager"


def _has_second_model(training: Training) -> bool:
    """Tell whether a frozen model is loaded too. With adapters, the reference is the model itself."""
    if training.objective in ("ppo", "distill"):
        return True
    beta = training.argument("beta")
    if training.objective == "grpo" and beta and beta.value == 0:  # no reference is needed
        return False
    return training.tuning == "full" and training.objective in ("dpo", "kto", "grpo")


def _reenters_fsdp(workload: Workload) -> bool:
    """Tell whether checkpoints are reentrant and outside FSDP's units.

    Without the Trainer, whose version would tell, the costlier way is assumed. It is torch's own default.
    """
    options = workload.training.arguments.get("gradient_checkpointing_kwargs")
    if isinstance(options, dict) and not options.get("use_reentrant", True):
        return False
    inside_the_units = workload.training.uses_trainer and versions.LAYERS_CHECKPOINT_THEMSELVES.holds_for(workload)
    return not inside_the_units
