"""What the Trainer writes, and how often [transformers trainer.py _save_checkpoint, trainer_callback.py]."""

import math
from typing import NamedTuple

from preflight.facts.training import Training
from preflight.facts.workload import Workload
from preflight.memory.setup import setup_of

SAVE_STEPS, EPOCHS = 500, 3  # the Trainer's defaults


class Sizes(NamedTuple):
    least: int  # the weights alone, in 16 bits
    final: int  # what save_model writes
    checkpoint: int


def sizes_of(workload: Workload) -> Sizes:
    setup, training = setup_of(workload), workload.training
    weights = setup.master
    state = setup.optimizer.copies * (4 if setup.zero else weights) + setup.optimizer.fixed
    if training.strategy == "zero3":  # fp32 masters with the states, and the 16-bit model only if it is gathered
        gathers = setup.zero_setting("stage3_gather_16bit_weights_on_model_save") in (True, "auto")
        whole = weights * gathers + 4 + state
    elif setup.zero:  # DeepSpeed keeps its own copy of the 16-bit model too
        whole = 2 * weights + 4 + state
    elif training.strategy == "fsdp" and training.fsdp.state_dict_type == "full":  # and so does accelerate
        whole = 2 * weights + state
    else:
        whole = weights + state
    each = weights if training.save_only_model else whole
    return Sizes(2 * setup.trainable, weights * setup.trainable, int(each * setup.trainable))


def number_written(training: Training) -> int | None:
    """How many checkpoints the whole run writes; None where the size of the data decides."""
    if not training.saves_checkpoints:
        return 0
    strategy = training.arguments.get("save_strategy", "steps")
    steps, every = _positive(training, "max_steps"), _positive(training, "save_steps") or SAVE_STEPS
    if strategy == "epoch" and not steps:
        return math.ceil(_positive(training, "num_train_epochs") or EPOCHS)
    if strategy == "steps" and (steps or every < 1):  # below 1 it is a share of the run
        return math.ceil(round((1 if every < 1 else steps) / every, 6))
    return None


def _positive(training: Training, name: str) -> float:
    value = training.arguments.get(name)
    return value if isinstance(value, int | float) and 1e-9 < value < 1e15 else 0
