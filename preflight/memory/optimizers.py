"""What each optimizer keeps for a parameter."""

from typing import NamedTuple

from preflight.facts.workload import Workload
from preflight.knowledge import versions

# How many states an optimizer keeps for a parameter, by the first of these that is in its name.
STATES = {"ademamix": 3, "adam": 2, "lamb": 2, "lion": 1, "rmsprop": 1, "adagrad": 1}
UNUSUAL = ("galore", "apollo", "grok", "mini", "badam")  # with one of these in its name, that count doesn't hold


class Optimizer(NamedTuple):
    copies: int = 0  # states in the parameter's own dtype
    fixed: float = 0  # bytes of state, whatever that dtype
    scratch: int = 0  # copies of all the parameters, during a step
    scratch_each: int = 0  # copies of one tensor at a time, during a step
    upcasts: bool = False  # it makes fp32 copies of a 16-bit tensor and its gradient
    paged: bool = False  # its states are CUDA's managed memory, which gives way to the host
    known: bool = True


def name_of(workload: Workload) -> str:
    """Name the optimizer as transformers does. One in DeepSpeed's config is its own, fused."""
    training = workload.training
    if training.deepspeed:
        section = training.deepspeed.config.get("optimizer")
        if isinstance(section, dict):
            return f"{section.get('type', 'adam')}_fused".lower()
    if training.optimizer:
        return training.optimizer.lower()
    if not training.uses_trainer and not workload.described:
        return "adamw_torch"
    if versions.TRAINER_FUSES_ADAMW.holds_for(workload) and versions.TRAINER_MAY_FUSE_ADAMW.holds_for(workload):
        return "adamw_torch_fused"
    if versions.TRAINER_USES_TORCH_ADAMW.holds_for(workload):
        return "adamw_torch"
    return "adamw_hf"


def optimizer_of(workload: Workload) -> Optimizer:
    """Describe the job's optimizer. One that is not known is taken to keep as much as Adam."""
    name = name_of(workload)
    if name == "sgd":
        return Optimizer()
    if name == "adafactor":  # its states are a row and a column of each matrix
        return Optimizer(scratch_each=2, upcasts=True)
    states = _number_of_states(name)
    if states is None:
        return Optimizer(copies=2, known=False)
    paged = "paged" in name
    for bits in (4, 8, 32):
        if f"{bits}bit" in name:
            return Optimizer(fixed=states * bits / 8, paged=paged)
    steps_in_place = "fused" in name or "bnb" in name or paged
    if steps_in_place:
        return Optimizer(copies=states, paged=paged)
    steps_all_at_once = name == "adamw_torch" and versions.ADAMW_IS_FOREACH.holds_for(workload) and not workload.on_cpu
    if not steps_all_at_once:
        return Optimizer(copies=states, scratch_each=2)
    if versions.FOREACH_ADAMW_NEEDS_ONE_COPY.holds_for(workload):
        return Optimizer(copies=2, scratch=1)
    return Optimizer(copies=2, scratch=2)


def _number_of_states(name: str) -> int | None:
    if any(word in name for word in UNUSUAL):
        return None
    for kind, states in STATES.items():
        if kind in name:
            return states
    return None
