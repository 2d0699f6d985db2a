"""The reading of a job in which what saves memory, but was only guessed, doesn't happen."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from preflight.facts.workload import Workload


class Saving(NamedTuple):
    """A setting that can save memory."""

    words: str  # "{}" stands for its value
    without: dict[str, Any]  # the fields of `Training` if it isn't used


SAVINGS = {
    "tuning": Saving("{} tuning", {"tuning": "full"}),
    "strategy": Saving("{} sharding", {"strategy": "ddp", "deepspeed": None, "offload": "none"}),
    "offload": Saving("offload", {"offload": "none"}),
    "weights_dtype": Saving("{} weights", {"weights_dtype": None}),
    "optimizer": Saving("the optimizer {}", {"optimizer": None}),
    "gradient_checkpointing": Saving("gradient checkpointing", {"gradient_checkpointing": False}),
    "attention": Saving("{} attention", {"attention": None}),
    "fused_loss": Saving("a fused loss", {"fused_loss": False}),
    "device_map": Saving("a device_map", {"device_map": None}),
    "low_cpu_mem_usage": Saving("low_cpu_mem_usage", {"low_cpu_mem_usage": False}),
}


def without(workload: Workload, fields: Iterable[str]) -> Workload:
    """Undo these savings."""
    changes: dict[str, Any] = {}
    for field in fields:
        changes |= SAVINGS[field].without
    return workload.with_training(**changes)


def deciding_guesses(workload: Workload, excess: Callable[[Workload], int]) -> list[str]:
    """List the guessed savings that the job needs in order to fit. `excess` is a reading's need, less its room."""
    as_read = excess(workload)
    guessed = [field for field in SAVINGS if _is_our_guess(workload, field)]
    alone = {field: excess(without(workload, [field])) for field in guessed}
    decisive = [field for field in guessed if alone[field] > 0]
    if decisive:
        return decisive
    helpful = [field for field in guessed if alone[field] > as_read]
    if helpful and excess(without(workload, helpful)) > 0:
        return helpful
    return []


def _is_our_guess(workload: Workload, field: str) -> bool:
    """Tell whether only we say so. What the user's flag or file asks for is believed, even if not seen to be used."""
    source = workload.training.sources.get(field)
    return source is not None and source.kind == "guess" and not source.asked
