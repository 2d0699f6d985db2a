"""A framework's own description of the job, translated."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from preflight.facts.command import Problem
from preflight.facts.training import Dialect, Source


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What a framework's YAML, overrides and defaults say. It takes the place of the script's flags."""

    framework: str
    arguments: Mapping[str, Any] = field(default_factory=dict)  # under the Trainer's names, as "bf16" and "deepspeed"
    values: Mapping[str, Any] = field(default_factory=dict)  # by field of `Training`; these overrule `arguments`
    sources: Mapping[str, Source] = field(default_factory=dict)  # for the keys of both
    dialect: Dialect = field(default_factory=Dialect)
    problems: tuple[Problem, ...] = ()
