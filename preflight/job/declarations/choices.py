"""Closed sets of values: an enum, a Literal, `choices`, a test in __post_init__, or a registry."""

import ast
import re
from typing import NamedTuple

from preflight.job.declarations.classes import ClassBody, Declared, Field, post_inits
from preflight.job.declarations.source import Installed, Module, parse, strings_in


class Choices(NamedTuple):
    values: tuple[str, ...]
    enforced: bool  # another value surely raises; else it is only not declared


def choices_of(installed: Installed, declared: Declared, name: str, *, by_parser: bool) -> Choices | None:
    """Return the values that a field takes. `by_parser`: argparse or pydantic holds it to its declaration."""
    field = declared.fields.get(name)
    if field is None:
        return None
    listed = constants(field.option("choices")) or _annotated(installed, field, by_parser)
    if listed and by_parser:
        return Choices(listed, enforced=True)
    for lineage in declared.lineages:
        if tested := _tested_after_init(installed, lineage, name):
            return Choices(tested, enforced=True)
    if listed:
        return Choices(listed, enforced=False)
    return None


def is_handled(declared: Declared, name: str, value: str) -> bool:
    """Say whether a method speaks of this field and this very value, as one does that translates an old spelling."""
    for lineage in declared.lineages:
        for body in lineage:
            for method in body.methods.values():
                if value not in method:
                    continue
                if any(name in line and value in strings_in(line) for line in method.splitlines()):
                    return True
    return False


def registered(installed: Installed, registry: str, value: str) -> Choices | None:
    """Return the names that a module registers with a function, or that a class holds. None if any is computed.

    `value` is the job's: where code beside the class spells it out, that code may register it.
    """
    module, _, name = registry.rpartition(".")
    if name[0].isupper():
        from preflight.job.declarations.constants import class_constants

        return class_constants(installed, registry, value)
    code = installed.code(module)
    names = re.findall(rf"""\n_?{name}\(\s*(?:name=)?["']([^"']+)["'],""", code)
    calls = re.findall(rf"(?<!def )(?<!def _){name}\(", code)
    if not names or len(names) != len(calls):
        return None
    return Choices(tuple(names), enforced=True)


def trackers(installed: Installed) -> Choices | None:
    """Return what `report_to` takes. The Trainer tests it only later, and the job may have changed it by then."""
    module = installed.module("transformers.integrations.integration_utils")
    tables = module.assigned("INTEGRATION_TO_CALLBACK") if module else []
    if len(tables) != 1 or not isinstance(tables[0], ast.Dict):
        return None
    names = constants(ast.Tuple([key for key in tables[0].keys if key]))
    if names:
        return Choices((*names, "all", "none"), enforced=False)
    return None


def alternatives(annotation: ast.expr) -> list[ast.expr]:
    """Split a union into its members. Optional[X] is X and None."""
    if isinstance(annotation, ast.BinOp):
        return alternatives(annotation.left) + alternatives(annotation.right)
    if subscripted(annotation) == "Optional" and isinstance(annotation, ast.Subscript):
        return [*alternatives(annotation.slice), ast.Constant(None)]
    if subscripted(annotation) == "Union" and isinstance(annotation, ast.Subscript):
        members = annotation.slice.elts if isinstance(annotation.slice, ast.Tuple) else [annotation.slice]
        return [each for member in members for each in alternatives(member)]
    return [annotation]


def _annotated(installed: Installed, field: Field, by_parser: bool) -> tuple[str, ...]:
    node = field.node()
    if node is None:
        return ()
    members = alternatives(node.annotation)
    # HfArgumentParser reads `Enum | str` as the enum alone.
    dropped = "str" if by_parser and len(members) == 2 and "str" in map(ast.unparse, members) else "None"
    members = [member for member in members if ast.unparse(member) != dropped]
    if len(members) != 1:
        return ()
    (member,) = members
    if subscripted(member) == "Literal" and isinstance(member, ast.Subscript):
        return constants(member.slice if isinstance(member.slice, ast.Tuple) else ast.Tuple([member.slice]))
    if isinstance(member, ast.Name) and member.id[0].isupper():
        return enum_values(installed, field.module, member.id)
    return ()


def _tested_after_init(installed: Installed, lineage: tuple[ClassBody, ...], name: str) -> tuple[str, ...]:
    """Return the values that __post_init__ lets through, where it tests the field before anything changes it."""
    attribute = rf"self\.{name}\b"
    for body in post_inits(installed, lineage):
        method = body.methods["__post_init__"]
        change = re.search(rf"\n *{attribute} = ", method)
        before = method[: change.start()] if change else method
        test = re.search(rf"\n {{8}}assert {attribute} in ([\[({{][^\])}}]*.)(,|\n)", before)
        test = test or re.search(rf"\n {{8}}if {attribute} not in ([\[({{][^\])}}]*.):\s*raise ", before)
        if test:
            node = parse(test[1])
            if isinstance(node, ast.Expr):
                return constants(node.value)
            return ()
        is_set = rf"\(?{attribute} is not None\)?"
        test = re.search(rf"\n {{8}}if {is_set} and \(?{attribute} not in list\((\w+)\)+:\s*raise ", before)
        if test:
            return enum_values(installed, body.definition.module, test[1])
        if change:
            conversion = re.match(rf"\n {{8}}{attribute} = (\w+)\({attribute}\)", method[change.start() :])
            if conversion:
                return enum_values(installed, body.definition.module, conversion[1])
            return ()
    return ()


def enum_values(installed: Installed, module: Module, name: str) -> tuple[str, ...]:
    definition = installed.look_up(module, name)
    if definition is None:
        return ()
    body = ClassBody(definition)
    if not any(base.endswith("Enum") for base in body.bases) or "_missing_" in body.methods or body.fields:
        return ()
    members = [parse(statement) for statement in body.others if statement != '""']
    values = [member.value for member in members if isinstance(member, ast.Assign)]
    if len(values) == len(members):
        return constants(ast.Tuple(values))
    return ()


def constants(node: ast.expr | None) -> tuple[str, ...]:
    """Return a collection of constants as text; nothing if an item is computed or none is text."""
    if not isinstance(node, ast.Tuple | ast.List | ast.Set):
        return ()
    values = [item.value for item in node.elts if isinstance(item, ast.Constant)]
    if len(values) < len(node.elts) or not any(isinstance(value, str) for value in values):
        return ()
    return tuple(map(str, values))


def subscripted(annotation: ast.expr) -> str:
    """Return "Literal" for `typing.Literal[...]`, and so on."""
    if isinstance(annotation, ast.Subscript):
        return ast.unparse(annotation.value).rpartition(".")[2]
    return ""
