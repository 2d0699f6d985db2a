"""Weights, gradients, optimizer states and the copies that sharding makes, on one GPU."""

from typing import NamedTuple

from preflight.memory.setup import FP32, Setup

BLOCK = 64  # bitsandbytes keeps a scale for this many weights
ABSURD_SIZE = 1e15  # a size in DeepSpeed's config from here on is not believed


class States(NamedTuple):
    """What one rank holds besides activations, in bytes."""

    weights: float
    optimizer: float
    gradient: float  # what each trainable parameter adds once the backward pass has reached it
    step: float  # the optimizer's scratch
    held_gradients: float = 0  # a buffer that is always there
    buckets: float = 0
    gathered: float = 0  # whole weights at the turn from forward to backward
    gathered_in_layer: float = 0  # whole weights and gradients while a layer's backward pass runs
    whole_gradient: float = 0  # the width of a gradient that is yet to be reduced


def base_weights(setup: Setup, width: float) -> float:
    """Count the bytes of the model that can be sharded: all but adapters and the scales of quantised weights."""
    shape = setup.shape
    if not setup.quantized:
        return shape.parameters * width
    packed = shape.parameters - shape.outside_layers
    return packed * _quantized_bits(setup) / 8 + shape.outside_layers * width


def frozen_weights(setup: Setup, width: int) -> float:
    """Count the weights that are not trained: those under the adapters, or the frozen layers."""
    if setup.full:
        return max(setup.shape.parameters - setup.trainable, 0) * width
    return base_weights(setup, width)


def shards(setup: Setup) -> int:
    """Count the ranks among which the states are divided."""
    training, workload = setup.training, setup.workload
    if training.strategy == "ddp":
        return 1
    if training.strategy == "fsdp" and training.fsdp.sharding == "none":
        return 1
    if training.strategy == "fsdp" and training.fsdp.sharding.startswith("hybrid"):
        return workload.ranks
    return workload.world


def optimizer_bytes(setup: Setup, width: int) -> float:
    """Count the optimizer's states for one parameter of this width."""
    return setup.optimizer.copies * width + setup.optimizer.fixed


def states_of(setup: Setup) -> States:
    """Count what one rank holds under the job's strategy."""
    if setup.zero:
        return _zero(setup)
    if setup.training.strategy == "fsdp":
        return _fsdp(setup)
    return _replicated(setup)


def _quantized_bits(setup: Setup) -> int:
    return setup.workload.model.quantized_bits or setup.training.quantization_bits


def _scales(setup: Setup) -> float:
    """Count the scales of 4-bit weights, which every rank holds whole."""
    if not setup.quantized or _quantized_bits(setup) != 4:
        return 0
    blocks = (setup.shape.parameters - setup.shape.outside_layers) / BLOCK
    if setup.training.double_quantization:  # a byte each
        return blocks
    return blocks * FP32


def _weights(setup: Setup, width: int, parts: int = 1) -> float:
    """Count the trained weights, with a frozen model of this width under the adapters or beside it."""
    sharded: float = setup.trainable * setup.master
    sharded += frozen_weights(setup, width)
    if setup.second_model:
        sharded += setup.shape.parameters * setup.compute
    return sharded / parts + _scales(setup)


def _optimizer_states(setup: Setup, parameters: float, width: int) -> float:
    if setup.optimizer.paged:
        return 0
    return parameters * optimizer_bytes(setup, width)


def _optimizer_scratch(setup: Setup, parameters: float, largest_tensor: float) -> float:
    """Count what a step takes for a moment. An adapter's tensors are too small to count singly."""
    optimizer, width = setup.optimizer, setup.master
    scratch = parameters * width * optimizer.scratch
    if not setup.full:
        return scratch
    per_value = optimizer.scratch_each * width
    if optimizer.upcasts and width < FP32:  # with copies of the tensor and its gradient
        per_value = (optimizer.scratch_each + 2) * FP32
    return scratch + min(largest_tensor, parameters) * per_value


def _replicated(setup: Setup) -> States:
    buckets = 0
    if setup.workload.world > 1:  # DDP reduces a copy of the gradients
        buckets = setup.trainable * setup.master
    return States(
        weights=_weights(setup, setup.weight),
        optimizer=_optimizer_states(setup, setup.trainable, setup.master),
        gradient=setup.master,
        step=_optimizer_scratch(setup, setup.trainable, setup.largest_tensor),
        buckets=buckets,
    )


