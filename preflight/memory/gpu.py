"""What one GPU holds at the peak of each phase of a job."""

from collections.abc import Iterator

from preflight.memory import activations
from preflight.memory.activations import Step
from preflight.memory.setup import PAIRED, Setup
from preflight.memory.states import States, base_weights, states_of
from preflight.memory.versions import since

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
    base = _add(resting, activations=activations.shared(setup))
    if setup.training.gradient_accumulation > 1 or not since(setup.workload, "zero_grad frees"):
        base = _add(base, gradients=setup.trainable * states.gradient)  # the last ones are still there
        states = states._replace(gradient=0)
    layer = activations.layer(setup)
    yield from _at_the_loss(setup, states, base, layer)
    yield from _through_the_layers(setup, states, base, layer)


def _at_the_loss(setup: Setup, states: States, base: Parts, layer: list[Step]) -> Iterator[Parts]:
    layers, output = setup.shape.layers, activations.output_layer(setup)
    turn = _add(base, activations=layers * _left_by(setup, layer), buffers=states.gathered)
    # Autocast keeps its copies of trained weights until the forward pass ends, even where no layer saves them.
    copied = setup.autocast and (setup.weight if setup.full else setup.adapter) > setup.compute
    cached = layers * _trained(setup, layer) * setup.compute * (copied and setup.training.gradient_checkpointing)
    forward, backward = activations.logits(setup)
    yield _add(turn, activations=_saved(output) + setup.hidden_states, logits=forward, buffers=cached)
    yield _add(turn, activations=_saved(output), logits=backward)
    yield _backward(turn, output, states.whole_gradient or setup.master)


def _through_the_layers(setup: Setup, states: States, base: Parts, layer: list[Step]) -> Iterator[Parts]:
    """Memory changes by the same amount with each layer, so the peak is in the first, in the last, or after them."""
    shape, training, hidden = setup.shape, setup.training, setup.hidden_states
    recomputed, embedding = training.gradient_checkpointing, shape.embedding * setup.full
    # Sharded or tied, the output layer's gradient stays whole until the embedding has its own.
    base = _add(
        base, gradients=embedding * (states.whole_gradient or (setup.master if shape.tied else states.gradient))
    )
    gradients = _trained(setup, layer) * states.gradient
    # FSDP 1's hook on a frozen layer holds the input of a reentrant checkpoint, and its gradient, until the pass ends.
    hooked = training.strategy == "fsdp" and training.fsdp.version == 1 and not setup.full
    retained = 2 * hidden * (hooked and recomputed and setup.reenters_fsdp)
    # The gradient from above, and the checkpoint unless that is itself what the first norm saves.
    passed_in = hidden * (1 + (recomputed and setup.stream < 4 and shape.norm != "layer"))
    for done in (0, shape.layers - 1):
        left = (shape.layers - 1 - done) * _left_by(setup, layer) + done * retained + passed_in
        gathered = max(states.gathered * (done == 0), states.gathered_in_layer)
        start = _add(base, activations=left, gradients=done * gradients, buffers=gathered)
        yield _backward(start, layer, states.whole_gradient or states.gradient, recomputed)
    # The embedding's gradient is made apart, and then added to the one that it is tied to.
    end = _add(base, gradients=shape.layers * gradients, activations=hidden + shape.layers * retained)
    made = embedding * (states.whole_gradient or setup.master) * (1 + shape.tied)
    yield _add(end, gradients=made, buffers=shape.outside_layers * states.whole_gradient)


def _left_by(setup: Setup, layer: list[Step]) -> float:
    return setup.hidden_states if setup.training.gradient_checkpointing else _saved(layer)


def _trained(setup: Setup, layer: list[Step]) -> int:
    return setup.shape.per_layer if setup.full else sum(step.trained for step in layer)


def _saved(steps: list[Step]) -> float:
    return sum(step.saved for step in steps)


def _backward(start: Parts, steps: list[Step], gradient: float, recomputed: bool = False) -> Parts:
    """The peak of a walk back through the steps, in which what they saved is freed and gradients appear."""
    saved, trained, moments = _saved(steps), 0, []
    for step in reversed(steps):
        trained += step.trained
        moments += [(saved + step.working, trained * gradient), (saved + step.passing * recomputed, 0)]
        saved -= step.saved
    held, gradients = max(moments, key=sum)
    return _add(start, activations=held, gradients=gradients)


def _evaluation(setup: Setup, states: States, resting: Parts) -> Parts:
    """Nothing is saved, but the batch may be larger."""
    batch = (setup.training.eval_batch or 1) * (2 if setup.training.objective in PAIRED else 1)
    setup = setup._replace(sequences=batch)
    widest = max(step.passing for step in activations.layer(setup)) * 3  # its input, a temporary and its result
    resting = _add(resting, buffers=states.gathered, activations=activations.shared(setup))
    return max(_add(resting, activations=widest), _add(resting, logits=activations.logits(setup)[0]), key=total)
