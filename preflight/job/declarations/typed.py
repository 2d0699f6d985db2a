"""What an annotation allows, for pydantic and jsonargparse, which hold each value to it."""

import ast
import re

from preflight.core.edits import SpelledEdit
from preflight.facts.command import Problem
from preflight.facts.declarations import Handover
from preflight.facts.training import Setting
from preflight.job.declarations.choices import Choices, alternatives, constants, enum_values, subscripted
from preflight.job.declarations.classes import Field
from preflight.job.declarations.constants import assigned_once
from preflight.job.declarations.mistakes import meant_value, wrong_value
from preflight.job.declarations.source import Definition, Installed, Module

BOOLEAN_WORDS = ("true", "false", "yes", "no", "on", "off", "t", "f", "y", "n", "1", "0")
NULL_WORDS = ("", "~", "null", "none")


def members_of_type(field: Field) -> list[ast.expr]:
    """Return the members of a field's union, without None."""
    node = field.node()
    members = alternatives(node.annotation) if node else []
    return [member for member in members if ast.unparse(member) != "None"]


def class_of(installed: Installed, field: Field) -> Definition | None:
    """Find the one class that a field holds, when it isn't None."""
    members = members_of_type(field)
    if len(members) == 1 and isinstance(members[0], ast.Name):
        return installed.look_up(field.module, members[0].id)
    return None


def listed_by_type(installed: Installed, field: Field, value: str) -> Choices | None:
    """Return the words that a field's Literals and enums list. None if another member of its union may take `value`."""
    words: list[str] = []
    for member in members_of_type(field):
        listed = words_of(installed, field.module, member)
        if not listed and not _surely_refuses(member, value):
            return None
        words += listed
    if not words or value.lower() in NULL_WORDS:
        return None
    return Choices(tuple(words), enforced=True)


def words_of(installed: Installed, module: Module, member: ast.expr) -> tuple[str, ...]:
    """Return the values of a Literal, of a name for one, or of an enum; nothing for any other type."""
    if isinstance(member, ast.Name) and member.id[0].isupper():
        if values := enum_values(installed, module, member.id):
            return values
        if alias := assigned_once(installed, module, member.id):
            member = alias[1]
    if subscripted(member) == "Literal" and isinstance(member, ast.Subscript):
        listed = constants(member.slice if isinstance(member.slice, ast.Tuple) else ast.Tuple([member.slice]))
        return tuple(word for word in listed if word != "None")
    return ()


def outside(name: str, setting: Setting, choices: Choices | None, handover: Handover) -> list[Problem]:
    """Report a setting's text if it is none of these choices."""
    if choices is None or setting.value in choices.values:
        return []
    edits = []
    if setting.spelling:
        edits.append(SpelledEdit(name, meant_value(setting.value, choices), setting.spelling))
    return [wrong_value(name, setting.value, choices, handover.receiver, edits, certain=handover.certain)]


def _surely_refuses(member: ast.expr, value: str) -> bool:
    """Say whether a type that lists no words refuses this text: bool, or a str that must have a prefix."""
    text = ast.unparse(member)
    if text == "bool":
        return value.lower() not in BOOLEAN_WORDS
    prefix = re.fullmatch(r"Annotated\[str, StringConstraints\(pattern='\^(\w+)'\)\]", text)
    return prefix is not None and not value.startswith(prefix[1])
