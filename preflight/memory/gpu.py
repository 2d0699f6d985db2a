"""What one GPU holds at the peak of each phase of a job."""

from collections.abc import Iterator

from preflight.memory import activations
from preflight.memory.activations import Step
from preflight.memory.setup import PAIRED, Setup
from preflight.memory.states import States, base_weights, states_of

Parts = dict[str, float]
PARTS = ("weights", "gradients", "optimizer", "activations", "logits", "buffers")


def total(parts: Parts) -> float:
    return sum(parts.values())


def phases(setup: Setup) -> dict[str, Parts]:
    """The parts at the peak of each phase, once the optimizer has its states."""
    states = states_of(setup)
    resting = _add({}, weights=states.weights, optimizer=states.optimizer)
    resting = _add(resting, gradients=states.held_gradients, buffers=states.buckets)
    gradients = setup.trainable * states.gradient
    forward, *backward = _passes(setup, states, resting)
    found = {
        "loading": _load(setup, states),
        "forward pass": forward,
        "backward pass": max(backward, key=total),
        "optimizer step": _add(resting, gradients=gradients, optimizer=states.step),
    }
    if setup.training.eval_batch:
        found["evaluation"] = _evaluation(setup, states, resting)
    return found


def bare_save(setup: Setup) -> Parts:
    """FSDP 1's state_dict() without offload_to_cpu: each rank copies the whole model beside its own shards."""
    states = states_of(setup)
    whole = base_weights(setup, setup.master if setup.full else setup.loaded)[0]
    return _add({}, weights=states.weights, optimizer=states.optimizer, buffers=whole)


def _add(parts: Parts, **more: float) -> Parts:
    return {name: parts.get(name, 0) + more.get(name, 0) for name in PARTS}


def _load(setup: Setup, states: States) -> Parts:
    deepspeed = setup.training.deepspeed
    if setup.training.strategy == "zero3" and deepspeed and not deepspeed.zero_init:  # moved whole, then partitioned
        return _add({}, weights=base_weights(setup, setup.weight)[0])
    return _add({}, weights=states.weights, buffers=states.gathered)


def _passes(setup: Setup, states: States, resting: Parts) -> Iterator[Parts]:
    """The forward pass's peak, then each moment at which the backward pass may have its own."""
    shape, training = setup.shape, setup.training
    layer, output = activations.layer(setup), activations.output_layer(setup)
    hidden = setup.tokens * shape.hidden * setup.stream
    trained = shape.per_layer if setup.full else sum(step.trained for step in layer)
    per_layer = hidden if training.gradient_checkpointing else _saved(layer)
    base = _add(resting, activations=activations.shared(setup))
    gradient = states.gradient
    if training.gradient_accumulation > 1:  # the last micro batch's gradients are there already
        base, gradient = _add(base, gradients=setup.trainable * gradient), 0

    turn = _add(base, activations=shape.layers * per_layer, buffers=states.gathered)
    forward, backward = activations.logits(setup)
    # Autocast keeps its copies of trained weights until the forward pass ends.
    copies = (setup.weight if setup.full else setup.adapter) > setup.compute and setup.autocast
    cached = (
        sum(step.trained for step in layer) * shape.layers * setup.compute * copies * training.gradient_checkpointing
    )
    yield _add(turn, activations=_saved(output) + hidden, logits=forward, buffers=cached)
    yield _add(turn, activations=_saved(output), logits=backward)
    yield from _backward(turn, output, states.whole_gradient or setup.master)

    # Sharded or tied, the output layer's gradient stays whole until the embedding has its own.
    waiting = states.whole_gradient or (setup.master if shape.tied else gradient)
    base = _add(base, gradients=shape.embedding * setup.full * waiting)
    # FSDP 1's hook on a frozen layer holds the input of a reentrant checkpoint, and its gradient, until the pass ends.
    hooked = training.strategy == "fsdp" and training.fsdp.version == 1 and not setup.full
    retained = 2 * hidden * (hooked and training.gradient_checkpointing and setup.reentrant)
    # An fp32 input is itself what the first norm saves.
    own_input = training.gradient_checkpointing and setup.stream < 4 and shape.norm != "layer"
    for done, gathered in (
        (0, max(states.gathered, states.gathered_in_layer)),
        (shape.layers - 1, states.gathered_in_layer),
    ):
        left = (shape.layers - 1 - done) * per_layer + done * retained + hidden * (1 + own_input)
        start = _add(base, activations=left, gradients=done * trained * gradient, buffers=gathered)
        yield from _backward(start, layer, states.whole_gradient or gradient, training.gradient_checkpointing)

    # The embedding's gradient comes last, and is made apart before it is added to another.
    end = _add(base, gradients=shape.layers * trained * gradient, activations=hidden + shape.layers * retained)
    made = shape.embedding * setup.full * (states.whole_gradient or setup.master) * (1 + shape.tied)
    yield _add(end, gradients=made, buffers=shape.outside_layers * states.whole_gradient)


def _saved(steps: list[Step]) -> float:
    return sum(step.saved for step in steps)


def _backward(start: Parts, steps: list[Step], gradient: float, recomputed: bool = False) -> Iterator[Parts]:
    """Walk back through the steps: what they saved is freed, and gradients appear."""
    saved, trained, moments = _saved(steps), 0, []
    for step in reversed(steps):
        trained += step.trained
        moments += [(saved + step.working, trained * gradient), (saved + step.passing * recomputed, 0)]
        saved -= step.saved
    held, gradients = max(moments, key=sum)
    yield _add(start, activations=held, gradients=gradients)


def _evaluation(setup: Setup, states: States, resting: Parts) -> Parts:
    """Nothing is saved, but the batch may be larger."""
    batch = (setup.training.eval_batch or 1) * (2 if setup.training.objective in PAIRED else 1)
    setup = setup._replace(sequences=batch)
    widest = max(step.passing for step in activations.layer(setup)) * 3  # its input, a temporary and its result
    resting = _add(resting, buffers=states.gathered, activations=activations.shared(setup))
    return max(_add(resting, activations=widest), _add(resting, logits=activations.logits(setup)[0]), key=total)
