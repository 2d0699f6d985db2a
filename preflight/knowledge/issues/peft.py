"""Known issues of PEFT, whose metadata takes any transformers. The Trainer imports it wherever it is installed."""

from preflight.knowledge.issues.row import Install, KnownIssue

IMPORT_FAILS = KnownIssue(
    id="peft-imports-hybrid-cache",
    check="packages",
    source="PEFT, peft_model.py; transformers, __init__.py",
    confirmed=True,
    versions={"peft": ">=0.16,<0.18", "transformers": ">=5"},
    features=("peft",),
    workarounds=("HybridCache",),
    error=r"cannot import name 'HybridCache' from 'transformers'",
    fatal=True,
    summary="PEFT {peft} can't be imported with transformers {transformers}",
    cause="It imports HybridCache, which transformers dropped in 5.0.",
    fix=("Upgrade it:", Install("peft", ">=0.18.1")),
)

ISSUES = (
    IMPORT_FAILS,
    IMPORT_FAILS._replace(
        id="peft-needs-modeling-layers",
        source="PEFT, tuners/lora/model.py",
        versions={"peft": "==0.18.0", "transformers": "<4.52"},
        error=r"No module named 'transformers\.modeling_layers'",
        cause="It imports transformers.modeling_layers, which came with 4.52.",
        fix=("Take the next release:", Install("peft", "==0.18.1")),
    ),
    IMPORT_FAILS._replace(
        id="peft-needs-encoder-decoder-cache",
        versions={"peft": ">=0.14", "transformers": "<4.43"},
        workarounds=("EncoderDecoderCache",),
        error=r"cannot import name 'EncoderDecoderCache' from 'transformers'",
        cause="It imports EncoderDecoderCache, which came with transformers 4.43.",
        fix=("Take the last that does without:", Install("peft", "==0.13.2")),
    ),
    IMPORT_FAILS._replace(
        id="peft-needs-clear-device-cache",
        source="PEFT, utils/loftq_utils.py; accelerate, utils/memory.py",
        versions={"peft": ">=0.15", "accelerate": "<0.32"},
        workarounds=("clear_device_cache",),
        error=r"cannot import name 'clear_device_cache' from 'accelerate",
        summary="PEFT {peft} can't be imported with accelerate {accelerate}",
        cause="It imports clear_device_cache, which came with accelerate 0.32.",
        fix=("Take a release that does without:", Install("peft", "==0.13.2")),
    ),
    KnownIssue(
        id="peft-refuses-old-torchao",
        check="packages",
        source="PEFT, import_utils.py, is_torchao_available",
        confirmed=True,
        versions={"peft": ">=0.19,<0.22", "torchao": "<0.16"},
        features=("lora",),
        workarounds=("is_torchao_available",),
        error=r"Found an incompatible version of torchao",
        fatal=True,
        summary="PEFT {peft} adds no LoRA beside torchao {torchao}",
        cause="It raises ImportError for a torchao before 0.16, even where the job doesn't use that.",
        fix=("Take a release that only warns:", Install("peft", ">=0.22")),
    ),
)
