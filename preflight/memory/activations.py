"""The tensors that a forward pass leaves for the backward pass, operation by operation."""

from collections.abc import Iterator
from typing import NamedTuple

from preflight.facts.shape import Linear, Role
from preflight.memory.setup import Setup
from preflight.memory.versions import since


class Step(NamedTuple):
    """One operation, in bytes. When its backward pass runs, it and all steps before it still hold what they saved."""

    saved: float = 0
    working: float = 0  # more, while its backward pass runs
    trained: int = 0  # the parameters that it gives gradients to
    passing: float = 0  # more, while its forward pass runs


def layer(setup: Setup) -> list[Step]:
    shape = setup.shape
    extra_norms = _norm(setup, shape.normed - 2 * shape.hidden, setup.compute)
    dropped = Step(saved=setup.tokens * shape.hidden * shape.dropout)  # a mask
    return [
        _norm(setup, shape.hidden, setup.stream),
        *_linears(setup, "qkv"),
        Step(saved=extra_norms.saved),
        _attention(setup),
        *_linears(setup, "attention_out"),
        dropped,
        _norm(setup, shape.hidden, setup.stream),
        *_linears(setup, "router"),
        *_linears(setup, "up"),
        _activation(setup),
        *_linears(setup, "down"),
        dropped,
    ]


def output_layer(setup: Setup) -> list[Step]:
    """The last norm and the product that makes the logits."""
    shape, compute = setup.shape, setup.compute
    copy = shape.embedding * compute * (setup.weight > compute)
    logits = 0 if setup.training.fused_loss else setup.tokens * shape.vocabulary * compute
    product = Step(
        saved=setup.tokens * shape.hidden * compute * setup.full + copy,
        working=logits + setup.tokens * shape.hidden * compute + copy * setup.full,
        trained=shape.embedding * setup.full,
    )
    return [_norm(setup, shape.hidden, setup.stream), product]


def logits(setup: Setup) -> tuple[float, float]:
    """What the loss holds at the peak of its forward pass, and of its backward pass."""
    shape, compute, workload = setup.shape, setup.compute, setup.workload
    if setup.training.objective == "reward":
        return 0, 0
    if setup.training.fused_loss:  # Liger's chunk of logits is as large as the hidden states, and so is their gradient
        chunks = setup.tokens * shape.hidden * (4 + 2 * compute)
        return chunks, chunks + shape.embedding * setup.weight * setup.full
    capped = compute * shape.capped_logits
    forward = capped + 4 + 4  # in fp32, and their log-softmax
    if compute < 4 and since(workload, "16-bit logits outlive their copy"):
        forward += compute
    if not since(workload, "labels are shifted, not logits"):
        forward += 4
    backward = capped + 4 + 4 + 4  # the log-softmax, its gradient, and the logits' gradient
    return setup.tokens * shape.vocabulary * forward, setup.tokens * shape.vocabulary * backward


def shared(setup: Setup) -> float:
    """What all layers use: eager attention's mask."""
    return setup.tokens * setup.length * setup.stream * (setup.attention == "eager")


def _norm(setup: Setup, width: int, given: int) -> Step:
    values = setup.tokens * width
    if setup.shape.norm == "layer":
        return Step(saved=values * (4 if setup.autocast and given == 4 else given), working=2 * values * given)
    scaled = 4 if setup.shape.norm == "rms_fp32" else given  # what its weight multiplies
    return Step(saved=values * (4 + scaled * setup.full), working=values * (5 * 4 - scaled * setup.full))


def _inner(setup: Setup) -> int:
    """The width of what a layer's maps give: a quantised one answers in the dtype of its input."""
    return setup.stream if setup.quantized else setup.compute


def _linears(setup: Setup, role: Role) -> Iterator[Step]:
    """The maps that read one input. They share it, unless each makes a copy of its own."""
    compute, after_norm = setup.compute, role not in ("attention_out", "down")
    given = setup.stream if after_norm else _inner(setup)
    # A fused attention kernel and ReLU keep their own output.
    kept = (role == "attention_out" and setup.attention != "eager") or (role == "down" and _is_relu(setup))
    for linear in setup.shape.linears:
        if linear.role != role:
            continue
        inputs, outputs = (setup.tokens * linear.active * width for width in (linear.inputs, linear.outputs))
        saved, trained, passing = 0, 0, outputs * compute
        working = (inputs + outputs) * compute
        if linear.copies > 1:  # tokens are sorted by expert, and the results are kept to be weighted
            saved += outputs * compute * (role == "down")
        if setup.quantized:
            working += linear.inputs * linear.outputs * compute
        elif setup.weight > compute:
            saved += linear.weights * compute
            working += linear.weights * compute * setup.full
        adapted = linear in setup.adapted
        if setup.full or adapted:
            used = compute if setup.full or setup.autocast else setup.adapter
            copied = used != given or (adapted and setup.adapter != given)
            saved += inputs * used * (copied or not kept)
            kept = kept or not copied
            trained = linear.weights
        if adapted:
            rank = setup.training.lora_rank
            trained = rank * (linear.inputs + linear.outputs) * linear.copies
            saved += setup.tokens * linear.active * rank * used + trained * compute * (setup.adapter > used)
            passing += outputs * used * 2
            working = max(working, outputs * (compute + 2 * used), inputs * (used + setup.adapter * copied + compute))
        yield Step(saved, working * _at_once(setup, linear), trained, passing * _at_once(setup, linear))


def _at_once(setup: Setup, linear: Linear) -> float:
    """The share of the tokens that one product takes. Experts that are not stacked take turns."""
    return 1 if setup.stacked_experts else 1 / linear.copies


def _attention(setup: Setup) -> Step:
    shape, compute = setup.shape, setup.compute
    queries, keys = (setup.tokens * heads * shape.head_size * compute for heads in (shape.heads, shape.kv_heads))
    if setup.attention != "eager":  # it keeps its inputs and its output
        return Step(saved=2 * queries + 2 * keys + setup.tokens * shape.heads * 4, working=2 * queries + 2 * keys)
    scores = setup.tokens * shape.heads * setup.length
    softmax = 4 if setup.autocast or setup.workload.model.config.get("model_type") != "gpt2" else compute
    weights = compute * (softmax > compute or shape.attention_dropout) + shape.attention_dropout
    saved = 3 * queries + scores * (softmax + weights + compute * shape.capped_attention)
    return Step(saved=saved, working=scores * (2 * softmax - weights), passing=scores * softmax)


def _is_relu(setup: Setup) -> bool:
    return setup.shape.activation == "relu" and not setup.shape.gated


def _activation(setup: Setup) -> Step:
    shape = setup.shape
    values = (
        setup.tokens * _inner(setup) * sum(each.inputs * each.active for each in shape.linears if each.role == "down")
    )
    if shape.gated:  # the gate before and after its function, and what it multiplies
        turn = values * min(_at_once(setup, each) for each in shape.linears)
        return Step(saved=3 * values, working=3 * turn, passing=turn)
    if shape.activation == "gelu_new":  # written out in five operations
        return Step(saved=4 * values, working=3 * values, passing=values)
    return Step(saved=values, working=2 * values, passing=values)
