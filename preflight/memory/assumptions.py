"""What an estimate rests on, in words."""

from collections.abc import Iterator

from preflight.core.edits import option_name
from preflight.core.text import listing, size
from preflight.facts.workload import Workload
from preflight.memory import host
from preflight.memory.estimate import ONE_PASS
from preflight.memory.optimizers import name_of
from preflight.memory.setup import Setup, loaded_dtype, setup_of

TUNINGS = {"full": "a full finetune", "lora": "LoRA", "qlora": "QLoRA"}


def guesses(workload: Workload) -> dict[str, str]:
    """Describe what was taken without being seen, by field of `Training`."""
    training = workload.training
    taken = {"tuning": TUNINGS[training.tuning]}
    if workload.world > 1:
        taken["strategy"] = training.strategy.upper()
    taken["weights_dtype"] = f"{loaded_dtype(workload)} weights"
    if not training.arguments_complete:
        taken["optimizer"] = name_of(workload)
    taken["micro_batch"] = f"a micro batch of {training.micro_batch}"
    taken["seq_len"] = f"{setup_of(workload).length} tokens"
    return {field: description for field, description in taken.items() if not training.certain(field)}


def assumptions(workload: Workload) -> Iterator[str]:
    """Yield a sentence for each thing that the estimate takes for granted."""
    setup = setup_of(workload)
    yield from _about_what_was_not_seen(setup)
    yield from _about_what_is_not_modelled(setup)


def _about_what_was_not_seen(setup: Setup) -> Iterator[str]:
    workload, training = setup.workload, setup.training
    guessed = [f"{description} ({option_name(field)})" for field, description in guesses(workload).items()]
    if guessed:
        yield f"Not seen, so assumed: {listing(guessed)}."
    plain_load = host.loading(setup_of(workload._replace(described=False)))
    if plain_load > host.loading(setup):
        yield f"Loading is taken to be lean. If every rank loads into RAM, it takes {size(plain_load)}."
    if training.is_observed("seq_len"):
        yield f"The longest batch of the smoke run had {training.seq_len} tokens in a row."
    elif training.seq_len and not training.packed:
        yield f"Every sequence is taken to reach the limit of {training.seq_len} tokens."
    absent = [name for name in ("transformers", "torch") if workload.installed(name) is None]
    if absent:
        yield f"No version was seen, so taken to be current: {listing(absent)}."


def _about_what_is_not_modelled(setup: Setup) -> Iterator[str]:
    workload, training = setup.workload, setup.training
    if not setup.shape.modelled:
        reason = "The architecture is not modelled"
        if workload.model.origin == "size":
            reason = "Only the model's size is known"
        yield f"{reason}: its activations are a Llama's, and may be twice that."
    if training.objective not in ONE_PASS:
        objective = training.objective
        if setup.second_model:
            objective += ", with a second, frozen model"
        yield f"The objective is {objective}: its activations may be twice these."
    if training.unmodelled:
        yield f"Not modelled: {listing(training.unmodelled)}."
    if setup.optimizer.paged:
        yield "A paged optimizer's states give way to the host, and are not counted."
    if not setup.optimizer.known:
        yield f"The optimizer {name_of(workload)} is taken to keep as much as Adam."
    if setup.zero:
        yield "ZeRO's buffers are counted from DeepSpeed's source, and were not measured on a GPU."
