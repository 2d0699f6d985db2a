"""What an estimate rests on, in words."""

from collections.abc import Iterator
from dataclasses import replace

from preflight.core.text import listing, size
from preflight.facts.workload import Workload
from preflight.memory import host
from preflight.memory.optimizers import name_of
from preflight.memory.setup import loaded_dtype, setup_of

TUNINGS = {"full": "a full finetune", "lora": "LoRA", "qlora": "QLoRA"}


def guesses(workload: Workload) -> dict[str, str]:
    """What was taken without being seen, by the option that would settle it."""
    training, setup = workload.training, setup_of(workload)
    taken = {
        "tuning": TUNINGS[training.tuning],
        "strategy": training.strategy.upper() if workload.world > 1 else "",
        "weights_dtype": f"{loaded_dtype(workload)} weights",
        "optimizer": "" if training.arguments_complete else name_of(workload),
        "micro_batch": f"a micro batch of {training.micro_batch}",
        "seq_len": f"{setup.length} tokens",
    }
    return {
        "--" + name.replace("_", "-"): words for name, words in taken.items() if words and not training.certain(name)
    }


def assumptions(workload: Workload) -> Iterator[str]:
    training, shape, setup = workload.training, workload.shape, setup_of(workload)
    if guessed := guesses(workload):
        yield f"Not seen, so assumed: {listing(f'{words} ({option})' for option, words in guessed.items())}."
    plain_load = host.loading(setup_of(replace(workload, described=False)))
    if plain_load > host.loading(setup):
        yield f"Loading is taken to be lean. If every rank loads into RAM, it takes {size(plain_load)}."
    if training.seq_len and not training.packed:
        yield f"Every sequence is taken to reach the limit of {training.seq_len} tokens."
    if absent := [name for name in ("transformers", "torch") if getattr(workload, name) is None]:
        yield f"No version was seen, so taken to be current: {listing(absent)}."
    if not shape.modelled:
        kind = (
            "Only the model's size is known" if workload.model.origin == "size" else "The architecture is not modelled"
        )
        yield f"{kind}: its activations are a Llama's, and may be twice that."
    if training.objective != "sft":
        second = ", with a second, frozen model" * setup.second_model
        yield f"The objective is {training.objective}{second}: its activations may be twice these."
    if training.unmodelled:
        yield f"Not modelled: {listing(training.unmodelled)}."
    if setup.optimizer.paged:
        yield "A paged optimizer's states give way to the host, and are not counted."
    if not setup.optimizer.known:
        yield f"The optimizer {name_of(workload)} is taken to keep as much as Adam."
    if setup.zero:
        yield "ZeRO's buffers are counted from DeepSpeed's source, and were not measured on a GPU."
