"""ZeRO's settings, against the way in which the job loads, optimizes and saves its model."""

from collections.abc import Iterator

from preflight.core.findings import Finding, flagged, warned
from preflight.core.plugins import check
from preflight.core.text import dotted
from preflight.facts.model import Model
from preflight.facts.python import PythonEnv
from preflight.facts.script import Script
from preflight.facts.training import Training

PREFETCH, GATHER = "stage3_prefetch_bucket_size", "stage3_gather_16bit_weights_on_model_save"
FORCE = "zero_force_ds_cpu_optimizer"
# DeepSpeed [runtime/engine.py, requirements.txt]
FORCES_ITS_OPTIMIZER = (0, 8, 3)
WHOLE_NUMBERS = (0, 15, 0)
# transformers [modeling_utils.py, integrations/deepspeed.py, trainer.py] and accelerate [accelerator.py]
LOW_MEMORY_IS_ALLOWED = (4, 51)
GATHERS_ADAPTERS = (5, 0)
ROUNDS_THE_BUCKET = {"transformers": (4, 45), "accelerate": (0, 31)}
SWAPS_THE_OPTIMIZER = {"transformers": (4, 30), "accelerate": (0, 18)}
NEWEST = (999,)  # stands for a version that was not seen


@check("deepspeed-config")
def zero3_can_load(training: Training | None, script: Script | None, python: PythonEnv | None) -> Iterator[Finding]:
    if not (training and training.deepspeed and training.deepspeed.zero_init and script) or script.early_load:
        return
    strict = _version(python, "transformers") < LOW_MEMORY_IS_ALLOWED
    for name, on in (("device_map", training.device_map), ("low_cpu_mem_usage", training.low_cpu_mem_usage and strict)):
        if on and training.certain(name) and training.certain("deepspeed"):
            yield warned(
                f"ZeRO-3 can't load a model with {name}",
                cause='Loading would stop with "DeepSpeed Zero-3 is not compatible with" that argument.',
                fix=f"ZeRO-3 places the weights itself. At {training.sources[name].where}, remove:\n  {name}=...",
            )
            return


@check("deepspeed-config")
def offload_has_its_optimizer(
    training: Training | None, script: Script | None, python: PythonEnv | None
) -> Iterator[Finding]:
    used = training and training.deepspeed
    if not training or not used or not script or used.get(FORCE) is False or "optimizer" in used.config:
        return
    if not used.reader or used.get("zero_optimization.offload_optimizer.device") not in ("cpu", "nvme"):
        return
    filler = _filler(training)
    unswapped = _version(python, filler) < SWAPS_THE_OPTIMIZER[filler] and "deepspeed" not in script.imports
    foreign = script.own_optimizer if used.reader == "deepspeed" else unswapped
    if foreign and _version(python, "deepspeed") >= FORCES_ITS_OPTIMIZER:
        upgrade = f", or upgrade {filler} to {dotted(SWAPS_THE_OPTIMIZER[filler])}" * (used.reader != "deepspeed")
        yield warned(
            "ZeRO-Offload gets an optimizer that is not its own",
            cause='After the load, DeepSpeed would stop with "You are using ZeRO-Offload with a client provided '
            'optimizer".',
            fix=f'Allow it in DeepSpeed\'s JSON, at some cost in speed{upgrade}:\n  "{FORCE}": false',
        )


@check("deepspeed-config")
def prefetch_is_whole(training: Training | None, model: Model | None, python: PythonEnv | None) -> Iterator[Finding]:
    used = training and training.deepspeed
    if not training or not used or not WHOLE_NUMBERS <= _version(python, "deepspeed") < NEWEST:
        return
    value, filler, why = used.get(f"zero_optimization.{PREFETCH}"), _filler(training), ""
    hidden = model.config.get("hidden_size") if model else None
    unrounded = used.reader in ("trainer", "accelerate") and _version(python, filler) < ROUNDS_THE_BUCKET[filler]
    if value == "auto" and unrounded and isinstance(hidden, int) and 0 < hidden < 2**20:
        value = 0.9 * hidden * hidden
        why = f'{filler} before {dotted(ROUNDS_THE_BUCKET[filler])} makes "auto" that. '
    if isinstance(value, float) and 0 < value < 2**53 and not value.is_integer():
        yield flagged(
            f"{PREFETCH} would be {value:.1f}",
            certain=training.certain("deepspeed") and (not why or training.certain("model")),
            cause=f"{why}From {dotted(WHOLE_NUMBERS)} DeepSpeed takes only whole numbers: each rank would stop with a "
            "ValidationError.",
            fix=f'Under zero_optimization, write:\n  "{PREFETCH}": {int(value)}',
        )


@check("checkpoint-save")
def adapter_is_gathered(
    training: Training | None, script: Script | None, python: PythonEnv | None
) -> Iterator[Finding]:
    used = training and training.deepspeed
    if not training or not used or used.strategy != "zero3" or training.tuning == "full" or not training.uses_trainer:
        return
    keys = (GATHER, "stage3_gather_fp16_weights_on_model_save", "gather_16bit_weights_on_model_save")
    gathers = any(used.get(f"zero_optimization.{key}") for key in keys)
    own_way = bool(script and "deepspeed" in script.imports)  # such a script gathers the adapter itself
    sure = training.certain("deepspeed") and training.certain("tuning") and bool(used.reader)
    if sure and not gathers and not own_way and (4, 30) <= _version(python, "transformers") < GATHERS_ADAPTERS:
        flag = "--zero3_save_16bit_model true  (to accelerate launch)"
        yield warned(
            "ZeRO-3 would save an empty adapter",
            cause="The Trainer writes an adapter with no weights, beside DeepSpeed's own shards, unless they are "
            "gathered. transformers 5 does that by itself.",
            fix=f'Under zero_optimization, set:\n  "{GATHER}": true' if used.path else f"Gather them:\n  {flag}",
        )


def _filler(training: Training) -> str:
    """The library that completes DeepSpeed's config."""
    return "transformers" if training.uses_trainer else "accelerate"


def _version(python: PythonEnv | None, package: str) -> tuple[int, ...]:
    return (python and not python.may_change and python.version(package)) or NEWEST
