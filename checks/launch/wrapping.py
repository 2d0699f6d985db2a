"""launch: FSDP and DDP can wrap the model as they are told to."""

from collections.abc import Iterator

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
    if training.certain("model") and (script.stock_model if script else training.uses_trainer):
        own = next((name for name in code.layers if "Decoder" in name), code.layers[-1] if code.layers else "CLASS")
        yield warned(
            f"FSDP is to wrap {shorten(listing(code.absent_layers, 2), 40)}, which the model lacks",
            cause='After the load, each rank would stop with "Could not find the transformer layer class to wrap".',
            fix=f"Set transformer_layer_cls_to_wrap to the model's own layer:\n  {own}",
            data={"absent": list(code.absent_layers), "layers": list(code.layers)},
        )


@check("launch")
def adapters_are_marked_once(
    job: Job | None, code: TransformersCode | None, training: Training | None, script: Script | None
) -> Iterator[Finding]:
    """The Trainer has DDP look for unused parameters in any model but a PreTrainedModel [Trainer._wrap_model]."""
    if not (job and job.distributed and code and code.reentrant and training and script):
        return
    if not (script.trainer or "").startswith("transformers.") or script.tunes_ddp or script.unread:
        return
    finds, given = training.arguments.get("ddp_find_unused_parameters"), training.arguments
    sure = all(map(training.certain, ("tuning", "strategy", "gradient_checkpointing")))
    if sure and finds is not False and not given.get("gradient_checkpointing_kwargs") and not training.deepspeed:
        yield warned(
            "LoRA with gradient checkpointing would break DDP",
            cause="DDP looks for unused parameters, and this transformers' reentrant checkpointing hides the adapter's "
            'from it. The first step would end in "Expected to mark a variable ready only once".',
            fix="Give the Trainer:\n  --ddp_find_unused_parameters False",
        )
