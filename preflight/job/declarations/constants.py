"""The names that a class or a variable holds as constants."""

import ast
import re

from preflight.job.declarations.choices import Choices, constants
from preflight.job.declarations.classes import read_members
from preflight.job.declarations.source import DEEPEST_IMPORT, Installed, Module, parse
from preflight.system.files import read_if_possible


def class_constants(installed: Installed, dotted: str, value: str) -> Choices | None:
    """Return what a class and its bases assign, as in `qwen = "qwen"`. None if a file near it spells out `value`."""
    definition = installed.definition(dotted)
    declared = read_members(installed, definition) if definition else None
    if definition is None or declared is None or declared.fields:
        return None
    statements = [parse(text) for body in declared.lineages[0] for text in body.others if text != '""']
    assigned = [statement.value for statement in statements if isinstance(statement, ast.Assign)]
    names = constants(ast.Tuple(assigned))
    if not names or len(assigned) < len(statements):
        return None
    if value not in names:
        for path in definition.module.path.parent.rglob("*.py"):
            text = read_if_possible(path)
            if value in text and re.search(rf"""(Meta\(\s*|_type=)["']{re.escape(value)}["']""", text):
                return None
    return Choices(names, enforced=True)


def assigned_once(installed: Installed, module: Module, name: str) -> tuple[Module, ast.expr] | None:
    """Find the one expression that a name stands for, through imports, with the module that assigns it."""
    for _ in range(DEEPEST_IMPORT):
        values, origins = module.assigned(name), module.imports.get(name, [])
        if len(values) + len(origins) != 1:
            return None
        if values:
            return (module, values[0]) if values[0] else None
        above, _, name = origins[0].rpartition(".")
        origin = installed.module(above)
        if origin is None:
            return None
        module = origin
    return None
