"""What one GPU holds at the peak of each phase of a job."""

from collections.abc import Iterator

from preflight.knowledge import versions
from preflight.memory import activations
from preflight.memory.activations import Step
from preflight.memory.setup import FP32, Setup, sequences_in
from preflight.memory.states import States, base_weights, states_of

Parts = dict[str, float]  # the bytes of each of PARTS, at one moment
PARTS = ("weights", "gradients", "optimizer", "activations", "logits", "buffers")


def total(parts: Parts) -> float:
    return sum(parts.values())


def phases(setup: Setup) -> dict[str, Parts]:
    """Count the parts at the peak of each phase, once the optimizer has its states."""
    states = states_of(setup)
    resting = _add(
        {}, weights=states.weights, optimizer=states.optimizer, gradients=states.held_gradients, buffers=states.buckets
    )
    forward, *backward = _passes(setup, states, resting)
    found = {
        "loading": _load(setup, states),
        "forward pass": forward,
        "backward pass": max(backward, key=total),
        "optimizer step": _add(resting, gradients=setup.trainable * states.gradient, optimizer=states.step),
    }
    if setup.training.eval_batch:
        found["evaluation"] = _evaluation(setup, states, resting, setup.training.eval_batch)
    return found


def bare_save(setup: Setup) -> Parts:
    """Count FSDP 1's state_dict() without offload_to_cpu: each rank copies the whole model beside its own shards."""
    states = states_of(setup)
    width = setup.master if setup.full else setup.loaded
    return _add({}, weights=states.weights, optimizer=states.optimizer, buffers=base_weights(setup, width))


def _add(parts: Parts, **more: float) -> Parts:
    return {name: parts.get(name, 0) + more.get(name, 0) for name in PARTS}


def _load(setup: Setup, states: States) -> Parts:
    deepspeed = setup.training.deepspeed
    if setup.training.strategy == "zero3" and deepspeed and not deepspeed.zero_init:  # moved whole, then partitioned
        return _add({}, weights=base_weights(setup, setup.weight))
    return _add({}, weights=states.weights, buffers=states.gathered)


def _passes(setup: Setup, states: States, resting: Parts) -> Iterator[Parts]:
    """Yield the forward pass's peak, then each moment at which the backward pass may have its own."""
    base = _add(resting, activations=activations.attention_mask(setup))
    accumulates = setup.training.gradient_accumulation > 1
    if accumulates or not versions.ZERO_GRAD_FREES.holds_for(setup.workload):  # the last gradients are still there
        base = _add(base, gradients=setup.trainable * states.gradient)
        states = states._replace(gradient=0)
    layer = activations.layer(setup)
    yield from _at_the_loss(setup, states, base, layer)
    yield from _through_the_layers(setup, states, base, layer)


def _at_the_loss(setup: Setup, states: States, base: Parts, layer: list[Step]) -> Iterator[Parts]:
    output = activations.output_layer(setup)
    turn = _add(base, activations=setup.shape.layers * _left_by(setup, layer), buffers=states.gathered)
    forward, backward = activations.logits(setup)
    cache = _autocast_cache(setup, layer)
    yield _add(turn, activations=_saved(output) + setup.hidden_states, logits=forward, buffers=cache)
    yield _add(turn, activations=_saved(output), logits=backward)
    yield _backward(turn, output, states.whole_gradient or setup.master)


def _autocast_cache(setup: Setup, layer: list[Step]) -> float:
    """Count the copies of trained weights that no layer saves, and that autocast keeps until the forward pass ends."""
    trained_width = setup.weight if setup.full else setup.adapter
    copied = setup.autocast and trained_width > setup.compute
    if not copied or not setup.training.gradient_checkpointing:
        return 0
    return setup.shape.layers * _trained(setup, layer) * setup.compute


