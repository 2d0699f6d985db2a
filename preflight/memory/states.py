"""Weights, gradients, optimizer states and the copies that sharding makes, on one GPU."""

from typing import NamedTuple

from preflight.memory.setup import Setup

BLOCK = 64  # bitsandbytes keeps a scale for this many weights


class States(NamedTuple):
    """In bytes, for one rank."""

    weights: float
    optimizer: float
    gradient: float  # what each trainable parameter adds once the backward pass has reached it
    step: float  # the optimizer's scratch
    held_gradients: float = 0  # a buffer that is always there
    buckets: float = 0
    gathered: float = 0  # whole weights at the turn from forward to backward
    gathered_in_layer: float = 0  # whole weights and gradients while a layer's backward pass runs
    whole_gradient: float = 0  # the width of a gradient that is yet to be reduced


def base_weights(setup: Setup, width: float) -> tuple[float, float]:
    """The bytes of the model without adapters: those that can be sharded, and the scales of quantised weights."""
    shape, training = setup.shape, setup.training
    if not setup.quantized:
        return shape.parameters * width, 0
    bits = setup.workload.model.quantized_bits or training.quantization_bits
    packed = shape.parameters - shape.outside_layers
    scales = packed / BLOCK * (1 if training.double_quantization else 4) * (bits == 4)
    return packed * bits / 8 + shape.outside_layers * width, scales


def shards(setup: Setup) -> int:
    """Among how many ranks the states are divided."""
    training, workload = setup.training, setup.workload
    if training.strategy != "fsdp":
        return 1 if training.strategy == "ddp" else workload.world
    if training.fsdp.sharding == "none":
        return 1
    return workload.ranks if training.fsdp.sharding.startswith("hybrid") else workload.world


def optimizer_bytes(setup: Setup, width: int) -> float:
    """The states of one parameter of this width."""
    return setup.optimizer.copies * width + setup.optimizer.fixed


def states_of(setup: Setup) -> States:
    if setup.zero:
        return _zero(setup)
    return _fsdp(setup) if setup.training.strategy == "fsdp" else _replicated(setup)


def _weights(setup: Setup, width: int, parts: int = 1) -> float:
    """The trained weights, with a frozen model of this width under the adapters or beside it."""
    frozen, scales = (0, 0) if setup.full else base_weights(setup, width)
    second = setup.shape.parameters * setup.compute * setup.second_model
    return (setup.trainable * setup.master + frozen + second) / parts + scales


def _optimizer(setup: Setup, parameters: float, width: int, largest: float) -> tuple[float, float]:
    """Its states and its scratch, where the largest tensor that it steps has `largest` values."""
    optimizer = setup.optimizer
    each = (optimizer.scratch_each + 2) * 4 if optimizer.upcasts and width < 4 else optimizer.scratch_each * width
    states = 0 if optimizer.paged else parameters * optimizer_bytes(setup, width)
    return states, parameters * width * optimizer.scratch + min(largest, parameters) * each


def _replicated(setup: Setup) -> States:
    largest = setup.largest_tensor if setup.full else 0
    optimizer, step = _optimizer(setup, setup.trainable, setup.master, largest)
    buckets = setup.trainable * setup.master * (setup.workload.world > 1)  # DDP reduces a copy of the gradients
    return States(_weights(setup, setup.weight), optimizer, setup.master, step, buckets=buckets)


def _fsdp(setup: Setup) -> States:
    shape, fsdp, parts = setup.shape, setup.training.fsdp, shards(setup)
    whole = base_weights(setup, setup.weight)[0] + setup.trainable * setup.adapter * (not setup.full)
    root = shape.outside_layers * setup.weight if fsdp.wrapped else whole
    unit = (whole - root) / shape.layers
    largest = max(shape.per_layer, shape.outside_layers) if fsdp.wrapped else shape.parameters
    optimizer, step = _optimizer(setup, setup.trainable / parts, setup.master, largest / parts * setup.full)
    kept = fsdp.sharding.endswith("grad_op") or fsdp.sharding == "none"
    states = States(
        weights=_weights(setup, setup.loaded, parts),
        optimizer=optimizer,
        gradient=setup.master / parts,
        step=step,
        gathered=whole if kept else root + unit * (fsdp.version == 2),
        # The layer itself and the next, which is prefetched; the gradients of the last one may still be in flight.
        gathered_in_layer=root + unit * (2 + setup.full),
        whole_gradient=setup.weight,
    )
    if setup.training.offload != "none":  # FSDP offloads all or nothing
        return states._replace(weights=0, optimizer=0, gradient=0, step=0)
    if parts == 1 and setup.master == setup.weight:  # nothing is gathered or cast
        return states._replace(gathered=0, gathered_in_layer=0, whole_gradient=0)
    return states


def _zero(setup: Setup) -> States:
    """Stage 0 counts as stage 1 on one rank."""
    strategy, parts, width = setup.training.strategy, shards(setup), setup.weight
    share = setup.trainable / parts
    gradient = width / (parts if strategy == "zero2" else 1)
    bucket = _count(setup, "reduce_bucket_size", 5e8, setup.shape.hidden**2) * width * (strategy != "ddp")
    # A step frees the others' gradients, flattens the rank's own and casts them to fp32 [zero/stage_1_and_2.py].
    in_step = share * max(2 * width + 4, 4 + _scratch(setup))
    states = States(
        weights=_weights(setup, width),
        optimizer=share * 4 + _optimizer(setup, share, 4, 0)[0],  # with the fp32 master copy
        gradient=gradient,
        step=max(in_step - setup.trainable * gradient, 0),
        buckets=bucket * (2 if setup.zero_setting("overlap_comm") is True and strategy != "zero3" else 1),
    )
    if strategy == "zero3":
        states = _partitioned(setup, states)
    if setup.training.offload != "none":
        states = states._replace(optimizer=0, step=0, held_gradients=0, gradient=gradient * (strategy == "zero1"))
    return states._replace(weights=0) if strategy == "zero3" and setup.training.offload == "all" else states


def _partitioned(setup: Setup, states: States) -> States:
    """ZeRO-3 steps one group at a time, and what it will soon use again stays gathered [zero/stage3.py]."""
    shape, parts, width = setup.shape, shards(setup), setup.weight
    share = setup.trainable / parts
    reused = _count(setup, "stage3_max_reuse_distance", 1e9) / 2  # the distance there and back
    kept = min(_count(setup, "stage3_max_live_parameters", 1e9), reused)
    ahead = _count(setup, "stage3_prefetch_bucket_size", 5e7, 0.9 * shape.hidden**2)
    gathered = min(kept + ahead + setup.largest_tensor, shape.parameters) * width
    return states._replace(
        weights=_weights(setup, width, parts),
        gradient=0,
        held_gradients=share * width,
        step=min(share, _count(setup, "sub_group_size", 1e9)) * (4 + _scratch(setup)),
        gathered=gathered,
        gathered_in_layer=gathered,
    )


def _scratch(setup: Setup) -> int:
    """The optimizer's bytes for each parameter during a step: to it, a whole group is one fp32 tensor."""
    return 4 * (setup.optimizer.scratch + setup.optimizer.scratch_each)


def _count(setup: Setup, key: str, default: float, auto: float | None = None) -> float:
    """One of ZeRO's sizes, in parameters. The Trainer fills in "auto"."""
    value = setup.zero_setting(key)
    if value == "auto" and auto is not None:
        return auto
    return value if isinstance(value, int | float) and 0 <= value < 1e15 else default
