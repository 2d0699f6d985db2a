"""The sections of DeepSpeed's config that it reads into pydantic models. It passes over unknown keys elsewhere."""

import ast
from collections.abc import Iterator, Mapping
from typing import Any

from preflight.core.edits import DeepSpeedKey
from preflight.core.text import listing, shorten
from preflight.facts.command import Problem
from preflight.job.declarations.choices import alternatives, choices_of
from preflight.job.declarations.classes import Declared, Field, declared_by, read_class
from preflight.job.declarations.mistakes import LONGEST_NAME, MOST_CORRECTED, meant_value, wrong_value
from preflight.job.declarations.source import Installed
from preflight.knowledge.renames import nearest

# A release that lacks one of these classes reads that section key by key, or not at all.
SECTIONS = {
    "zero_optimization": "deepspeed.runtime.zero.config.DeepSpeedZeroConfig",
    "fp16": "deepspeed.runtime.precision_config.DeepSpeedFP16Config",
    "bf16": "deepspeed.runtime.precision_config.DeepSpeedBF16Config",
    "tensorboard": "deepspeed.monitor.config.TensorBoardConfig",
    "wandb": "deepspeed.monitor.config.WandbConfig",
    "csv_monitor": "deepspeed.monitor.config.CSVConfig",
    "comet": "deepspeed.monitor.config.CometConfig",
    "hybrid_engine": "deepspeed.runtime.config.HybridEngineConfig",
    "tensor_parallel": "deepspeed.runtime.tensor_parallel.config.TPTrainingConfig",
    "compile": "deepspeed.compile.config.CompileConfig",
}
DEEPEST_SECTION = 4


def read_sections(installed: Installed, config: Mapping[str, Any]) -> dict[str, Declared]:
    """Return the declarations that were found for the sections of this config."""
    found = {}
    for section, model in SECTIONS.items():
        if isinstance(config.get(section), Mapping) and (declared := declared_by(installed, [model])):
            found[section] = declared
    return found


def section_problems(
    installed: Installed, section: str, content: Mapping[Any, Any], declared: Declared, certain: bool
) -> Iterator[Problem]:
    # DeepSpeed drops every "auto" before it looks at the keys. None is a value that was not seen.
    given = {key: value for key, value in content.items() if isinstance(key, str) and value != "auto"}
    refused = [key for key in given if key not in declared.names]
    if refused:
        yield _unknown_keys(section, content, refused, declared, certain)
    for key, value in given.items():
        field = declared.fields.get(key)
        if field and isinstance(value, Mapping) and section.count(".") < DEEPEST_SECTION:
            if model := _nested_model(installed, field):
                yield from section_problems(installed, f"{section}.{key}", value, model, certain)
        elif field and isinstance(value, str) and not _has_validator(declared, key):
            choices = choices_of(installed, declared, key, by_parser=False)
            if choices and value not in choices.values:
                edit = DeepSpeedKey(f"{section}.{key}", meant_value(value, choices))
                name = f"{section.rpartition('.')[2]}.{key}"
                yield wrong_value(name, value, choices._replace(enforced=True), "DeepSpeed", [edit], certain=certain)


def _unknown_keys(
    section: str, content: Mapping[Any, Any], refused: list[str], declared: Declared, certain: bool
) -> Problem:
    edits = []
    for key in refused[:MOST_CORRECTED]:
        edits.append(DeepSpeedKey(f"{section}.{key}", None))
        meant = nearest(key, declared.names, 0.8)
        if meant and meant not in content and content[key] is not None:
            edits.append(DeepSpeedKey(f"{section}.{meant}", content[key]))
    shown = [shorten(key, LONGEST_NAME) for key in refused]
    return Problem(
        summary=f"the installed DeepSpeed has no {listing(shown, 2)}",
        cause=f"It refuses a key that it doesn't declare under {section}, perhaps only after the model has loaded.",
        fix=["Remove what it lacks, or use the nearest key that it has:", *edits],
        certain=certain,
    )


def _nested_model(installed: Installed, field: Field) -> Declared | None:
    node = field.node()
    members = [ast.unparse(member) for member in alternatives(node.annotation)] if node else []
    members = [member for member in members if member != "None"]
    if len(members) != 1 or not members[0].isidentifier():
        return None
    definition = installed.look_up(field.module, members[0])
    if definition:
        return read_class(installed, definition)
    return None


def _has_validator(declared: Declared, key: str) -> bool:
    """Say whether a validator may translate the value first."""
    for lineage in declared.lineages:
        for body in lineage:
            for method in body.methods.values():
                if "validator(" in method and key in method.partition("def ")[0]:
                    return True
    return False
