"""Which estimates a feature that isn't modelled makes wrong. The others still hold."""

from typing import Literal

from preflight.facts.training import Training

Estimate = Literal["gpu", "load", "train", "save"]  # the last three are the host's

# These change only what a GPU holds besides its weights and states, or add to it.
BESIDE_THE_STATES = ("sequence parallelism", "vLLM", "a second model")
ACTIVATIONS_ON_THE_HOST = ("activation offloading", "offloaded checkpoints")
# These keep the whole model, but may keep fewer gradients and optimizer states, or keep them elsewhere.
OTHER_STATES = (
    "frozen layers",
    "a low-memory optimizer",
    "another optimizer than AdamW",
    "an optimizer in the backward pass",
    "another tuning method than LoRA",
    "a run without training",
    "replicated shards",
)
# At best, these divide the states among all ranks.
DIVIDING = ("tensor parallelism", "pipeline parallelism", "expert parallelism")
# These may put any amount on a GPU, but leave the host alone.
ON_THE_GPUS = ("a model split across GPUs", "fp8")


def affecting(training: Training, estimate: Estimate) -> list[str]:
    """List the job's features that make this estimate wrong."""
    return [feature for feature in training.unmodelled if estimate in _affected_by(feature, training)]


def has_gpu_floor(training: Training) -> bool:
    """Tell whether the favourable reading is still the least that a GPU can need."""
    bounded = (*BESIDE_THE_STATES, *ACTIVATIONS_ON_THE_HOST, *OTHER_STATES, *DIVIDING)
    return all(feature in bounded for feature in training.unmodelled)


def uses(training: Training, features: tuple[str, ...]) -> bool:
    """Tell whether the job has any of these features."""
    return any(feature in features for feature in training.unmodelled)


def _affected_by(feature: str, training: Training) -> list[Estimate]:
    """List the estimates that a feature makes wrong: all, for one that no list names, such as Ray or a plugin's own."""
    if feature in BESIDE_THE_STATES or feature in ON_THE_GPUS:
        return ["gpu"]
    if feature in ACTIVATIONS_ON_THE_HOST:
        return ["gpu", "train"]
    if feature not in OTHER_STATES:
        return ["gpu", "load", "train", "save"]
    affected: list[Estimate] = ["gpu"]
    if training.offload != "none":
        affected.append("train")
    if training.strategy == "fsdp" and training.fsdp.state_dict_type == "full":  # it gathers the states too
        affected.append("save")
    return affected
