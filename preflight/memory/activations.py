"""The tensors that a forward pass leaves for the backward pass, operation by operation."""

from typing import NamedTuple

from preflight.facts.shape import Linear, Role
from preflight.knowledge import versions
from preflight.memory.setup import FP32, Setup

WITHOUT_LOGITS = ("reward", "classification", "embedding")  # objectives whose model has no output layer
MASK = 1  # the bytes of one value of a dropout mask


class Step(NamedTuple):
    """One operation, in bytes. When its backward pass runs, it and all steps before it still hold what they saved."""

    saved: float = 0
    working: float = 0  # more, while its backward pass runs
    trained: int = 0  # the parameters that it gives gradients to
    passing: float = 0  # more, while its forward pass runs


def layer(setup: Setup) -> list[Step]:
    """List the steps of one layer, in the order of the forward pass."""
    shape = setup.shape
    extra_norms = _norm(setup, shape.normed - 2 * shape.hidden, setup.compute)
    dropout = Step()
    if shape.dropout:
        dropout = Step(saved=setup.tokens * shape.hidden * MASK)
    return [
        _norm(setup, shape.hidden, setup.stream),
        *_linears(setup, "qkv"),
        Step(saved=extra_norms.saved),
        _attention(setup),
        *_linears(setup, "attention_out"),
        dropout,
        _norm(setup, shape.hidden, setup.stream),
        *_linears(setup, "router"),
        *_linears(setup, "up"),
        _activation(setup),
        *_linears(setup, "down"),
        dropout,
    ]


def output_layer(setup: Setup) -> list[Step]:
    """List the last norm and the product that makes the logits."""
    shape = setup.shape
    norm = _norm(setup, shape.hidden, setup.stream)
    if setup.training.objective in WITHOUT_LOGITS:
        return [norm]
    inputs = setup.tokens * shape.hidden * setup.compute
    weight_copy = 0
    if setup.weight > setup.compute:  # autocast makes one
        weight_copy = shape.embedding * setup.compute
    saved, working, trained = weight_copy, inputs, 0
    if not setup.training.fused_loss:
        working += setup.tokens * shape.vocabulary * setup.compute
    if setup.full:
        saved += inputs
        working += weight_copy
        trained = shape.embedding
    return [norm, Step(saved, working, trained)]


def logits(setup: Setup) -> tuple[float, float]:
    """Count what the loss holds at the peak of its forward pass, and of its backward pass."""
    shape, compute, workload = setup.shape, setup.compute, setup.workload
    if setup.training.objective in WITHOUT_LOGITS:
        return 0, 0
    if setup.training.fused_loss:  # Liger's chunk of logits is as large as the hidden states, and so is their gradient
        chunks = setup.tokens * shape.hidden * (FP32 + 2 * compute)
        if setup.full:
            return chunks, chunks + shape.embedding * setup.weight
        return chunks, chunks
    forward = 2 * FP32  # the logits in fp32, and their log-softmax
    backward = 3 * FP32  # the log-softmax, its gradient, and the logits' gradient
    if shape.capped_logits:
        forward += compute
        backward += compute
    if compute < FP32 and versions.HALF_LOGITS_OUTLIVE_THEIR_COPY.holds_for(workload):
        forward += compute
    if not versions.LABELS_ARE_SHIFTED.holds_for(workload):
        forward += FP32
    values = setup.tokens * shape.vocabulary
    return values * forward, values * backward


def attention_mask(setup: Setup) -> float:
    """Count eager attention's mask, which all layers share."""
    if setup.attention != "eager":
        return 0
    return setup.tokens * setup.length * setup.stream


def _norm(setup: Setup, features: int, input_width: int) -> Step:
    values = setup.tokens * features
    if setup.shape.norm == "layer":
        return Step(saved=values * input_width, working=2 * values * input_width)
    scaled = 0  # what its weight multiplies, kept only for that weight's gradient
    if setup.full:
        scaled = FP32 if setup.shape.norm == "rms_fp32" else input_width
    return Step(saved=values * (FP32 + scaled), working=values * (5 * FP32 - scaled))


def _inner_width(setup: Setup) -> int:
    """Give the width of what a layer's maps put out: a quantised one answers in the dtype of its input."""
    if setup.quantized:
        return setup.stream
    return setup.compute


