"""Known issues of DeepSpeed, and of the libraries that hand it its config."""

from dataclasses import replace

from preflight.core.edits import DeepSpeedKey, Edit
from preflight.knowledge import versions
from preflight.knowledge.issues.row import Found, Install, KnownIssue

# Issues that come about in several ways. Each way is a row below, which adds its own conditions.
FOREIGN_OPTIMIZER = KnownIssue(
    id="offload-with-own-optimizer",
    check="deepspeed-config",
    source="DeepSpeed, runtime/engine.py",
    confirmed=True,
    versions={"deepspeed": ">=0.8.3"},
    features=("forced_offload_optimizer", "own_optimizer"),
    error=r"You are using ZeRO-Offload with a client provided optimizer",
    fault="job",
    summary="ZeRO-Offload gets an optimizer that is not its own",
    cause='After the load, DeepSpeed would stop with "You are using ZeRO-Offload with a client provided optimizer".',
    fix=("Allow it, at some cost in speed:", DeepSpeedKey("zero_force_ds_cpu_optimizer", False)),
)
FRACTIONAL_BUCKET = KnownIssue(
    id="fractional-bucket",
    check="deepspeed-config",
    source="DeepSpeed, requirements.txt (pydantic 2) and runtime/zero/config.py",
    confirmed=True,
    versions={"deepspeed": ">=0.15"},
    features=("fractional_bucket",),
    error=r"stage3_prefetch_bucket_size\s+Input should be a valid integer",
    fatal=True,
    fault="job",
    summary="stage3_prefetch_bucket_size would be {bucket:.1f}",
    cause="From 0.15.0 DeepSpeed takes only whole numbers: each rank would stop with a ValidationError.",
    fix=(
        "Write a whole number:",
        DeepSpeedKey("zero_optimization.stage3_prefetch_bucket_size", Found("whole_bucket", default=50_000_000)),
    ),
)

ISSUES = (
    # These two are not fatal, since people often patch that one line where it is installed.
    KnownIssue(
        id="deepspeed-with-new-torch",
        check="packages",
        source="DeepSpeed, elasticity/elastic_agent.py",
        confirmed=True,
        versions={"deepspeed": "<0.14.4", "torch": ">=2.4"},
        features=("deepspeed",),
        error=r"cannot import name '(_get_socket_with_port|log)' from 'torch\.distributed\.elastic",
        summary="DeepSpeed {deepspeed} can't be imported with torch {torch}",
        cause="It imports _get_socket_with_port, which torch dropped in 2.4.",
        fix=("Upgrade it:", Install("deepspeed", ">=0.14.4")),
    ),
    KnownIssue(
        id="deepspeed-with-numpy-2",
        check="packages",
        source="DeepSpeed, autotuning/scheduler.py",
        confirmed=True,
        versions={"deepspeed": "<0.14.4", "numpy": ">=2"},
        features=("deepspeed",),
        error=r"cannot import name 'BUFSIZE' from 'numpy'",
        summary="DeepSpeed {deepspeed} can't be imported with numpy {numpy}",
        cause="It imports BUFSIZE, which numpy dropped in 2.0.",
        fix=("Upgrade it:", Install("deepspeed", ">=0.14.4")),
    ),
    KnownIssue(
        id="zero3-with-device-map",
        check="deepspeed-config",
        source="transformers, modeling_utils.py, from_pretrained",
        confirmed=True,
        features=("partitioned_load", "device_map"),
        error=r"Zero-3 is not compatible with .*`device_map`",
        fault="job",
        summary="ZeRO-3 can't load a model with device_map",
        cause='Loading would stop with "DeepSpeed Zero-3 is not compatible with" that argument.',
        fix=("ZeRO-3 places the weights itself:", Edit("device_map", None)),
    ),
    KnownIssue(
        id="zero3-with-low-cpu-mem-usage",
        check="deepspeed-config",
        source="transformers, modeling_utils.py, from_pretrained",
        confirmed=True,
        versions={"transformers": f"<{versions.LOADING_IS_ALWAYS_LEAN.since}"},
        features=("partitioned_load", "low_cpu_mem_usage"),
        error=r"Zero-3 is not compatible with `low_cpu_mem_usage",
        fault="job",
        summary="ZeRO-3 can't load a model with low_cpu_mem_usage",
        cause='Loading would stop with "DeepSpeed Zero-3 is not compatible with" that argument.',
        fix=("ZeRO-3 places the weights itself:", Edit("low_cpu_mem_usage", None)),
    ),
    FOREIGN_OPTIMIZER,
    replace(
        FOREIGN_OPTIMIZER,
        id="offload-with-old-transformers",
        source="transformers, trainer.py",
        versions={"deepspeed": ">=0.8.3", "transformers": f"<{versions.TRAINER_USES_ACCELERATE.since}"},
        features=("forced_offload_optimizer", "config_filled_by_trainer"),
        unless=("script_imports_deepspeed",),
        fix=(
            *FOREIGN_OPTIMIZER.fix,
            "Or upgrade, so that the optimizer is swapped for DeepSpeed's:",
            Install("transformers", f">={versions.TRAINER_USES_ACCELERATE.since}"),
        ),
    ),
    replace(
        FOREIGN_OPTIMIZER,
        id="offload-with-old-accelerate",
        source="accelerate, accelerator.py, _prepare_deepspeed",
        versions={"deepspeed": ">=0.8.3", "accelerate": "<0.18"},
        features=("forced_offload_optimizer", "config_filled_by_accelerate"),
        unless=("script_imports_deepspeed",),
        fix=(
            *FOREIGN_OPTIMIZER.fix,
            "Or upgrade, so that the optimizer is swapped for DeepSpeed's:",
            Install("accelerate", ">=0.18"),
        ),
    ),
    FRACTIONAL_BUCKET,
    replace(
        FRACTIONAL_BUCKET,
        id="fractional-bucket-from-transformers",
        source="transformers, integrations/deepspeed.py",
        versions={"deepspeed": ">=0.15", "transformers": "<4.45"},
        features=("fractional_auto_bucket", "config_filled_by_trainer"),
        detail='transformers before 4.45 makes "auto" that.',
    ),
    replace(
        FRACTIONAL_BUCKET,
        id="fractional-bucket-from-accelerate",
        source="accelerate, accelerator.py, _prepare_deepspeed",
        versions={"deepspeed": ">=0.15", "accelerate": "<0.31"},
        features=("fractional_auto_bucket", "config_filled_by_accelerate"),
        detail='accelerate before 0.31 makes "auto" that.',
    ),
    KnownIssue(
        id="zero3-saves-an-empty-adapter",
        check="checkpoint-save",
        source="transformers, trainer.py, save_model",
        confirmed=True,
        versions={"transformers": f">={versions.TRAINER_USES_ACCELERATE.since},<5"},
        features=("ungathered_adapter", "config_filled_by_trainer"),
        unless=("script_imports_deepspeed",),  # such a script gathers the adapter itself
        error="",
        fault="job",
        summary="ZeRO-3 would save an empty adapter",
        cause="The Trainer writes an adapter with no weights, beside DeepSpeed's own shards, unless they are gathered. "
        "transformers 5 does that by itself.",
        fix=("Gather them:", DeepSpeedKey("zero_optimization.stage3_gather_16bit_weights_on_model_save", True)),
    ),
)
