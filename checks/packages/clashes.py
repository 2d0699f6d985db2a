"""packages: clashes that no package's metadata declares."""

from collections.abc import Iterator
from typing import NamedTuple

from preflight.core.findings import Finding, flagged, warned
from preflight.core.plugins import check
from preflight.core.text import dotted, quote, shorten
from preflight.facts.job import Job
from preflight.facts.libraries import FlashAttentionBuild, TransformersCode
from preflight.facts.python import PythonEnv
from preflight.facts.script import Script
from preflight.facts.training import Training


class Dropped(NamedTuple):
    """A name that DeepSpeed imports as it loads, and that a package no longer has."""

    package: str
    since: tuple[int, ...]
    mended: tuple[int, ...]  # the first DeepSpeed that does without it
    name: str


# [DeepSpeed elasticity/elastic_agent.py and autotuning/]
DROPPED = (
    Dropped("torch", (2, 4), (0, 14, 4), "_get_socket_with_port"),
    Dropped("numpy", (2, 0), (0, 14, 4), "BUFSIZE"),
)
NEWER_FLASH_ATTENTION = ("flash-attn-3", "flash-attn-4")  # a job that asks for one of these may never import flash_attn


@check("packages")
def deepspeed_is_recent_enough(
    job: Job | None, python: PythonEnv | None, training: Training | None
) -> Iterator[Finding]:
    own = python and not python.may_change and python.version("deepspeed")
    if not job or not python or not own:
        return
    for each in DROPPED if job.launcher.imports_deepspeed or (training and training.deepspeed) else ():
        other = python.version(each.package)
        if other and other >= each.since and own < each.mended:
            yield warned(  # people often patch that one line where it is installed
                f"DeepSpeed {dotted(own)} can't be imported with {each.package} {dotted(other)}",
                cause=f"It imports {each.name}, which {each.package} dropped in {dotted(each.since)}.",
                fix=f"Upgrade it:\n  {python.pip()} {quote('deepspeed>=' + dotted(each.mended))}",
                fault="environment",
            )
            return


@check("packages")
def transformers_knows_the_model(
    code: TransformersCode | None, python: PythonEnv | None, training: Training | None, script: Script | None
) -> Iterator[Finding]:
    if not code or not code.unknown_type or not python or not training or not training.certain("model"):
        return
    if script.stock_model if script else training.uses_trainer:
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
    if build and build.unresolved and python and training:
        version = python.packages["flash-attn"].version.partition("+")[0]
        surely_used = training.attention == "flash" and training.certain("attention")
        has_successor = any(name in python.packages for name in NEWER_FLASH_ATTENTION)
        yield flagged(
            f"flash-attn {version} was built for another torch",
            certain=surely_used and not has_successor,
            cause=f"Its import would end in: undefined symbol: {shorten(build.unresolved[0], 60)}",
            fix=f"Build it against this torch, or use sdpa attention:\n  FLASH_ATTENTION_FORCE_BUILD=TRUE "
            f"{python.pip()} --force-reinstall --no-deps --no-cache-dir --no-build-isolation "
            + quote(f"flash-attn=={version}"),
            fault="environment",
            data={"symbols": list(build.unresolved[:8])},
        )