def _linears(setup: Setup, role: Role) -> list[Step]:
    """List the maps that read one input. They share it, unless each makes a copy of its own."""
    input_width = setup.stream  # after a norm
    if role in ("attention_out", "down"):
        input_width = _inner_width(setup)
    input_is_kept = _follows_a_step_that_keeps_its_output(setup, role)
    steps = []
    for linear in setup.shape.linears:
        if linear.role != role:
            continue
        step = _product(setup, linear)
        adapted = linear in setup.adapted
        if setup.full or adapted:  # the gradient of a weight needs the input
            width = _trained_width(setup)
            input_is_copied = width != input_width or (adapted and setup.adapter != input_width)
            if input_is_copied or not input_is_kept:
                step = step._replace(saved=step.saved + setup.tokens * linear.active * linear.inputs * width)
            if not input_is_copied:
                input_is_kept = True
            if adapted:
                step = _with_adapter(setup, linear, step, input_is_copied)
        share = _share_at_once(setup, linear)
        steps.append(step._replace(working=step.working * share, passing=step.passing * share))
    return steps


def _follows_a_step_that_keeps_its_output(setup: Setup, role: Role) -> bool:
    """Tell whether the maps' input is saved already, as it is by a fused attention kernel and by ReLU."""
    if role == "attention_out":
        return setup.attention != "eager"
    if role == "down":
        return setup.shape.activation == "relu" and not setup.shape.gated
    return False


def _trained_width(setup: Setup) -> int:
    """Give the width in which a trained weight multiplies its input."""
    if setup.full or setup.autocast:
        return setup.compute
    return setup.adapter


def _product(setup: Setup, linear: Linear) -> Step:
    """Count one map without its input and its adapter."""
    compute = setup.compute
    inputs = setup.tokens * linear.active * linear.inputs
    outputs = setup.tokens * linear.active * linear.outputs
    saved = 0
    working = (inputs + outputs) * compute
    if linear.copies > 1 and linear.role == "down":  # the experts' results are kept to be weighted
        saved += outputs * compute
    if setup.quantized:  # the weight is unpacked
        working += linear.inputs * linear.outputs * compute
    elif setup.weight > compute:  # autocast copies it
        saved += linear.weights * compute
        if setup.full:
            working += linear.weights * compute
    trained = linear.weights if setup.full else 0
    return Step(saved, working, trained, passing=outputs * compute)


def _with_adapter(setup: Setup, linear: Linear, step: Step, input_is_copied: bool) -> Step:
    """Add a LoRA adapter to a map's step."""
    compute, width, rank = setup.compute, _trained_width(setup), setup.training.lora_rank
    tokens = setup.tokens * linear.active
    inputs, outputs = tokens * linear.inputs, tokens * linear.outputs
    trained = rank * (linear.inputs + linear.outputs) * linear.copies
    saved = step.saved + tokens * rank * width
    if setup.adapter > width:  # autocast copies the adapter
        saved += trained * compute
    at_the_output = outputs * (compute + 2 * width)
    at_the_input = inputs * (width + compute)
    if input_is_copied:
        at_the_input += inputs * setup.adapter
    working = max(step.working, at_the_output, at_the_input)
    return Step(saved, working, trained, passing=step.passing + 2 * outputs * width)


def _share_at_once(setup: Setup, linear: Linear) -> float:
    """Give the share of the tokens that one product takes. Experts that are not stacked take turns."""
    if setup.stacked_experts:
        return 1
    return 1 / linear.copies


def _attention(setup: Setup) -> Step:
    shape, compute = setup.shape, setup.compute
    queries = setup.tokens * shape.heads * shape.head_size * compute
    keys = setup.tokens * shape.kv_heads * shape.head_size * compute
    if setup.attention != "eager":  # it keeps its inputs and its output
        inputs_and_output = 2 * queries + 2 * keys
        return Step(saved=inputs_and_output + setup.tokens * shape.heads * FP32, working=inputs_and_output)
    scores = setup.tokens * shape.heads * setup.length
    # The bytes for each score: of the softmax, and of the attention weights where they are another tensor.
    softmax = FP32
    if setup.workload.model.config.get("model_type") == "gpt2" and not setup.autocast:
        softmax = compute
    weights = 0
    if shape.attention_dropout:
        weights = compute + MASK
    elif softmax > compute:
        weights = compute
    saved = 3 * queries + scores * (softmax + weights)
    if shape.capped_attention:
        saved += scores * compute
    return Step(saved=saved, working=scores * (2 * softmax - weights), passing=scores * softmax)


def _activation(setup: Setup) -> Step:
    shape = setup.shape
    features = sum(linear.inputs * linear.active for linear in shape.linears if linear.role == "down")
    values = setup.tokens * features * _inner_width(setup)
    if shape.gated:  # the gate before and after its function, and what it multiplies
        at_once = values * min(_share_at_once(setup, linear) for linear in shape.linears)
        return Step(saved=3 * values, working=3 * at_once, passing=at_once)
    if shape.activation == "gelu_new":  # written out in five operations
        return Step(saved=4 * values, working=3 * values, passing=values)
    return Step(saved=values, working=2 * values, passing=values)
