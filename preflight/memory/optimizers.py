"""What each optimizer keeps for a parameter."""

from typing import NamedTuple

from preflight.facts.workload import Workload
from preflight.memory.versions import since


class Optimizer(NamedTuple):
    copies: int = 0  # states in the parameter's own dtype
    fixed: float = 0  # bytes of state, whatever that dtype
    scratch: int = 0  # copies of all the parameters, during a step
    scratch_each: int = 0  # copies of one tensor at a time, during a step
    upcasts: bool = False  # it makes fp32 copies of a 16-bit tensor and its gradient
    paged: bool = False  # its states are CUDA's managed memory, which gives way to the host
    known: bool = True


def name_of(workload: Workload) -> str:
    """The optimizer by transformers' name. One in DeepSpeed's config is its own, fused."""
    training = workload.training
    section = training.deepspeed.config.get("optimizer") if training.deepspeed else None
    if isinstance(section, dict):
        return f"{section.get('type', 'adam')}_fused".lower()
    if training.optimizer:
        return training.optimizer.lower()
    if not training.uses_trainer and not workload.described:
        return "adamw_torch"
    if since(workload, "Trainer fuses AdamW") and since(workload, "Trainer may fuse AdamW"):
        return "adamw_torch_fused"
    return "adamw_torch" if since(workload, "Trainer uses torch's AdamW") else "adamw_hf"


def optimizer_of(workload: Workload) -> Optimizer:
    name = name_of(workload)
    if name == "sgd":
        return Optimizer()
    if name == "adafactor":  # its states are a row and a column of each matrix
        return Optimizer(scratch_each=2, upcasts=True)
    kinds = {"ademamix": 3, "adam": 2, "lamb": 2, "lion": 1, "rmsprop": 1, "adagrad": 1}
    states = next((count for kind, count in kinds.items() if kind in name), 0)
    if not states or any(word in name for word in ("galore", "apollo", "grok", "mini", "badam")):
        return Optimizer(copies=2, known=False)
    paged = "paged" in name
    for bits in (4, 8, 32):
        if f"{bits}bit" in name:
            return Optimizer(fixed=states * bits / 8, paged=paged)
    if "fused" in name or "bnb" in name or paged:
        return Optimizer(copies=states, paged=paged)
    if name == "adamw_torch" and since(workload, "AdamW is foreach") and not workload.on_cpu:
        return Optimizer(copies=2, scratch=1 if since(workload, "foreach AdamW needs one copy") else 2)
    return Optimizer(copies=states, scratch_each=2)
