"""Known issues of TRL, whose trainers extend transformers' and whose metadata seldom caps it."""

from preflight.knowledge.issues.row import Install, KnownIssue

# Most rows differ from this one only in their conditions and their words.
OUTGROWN = KnownIssue(
    id="trl-passes-tokenizer",
    check="packages",
    source="TRL, trainer/sft_trainer.py; transformers, trainer.py",
    confirmed=True,
    versions={"trl": "<0.12", "transformers": ">=5"},
    features=("sft_trainer",),
    error=r"Trainer\.__init__\(\) got an unexpected keyword argument 'tokenizer'",
    error_is_common=True,
    fatal=True,
    summary="TRL {trl} is too old for transformers {transformers}",
    cause="It hands the Trainer `tokenizer`, a keyword that transformers dropped in 5.0: a TypeError.",
    fix=("Take a transformers of its time:", Install("transformers", "==4.45.2")),
)
BACK_TO_4 = ("Take the last transformers that it serves:", Install("transformers", ">=4.57.3,<5"))
TUPLE_IS_TRUE = OUTGROWN._replace(
    id="trl-grpo-takes-absent-packages-for-present",
    source="TRL, import_utils.py; transformers, utils/import_utils.py, _is_package_available",
    versions={"trl": ">=0.15,<0.29", "transformers": ">=5.3"},
    features=("grpo_trainer",),
    workarounds=("import_utils",),
    error=r"No module named '(vllm|vllm_ascend|mergekit|llm_blender|weave)'",
    fatal=False,  # all of those packages may be installed
    cause="From 5.3 transformers' test for a package answers with a pair, which TRL takes for yes. It then imports "
    "packages that you don't need, such as mergekit or weave.",
    fix=BACK_TO_4,
)

ISSUES = (
    OUTGROWN,
    TUPLE_IS_TRUE,
    TUPLE_IS_TRUE._replace(
        id="trl-dpo-takes-absent-packages-for-present",
        versions={"trl": ">=0.23,<0.29", "transformers": ">=5.3"},
        features=("dpo_trainer",),
    ),
    OUTGROWN._replace(
        id="trl-needs-warnings-issued",
        source="TRL, trainer/dpo_trainer.py and grpo_trainer.py; transformers, modeling_utils.py",
        versions={"trl": ">=0.18,<0.27.2", "transformers": ">=5.1"},
        features=("dpo_or_grpo_trainer",),
        workarounds=("warnings_issued",),
        error=r"object has no attribute 'warnings_issued'",
        error_is_common=False,
        cause="It writes to model.warnings_issued, which transformers dropped in 5.1: an AttributeError.",
        fix=BACK_TO_4,
    ),
    OUTGROWN._replace(
        id="trl-imports-vision-2-seq",
        source="TRL, trainer/dpo_trainer.py; transformers, models/auto/modeling_auto.py",
        versions={"trl": ">=0.13,<0.23", "transformers": ">=5"},
        features=("dpo_trainer",),
        workarounds=("MODEL_FOR_VISION_2_SEQ_MAPPING_NAMES",),
        error=r"cannot import name 'MODEL_FOR_VISION_2_SEQ_MAPPING_NAMES'",
        error_is_common=False,
        cause="Its DPO trainer imports MODEL_FOR_VISION_2_SEQ_MAPPING_NAMES, which transformers dropped in 5.0.",
        fix=BACK_TO_4,
    ),
    OUTGROWN._replace(
        id="trl-sampler-takes-no-dataset",
        source="TRL, trainer/grpo_trainer.py; transformers, trainer.py, _get_dataloader",
        versions={"trl": ">=0.15,<0.17", "transformers": ">=4.52"},  # 0.17 builds its loader itself
        features=("grpo_trainer",),
        workarounds=("_get_train_sampler", "get_train_dataloader"),
        error=r"_get_train_sampler\(\) takes 1 positional argument but 2 were given",
        cause="From 4.52 the Trainer hands _get_train_sampler the data set, which GRPO's doesn't take: a TypeError.",
        fix=("Take a transformers of its time:", Install("transformers", "==4.51.3")),
    ),
    OUTGROWN._replace(
        id="trl-log-takes-no-start-time",
        source="TRL, trainer/dpo_trainer.py, log; transformers, trainer.py",
        versions={"trl": ">=0.12,<0.12.2", "transformers": ">=4.47"},
        features=("preference_trainer",),
        workarounds=("def log(",),
        error=r"log\(\) takes 2 positional arguments but 3 were given",
        cause="From 4.47 the Trainer hands log() a start time, which TRL's doesn't take: a TypeError at the first log.",
        fix=("Take a transformers of its time:", Install("transformers", "==4.46.3")),
    ),
    OUTGROWN._replace(
        id="trl-shadows-get-batch-samples",
        source="TRL, trainer/dpo_trainer.py; transformers, trainer.py",
        versions={"trl": "<0.12", "transformers": ">=4.46"},
        features=("preference_trainer",),
        workarounds=("get_batch_samples",),
        error=r"has no attribute 'generate'|get_batch_samples\(\) takes 3 positional arguments but 4",
        cause="From 4.46 the Trainer has a get_batch_samples, which TRL's method of that name hides. The first step "
        "would crash.",
    ),
    OUTGROWN._replace(
        id="trl-imports-top-k-top-p-filtering",
        source="TRL, core.py; transformers, __init__.py",
        versions={"trl": "<0.8", "transformers": ">=4.39"},
        features=("trl",),
        error=r"cannot import name 'top_k_top_p_filtering' from 'transformers'",
        error_is_common=False,
        fatal=False,  # people often patch that line where it is installed
        cause="It imports top_k_top_p_filtering, which transformers dropped in 4.39.",
        fix=("Upgrade it:", Install("trl", "==0.8.6")),
    ),
    KnownIssue(
        id="trl-imports-guided-decoding",
        check="packages",
        source="TRL, trainer/grpo_trainer.py; the notice in vLLM's sampling_params.py",
        confirmed=False,
        versions={"trl": ">=0.18,<0.27", "vllm": ">=0.12"},
        features=("grpo_trainer",),
        workarounds=("GuidedDecodingParams",),
        error=r"cannot import name 'GuidedDecodingParams' from 'vllm",
        summary="TRL {trl} can't import GRPO beside vLLM {vllm}",
        cause="It imports GuidedDecodingParams, which vLLM dropped in 0.12.",
        fix=("Upgrade it:", Install("trl", ">=0.29")),
    ),
)