def _fsdp(setup: Setup) -> States:
    shape, fsdp, parts = setup.shape, setup.training.fsdp, shards(setup)
    largest_unit = shape.parameters
    if fsdp.wrapped:
        largest_unit = max(shape.per_layer, shape.outside_layers)
    gathered, gathered_in_layer = _gathered_by_fsdp(setup)
    states = States(
        weights=_weights(setup, setup.loaded, parts),
        optimizer=_optimizer_states(setup, setup.trainable / parts, setup.master),
        gradient=setup.master / parts,
        step=_optimizer_scratch(setup, setup.trainable / parts, largest_unit / parts),
        gathered=gathered,
        gathered_in_layer=gathered_in_layer,
        whole_gradient=setup.weight,
    )
    if setup.training.offload != "none":  # FSDP offloads all or nothing
        return states._replace(weights=0, optimizer=0, gradient=0, step=0)
    if parts == 1 and setup.master == setup.weight:  # nothing is gathered or cast
        return states._replace(gathered=0, gathered_in_layer=0, whole_gradient=0)
    return states


def _gathered_by_fsdp(setup: Setup) -> tuple[float, float]:
    """Count the whole weights at the turn from forward to backward, and during a layer's backward pass."""
    shape, fsdp = setup.shape, setup.training.fsdp
    whole = base_weights(setup, setup.weight)
    if not setup.full:
        whole += setup.trainable * setup.adapter
    root = shape.outside_layers * setup.weight if fsdp.wrapped else whole
    unit = (whole - root) / shape.layers
    if fsdp.sharding in ("grad_op", "hybrid_grad_op", "none"):  # nothing is resharded after the forward pass
        at_the_turn = whole
    elif fsdp.version == 2:
        at_the_turn = root + unit
    else:
        at_the_turn = root
    units = 2  # the layer itself and the next, which is prefetched
    if setup.full:  # the gradients of the last one may still be in flight
        units += 1
    return at_the_turn, root + unit * units


def _zero(setup: Setup) -> States:
    """Count DeepSpeed's states. Stage 0 counts as stage 1 on one rank."""
    strategy, parts, width = setup.training.strategy, shards(setup), setup.weight
    share = setup.trainable / parts
    gradient: float = width
    if strategy == "zero2":
        gradient /= parts
    # A step frees the others' gradients, flattens the rank's own and casts them to fp32 [zero/stage_1_and_2.py].
    in_step = share * max(2 * width + FP32, FP32 + _zero_scratch(setup))
    states = States(
        weights=_weights(setup, width),
        optimizer=share * FP32 + _optimizer_states(setup, share, FP32),  # with the fp32 master copy
        gradient=gradient,
        step=max(in_step - setup.trainable * gradient, 0),
        buckets=_zero_buckets(setup),
    )
    if strategy == "zero3":
        states = _partitioned(setup, states)
    if setup.training.offload == "none":
        return states
    states = states._replace(optimizer=0, step=0, held_gradients=0)
    if strategy != "zero1":
        states = states._replace(gradient=0)
    if strategy == "zero3" and setup.training.offload == "all":
        states = states._replace(weights=0)
    return states


def _zero_buckets(setup: Setup) -> float:
    strategy = setup.training.strategy
    if strategy == "ddp":
        return 0
    bucket = _zero_size(setup, "reduce_bucket_size", 5e8, auto=setup.shape.hidden**2) * setup.weight
    if setup.zero_setting("overlap_comm") is True and strategy != "zero3":
        return 2 * bucket
    return bucket


def _partitioned(setup: Setup, states: States) -> States:
    """Count ZeRO-3, which steps one group at a time and keeps gathered what it will soon reuse [zero/stage3.py]."""
    shape, parts, width = setup.shape, shards(setup), setup.weight
    share = setup.trainable / parts
    reused = _zero_size(setup, "stage3_max_reuse_distance", 1e9) / 2  # the distance there and back
    kept = min(_zero_size(setup, "stage3_max_live_parameters", 1e9), reused)
    ahead = _zero_size(setup, "stage3_prefetch_bucket_size", 5e7, auto=0.9 * shape.hidden**2)
    gathered = min(kept + ahead + setup.largest_tensor, shape.parameters) * width
    group = min(share, _zero_size(setup, "sub_group_size", 1e9))
    return states._replace(
        weights=_weights(setup, width, parts),
        gradient=0,
        held_gradients=share * width,
        step=group * (FP32 + _zero_scratch(setup)),
        gathered=gathered,
        gathered_in_layer=gathered,
    )


def _zero_scratch(setup: Setup) -> int:
    """Count the optimizer's bytes for each parameter during a step: to it, a whole group is one fp32 tensor."""
    return FP32 * (setup.optimizer.scratch + setup.optimizer.scratch_each)


def _zero_size(setup: Setup, key: str, default: float, auto: float | None = None) -> float:
    """Read one of ZeRO's sizes, in parameters. The Trainer fills in "auto"."""
    value = setup.zero_setting(key)
    if value == "auto" and auto is not None:
        return auto
    if isinstance(value, int | float) and 0 <= value < ABSURD_SIZE:
        return value
    return default
