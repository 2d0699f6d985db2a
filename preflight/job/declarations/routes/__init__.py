"""The ways in which settings reach a framework, other than transformers' parser. `Handover.route` names the module.

Each has `compare(handover, around)`, which finds the declarations that its parser uses and gives them to `mistakes`.
"""

import importlib
from collections.abc import Sequence
from typing import NamedTuple

from preflight.facts.command import Problem
from preflight.facts.declarations import Handover
from preflight.facts.job import Job
from preflight.facts.request import Environ
from preflight.facts.training import Setting
from preflight.job.declarations.source import Installed


class Surroundings(NamedTuple):
    installed: Installed
    job: Job
    environ: Environ
    until: float  # on the clock of time.monotonic()


class Comparison(NamedTuple):
    problems: Sequence[Problem] = ()
    checked: Sequence[str] = ()  # the receivers whose declarations were read
    unchecked: Sequence[str] = ()


def compare(handover: Handover, around: Surroundings) -> Comparison:
    route = importlib.import_module(f"{__name__}.{handover.route}")
    comparison: Comparison | None = route.compare(handover, around)
    return comparison or Comparison(unchecked=[handover.receiver])


def members_of(setting: Setting) -> dict[str, Setting]:
    """Return the entries of a setting that is a mapping, each spelt as a key of that section."""
    members = {}
    for key, value in setting.value.items():
        spelling = setting.spelling
        if spelling:
            spelling = spelling._replace(name=f"{spelling.name}.{key}")
        members[str(key)] = Setting(value, setting.source, spelling)
    return members
