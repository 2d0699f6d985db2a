"""packages: what the installed files show, and no version number does."""

from collections.abc import Iterator

from preflight.core.findings import Finding, flagged, warned
from preflight.core.plugins import check
from preflight.core.text import quote, shorten
from preflight.facts.libraries import FlashAttentionBuild, TransformersCode
from preflight.facts.python import PythonEnv
from preflight.facts.script import Script
from preflight.facts.training import Training

NEWER_FLASH_ATTENTION = ("flash-attn-3", "flash-attn-4")  # a job that asks for one of these may never import flash_attn


@check("packages")
def transformers_knows_the_model(
    code: TransformersCode | None, python: PythonEnv | None, training: Training | None, script: Script | None
) -> Iterator[Finding]:
    if code is None or python is None or training is None:
        return
    if not code.unknown_type or not training.certain("model"):
        return
    loads_a_stock_model = script.stock_model if script else training.uses_trainer
    if loads_a_stock_model:
        version = python.packages["transformers"].version
        yield warned(
            f"transformers {version} doesn't know {shorten(code.unknown_type, 30)} models",
            cause='Unless another package registers that type, each rank would stop with a KeyError, or "Transformers '
            'does not recognize this architecture".',
            fix=f"Upgrade it:\n  {python.pip()} --upgrade transformers",
            fault="environment",
            data={"model_type": code.unknown_type},
        )


@check("packages")
def flash_attention_loads(
    build: FlashAttentionBuild | None, python: PythonEnv | None, training: Training | None
) -> Iterator[Finding]:
    if build is None or python is None or training is None or not build.unresolved:
        return
    version = python.packages["flash-attn"].version.partition("+")[0]
    surely_used = training.attention == "flash" and training.certain("attention")
    has_successor = any(name in python.packages for name in NEWER_FLASH_ATTENTION)
    flags = "--force-reinstall --no-deps --no-cache-dir --no-build-isolation"
    rebuild = f"FLASH_ATTENTION_FORCE_BUILD=TRUE {python.pip()} {flags} {quote(f'flash-attn=={version}')}"
    yield flagged(
        f"flash-attn {version} was built for another torch",
        certain=surely_used and not has_successor,
        cause=f"Its import would end in: undefined symbol: {shorten(build.unresolved[0], 60)}",
        fix=f"Build it against this torch, or use sdpa attention:\n  {rebuild}",
        fault="environment",
        data={"symbols": list(build.unresolved[:8])},
    )
