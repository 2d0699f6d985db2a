"""launch: FSDP and DDP can wrap the model as they are told to."""

from collections.abc import Iterator

from preflight.core.edits import TrainerArgument
from preflight.core.findings import Finding, warned
from preflight.core.plugins import check
from preflight.core.text import listing, shorten
from preflight.facts.job import Job
from preflight.facts.libraries import TransformersCode
from preflight.facts.script import Script
from preflight.facts.training import Training


@check("launch")
def layers_exist(code: TransformersCode | None, training: Training | None, script: Script | None) -> Iterator[Finding]:
    if not code or not code.absent_layers or not training or not training.fsdp.wrapped:
        return
    is_stock_model = script.stock_model if script else training.uses_trainer
    if training.certain("model") and is_stock_model:
        yield warned(
            f"FSDP is to wrap {shorten(listing(code.absent_layers, 2), 40)}, which the model lacks",
            cause='After the load, each rank would stop with "Could not find the transformer layer class to wrap".',
            fix=f"Set transformer_layer_cls_to_wrap to the model's own layer:\n  {_own_layer(code)}",
            data={"absent": list(code.absent_layers), "layers": list(code.layers)},
        )


@check("launch")
def adapters_are_marked_once(
    job: Job | None, code: TransformersCode | None, training: Training | None, script: Script | None
) -> Iterator[Finding]:
    """The Trainer has DDP look for unused parameters in any model but a PreTrainedModel [Trainer._wrap_model]."""
    if not job or not code or not training or not script:
        return
    if not job.distributed or not code.reentrant or training.deepspeed:
        return
    uses_plain_trainer = (script.trainer or "").startswith("transformers.")
    if not uses_plain_trainer or script.tunes_ddp or script.unread:
        return
    looks_for_unused = training.arguments.get("ddp_find_unused_parameters") is not False
    may_not_reenter = training.arguments.get("gradient_checkpointing_kwargs")
    sure = all(map(training.certain, ("tuning", "strategy", "gradient_checkpointing")))
    if sure and looks_for_unused and not may_not_reenter:
        yield warned(
            "LoRA with gradient checkpointing would break DDP",
            cause="DDP looks for unused parameters, and this transformers' reentrant checkpointing hides the adapter's "
            'from it. The first step would end in "Expected to mark a variable ready only once".',
            fix=["Give the Trainer:", TrainerArgument("ddp_find_unused_parameters", False)],
        )


def _own_layer(code: TransformersCode) -> str:
    """The class of the model's layers that FSDP should wrap."""
    for name in code.layers:
        if "Decoder" in name:
            return name
    return code.layers[-1] if code.layers else "CLASS"
