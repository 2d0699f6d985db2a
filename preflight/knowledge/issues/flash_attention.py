"""Known issues of flash-attn."""

from preflight.knowledge.issues.row import Install, KnownIssue

ISSUES = (
    KnownIssue(
        id="flash-attn-too-old-for-transformers-4",
        check="packages",
        source="transformers 4.46, modeling_utils.py",
        confirmed=True,
        versions={"transformers": ">=4.46,<5.27", "flash-attn": "<2.1"},
        features=("flash_attention_2",),
        error=r"you need flash_attn package version to be greater or equal than 2\.1\.0",
        fatal=True,
        summary="flash-attn is {flash-attn}; transformers needs 2.1.0",
        cause="Each rank would stop with an ImportError when it loads the model.",
        fix=("Install into the job's Python:", Install("flash-attn", ">=2.1.0")),
    ),
    KnownIssue(
        id="flash-attn-too-old-for-transformers-5",
        check="packages",
        source="transformers 5.27, modeling_utils.py",
        confirmed=True,
        versions={"transformers": ">=5.27", "flash-attn": "<2.3.3"},
        features=("flash_attention_2",),
        error=r"FlashAttention2 requires at least version `2\.3\.3",
        fatal=True,
        summary="flash-attn is {flash-attn}; transformers needs 2.3.3",
        cause="Each rank would stop with an ImportError when it loads the model.",
        fix=("Install into the job's Python:", Install("flash-attn", ">=2.3.3")),
    ),
)
