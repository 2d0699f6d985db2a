"""A framework's own description of the job, translated."""

from collections.abc import Mapping
from typing import NamedTuple

from preflight.facts.command import Problem
from preflight.facts.declarations import Handover
from preflight.facts.inputs import Inputs
from preflight.facts.training import Dialect, Setting


class Recipe(NamedTuple):
    """What a framework's YAML, overrides and defaults say. It takes the place of the script's flags."""

    framework: str
    arguments: Mapping[str, Setting] = {}  # under the Trainer's names, as "bf16"
    settings: Mapping[str, Setting] = {}  # by field of `Training`; these overrule `arguments`
    dialect: Dialect = Dialect()
    own_layout: bool = False  # it doesn't load the model with from_pretrained
    handover: Handover | None = None  # all its settings, where it refuses unknown ones
    weights_file: str | None = None  # the name of its own file of weights, in a model's folder
    tests_versions: bool = False  # the installed release surely runs its own test of its packages' versions
    inputs: Inputs = Inputs()
    problems: tuple[Problem, ...] = ()
