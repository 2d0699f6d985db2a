"""What the annotations of a dataclass or a function say of its fields."""

import ast
from typing import Any, NamedTuple

from preflight.job.script.interpreter import Interpreter
from preflight.job.script.values import Class, Scope

PLAIN_TYPES = {"int": "int", "float": "float", "str": "str", "bool": "bool", "Path": "str", "Literal": "literal"}
SEQUENCES = ("list", "List", "tuple", "Tuple", "Sequence")


class Kind(NamedTuple):
    """An annotation, without its Optional."""

    name: str  # a value of PLAIN_TYPES, "sequence", "dataclass", or "other"
    optional: bool = False
    cls: Class | None = None  # the dataclass


def kind_of(reader: Interpreter, annotation: ast.expr | None, scope: Scope | None) -> Kind:
    members = _union_members(annotation)
    types = [each for each in members if not (isinstance(each, ast.Constant) and each.value is None)]
    optional = len(types) < len(members)
    names = {_last_name(each) for each in types}
    plain = {PLAIN_TYPES.get(name, "other") for name in names}
    if len(plain) == 1 and plain != {"other"}:
        return Kind(plain.pop(), optional)
    if len(types) != 1:
        return Kind("other", optional)
    if names <= set(SEQUENCES):
        return Kind("sequence", optional)
    found: Any = None
    if scope and isinstance(types[0], ast.Name | ast.Attribute):
        found = reader.value(types[0], scope)
    if isinstance(found, Class) and found.fields:
        return Kind("dataclass", optional, found)
    return Kind("other", optional)


def field_kind(reader: Interpreter, cls: Class, name: str) -> Kind:
    declaring = next(each for each in reversed(cls.mro) if each.fields.get(name) is cls.fields[name])
    return kind_of(reader, cls.fields[name], declaring.scope)


def nested_class(reader: Interpreter, cls: Class, name: str) -> Class | None:
    """The script's dataclass that a field is annotated with, if any."""
    return field_kind(reader, cls, name).cls


def _union_members(annotation: ast.expr | None) -> list[Any]:
    match annotation:
        case ast.BinOp(left, ast.BitOr(), right):
            return [*_union_members(left), *_union_members(right)]
        case ast.Subscript(outer, inner) if _last_name(outer) == "Optional":
            return [*_union_members(inner), ast.Constant(None)]
        case ast.Subscript(outer, ast.Tuple(items)) if _last_name(outer) == "Union":
            return [member for item in items for member in _union_members(item)]
    return [annotation]


def _last_name(node: ast.expr | None) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return name
        case ast.Subscript(outer):
            return _last_name(outer)
    return ""
