"""What the Trainer writes, and how often [transformers trainer.py _save_checkpoint, trainer_callback.py]."""

import math
from typing import NamedTuple

from preflight.core.text import size
from preflight.facts.training import Training
from preflight.facts.workload import Workload
from preflight.memory.setup import FP32, HALF, Setup, setup_of
from preflight.memory.states import optimizer_bytes

SAVE_STEPS, EPOCHS = 500, 3  # the Trainer's defaults
ENDLESS = 3  # with no limit and a run of unknown length, room for fewer checkpoints than this is a risk
HIGHEST_REACHED = 5  # a higher save_total_limit is a safeguard, which a run of unknown length may never reach


class SaveSizes(NamedTuple):
    """The bytes of one save."""

    least: int  # the weights alone, in 16 bits
    final: int  # what save_model writes
    checkpoint: int


def sizes_of(workload: Workload) -> SaveSizes:
    setup = setup_of(workload)
    return SaveSizes(
        least=HALF * setup.trainable,
        final=setup.master * setup.trainable,
        checkpoint=int(_bytes_per_parameter(setup) * setup.trainable),
    )


def peak(sizes: SaveSizes, training: Training, earlier: tuple[int, ...]) -> tuple[int, str]:
    """Give the most that the run adds to the folder at any moment, and why."""
    each, limit, written = sizes.checkpoint, training.save_total_limit, _number_written(training)
    takes = f"A checkpoint takes about {size(each)}"
    if written == 0:
        return sizes.final, f"The model takes about {size(sizes.final)}."
    if limit and written is None and limit > HIGHEST_REACHED:
        return ENDLESS * each, f"{takes}, and up to {limit} are kept; how many the run writes is not known."
    if limit and (written is None or written > limit):
        at_once = _number_at_once(training, limit, written)
        why = f"{takes}, and {at_once} are there at once: the oldest goes only after a new one is written."
        return max(at_once * each - sum(earlier), each), why  # those of an earlier run are deleted in their turn
    if written:
        return written * each + sizes.final, f"{takes}, and the run writes {written} and the final model."
    if not training.uses_trainer and "saves_checkpoints" not in training.sources:
        return sizes.final, f"The model alone takes about {size(sizes.final)}; how often the script saves is not seen."
    return ENDLESS * each, f"{takes}, and none is ever deleted; how many the run writes is not known."


def _bytes_per_parameter(setup: Setup) -> float:
    """Count what a checkpoint holds for each trained parameter."""
    training, weights = setup.training, setup.master
    if training.save_only_model:
        return weights
    if setup.zero:
        masters_and_states = FP32 + optimizer_bytes(setup, FP32)
        if training.strategy != "zero3":  # DeepSpeed keeps its own copy of the 16-bit model too
            return 2 * weights + masters_and_states
        if setup.zero_setting("stage3_gather_16bit_weights_on_model_save") in (True, "auto"):
            return weights + masters_and_states
        return masters_and_states
    states = optimizer_bytes(setup, weights)
    if training.strategy == "fsdp" and training.fsdp.state_dict_type == "full":  # accelerate keeps a copy too
        return 2 * weights + states
    return weights + states


def _number_written(training: Training) -> int | None:
    """Count the checkpoints that the whole run writes. None where the size of the data decides."""
    if not training.saves_checkpoints:
        return 0
    strategy = training.arguments.get("save_strategy", "steps")
    steps = _positive(training, "max_steps")
    every = _positive(training, "save_steps") or SAVE_STEPS
    if strategy == "epoch" and not steps:
        return math.ceil(_positive(training, "num_train_epochs") or EPOCHS)
    if strategy == "steps" and every < 1:  # it is a share of the run
        return math.ceil(round(1 / every, 6))
    if strategy == "steps" and steps:
        return math.ceil(round(steps / every, 6))
    return None


def _number_at_once(training: Training, limit: int, written: int | None) -> int:
    """Count the checkpoints that are there just before the oldest is deleted."""
    kept = limit
    if training.arguments.get("load_best_model_at_end") is True:  # the best one, and the last
        kept = max(limit, 2)
    if written is None:
        return kept + 1
    return min(kept + 1, written)


def _positive(training: Training, name: str) -> float:
    """Read one of the Trainer's arguments: 0 unless it is a sane positive number."""
    value = training.arguments.get(name)
    if isinstance(value, int | float) and 1e-9 < value < 1e15:
        return value
    return 0