def _through_the_layers(setup: Setup, states: States, base: Parts, layer: list[Step]) -> Iterator[Parts]:
    """Yield the peaks in the last layer, in the first, and after them.

    Memory changes by the same amount with each layer, so no layer in between can hold the peak.
    """
    shape = setup.shape
    recomputed = setup.training.gradient_checkpointing
    embedding = _unfrozen(setup, shape.embedding) if setup.full else 0  # its trained parameters
    has_output_layer = setup.training.objective not in activations.WITHOUT_LOGITS
    if has_output_layer:
        base = _add(base, gradients=embedding * _output_gradient_width(setup, states))
    gradients = _trained(setup, layer) * states.gradient
    retained = _retained_by_fsdp(setup)
    for done in (0, shape.layers - 1):
        left = (shape.layers - 1 - done) * _left_by(setup, layer) + done * retained + _passed_in(setup)
        gathered = states.gathered_in_layer
        if done == 0:
            gathered = max(gathered, states.gathered)
        start = _add(base, activations=left, gradients=done * gradients, buffers=gathered)
        yield _backward(start, layer, states.whole_gradient or states.gradient, recomputed)
    end = _add(base, gradients=shape.layers * gradients, activations=setup.hidden_states + shape.layers * retained)
    embedding_gradient = embedding * (states.whole_gradient or setup.master)
    if shape.tied and has_output_layer:  # it is made apart, and then added to the one that it is tied to
        embedding_gradient *= 2
    yield _add(end, gradients=embedding_gradient, buffers=shape.outside_layers * states.whole_gradient)


def _output_gradient_width(setup: Setup, states: States) -> float:
    """Give the width of the output layer's gradient. Sharded or tied, it stays whole until the embedding has one."""
    if states.whole_gradient:
        return states.whole_gradient
    if setup.shape.tied:
        return setup.master
    return states.gradient


def _retained_by_fsdp(setup: Setup) -> float:
    """Count what FSDP 1's hook on a frozen layer holds: a reentrant checkpoint's input, and its gradient."""
    training = setup.training
    hooked = training.strategy == "fsdp" and training.fsdp.version == 1 and not setup.full
    if hooked and training.gradient_checkpointing and setup.reenters_fsdp:
        return 2 * setup.hidden_states
    return 0


def _passed_in(setup: Setup) -> float:
    """Count the gradient from above, and the checkpoint unless that is itself what the first norm saves."""
    norm_saves_a_copy = setup.stream < FP32 and setup.shape.norm != "layer"
    if setup.training.gradient_checkpointing and norm_saves_a_copy:
        return 2 * setup.hidden_states
    return setup.hidden_states


def _left_by(setup: Setup, layer: list[Step]) -> float:
    """Count what a layer's forward pass leaves behind."""
    if setup.training.gradient_checkpointing:
        return setup.hidden_states
    return _saved(layer)


def _trained(setup: Setup, layer: list[Step]) -> int:
    """Count a layer's trained parameters."""
    if setup.full:
        return _unfrozen(setup, setup.shape.per_layer)
    return sum(step.trained for step in layer)


def _unfrozen(setup: Setup, parameters: int) -> int:
    """Count how many of these parameters a full finetune trains. Frozen layers are taken to be spread evenly."""
    return parameters * setup.trainable // max(setup.shape.parameters, 1)


def _saved(steps: list[Step]) -> float:
    return sum(step.saved for step in steps)


def _backward(start: Parts, steps: list[Step], gradient_width: float, recomputed: bool = False) -> Parts:
    """Find the peak of a walk back through the steps, in which what they saved is freed and gradients appear."""
    saved = _saved(steps)
    trained = 0
    moments = []  # each is the bytes of activations and of gradients
    for step in reversed(steps):
        trained += step.trained
        moments.append((saved + step.working, trained * gradient_width))
        if recomputed:  # its forward pass runs again first
            moments.append((saved + step.passing, 0))
        saved -= step.saved
    held, gradients = max(moments, key=sum)
    return _add(start, activations=held, gradients=gradients)


def _evaluation(setup: Setup, states: States, resting: Parts, batch: int) -> Parts:
    """Find the peak of an evaluation, in which nothing is saved, but the batch may be larger."""
    setup = setup._replace(sequences=sequences_in(setup.training, batch))
    resting = _add(resting, buffers=states.gathered, activations=activations.attention_mask(setup))
    widest = max(step.passing for step in activations.layer(setup))
    in_a_layer = _add(resting, activations=3 * widest)  # its input, a temporary and its result
    logits, _ = activations.logits(setup)
    return max(in_a_layer, _add(resting, logits=logits), key=total)
