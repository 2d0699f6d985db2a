"""The precision, strategy and accumulation that Lightning's Trainer or Fabric is given [2.x: fabric/connector.py]."""

from typing import Any

from preflight.job import vocabulary
from preflight.job.script.evidence import ScriptEvidence
from preflight.job.script.flow import LibraryCall
from preflight.job.script.values import is_scalar, short_name

LIGHTNING = {"lightning", "pytorch_lightning", "lightning_fabric"}


def read_lightning(evidence: ScriptEvidence) -> None:
    calls = [call for call in evidence.named("Trainer", "Fabric") if call.library in LIGHTNING]
    if len(calls) != 1:
        return
    [call] = calls
    precision = call.get("precision")
    if precision is not None:
        evidence.take("precision", call, precision, vocabulary.dtype)
        # Its words are its own, as in bf16-mixed, so a fix can't use ours.
        evidence.values["precision"] = evidence.values["precision"]._replace(spelling=None)
    if "accumulate_grad_batches" in call.keywords:
        steps = call.keywords["accumulate_grad_batches"]
        evidence.take("gradient_accumulation", call, steps, vocabulary.positive, key="accumulate_grad_batches")
    _read_strategy(evidence, call, call.get("strategy"))


def _read_strategy(evidence: ScriptEvidence, call: LibraryCall, strategy: Any) -> None:
    """Lightning shards with settings of its own, which the estimate doesn't follow."""
    name = str(strategy) if is_scalar(strategy) else short_name(strategy)
    if name.lower().startswith("ddp"):
        evidence.take("strategy", call, "ddp")
    elif name.lower().startswith(("fsdp", "deepspeed", "modelparallel")):
        evidence.take("unmodelled", call, f"Lightning's {name}", lambda feature: (feature,))
