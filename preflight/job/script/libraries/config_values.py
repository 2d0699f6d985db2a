"""Turns a config into values of the script's, and back."""

from typing import Any

from preflight.facts.training import Setting, Source
from preflight.job.hydra import tree
from preflight.job.hydra.tree import Section
from preflight.job.script import values
from preflight.job.script.interpreter import Interpreter
from preflight.job.script.libraries import fields
from preflight.job.script.values import ABSENT, MORE, UNKNOWN, Class, ConfigNode, FlagNumber, FlagText, LibraryObject

DEEPEST = 12  # a dataclass may hold itself


def to_node(config: Section) -> ConfigNode:
    """What the script gets for an expanded config."""
    made: dict[int, ConfigNode] = {}
    top: ConfigNode = _to_value(config, made)
    family = list(made.values())
    for node in family:
        node.family = family
    return top


def _to_value(entry: Any, made: dict[int, ConfigNode]) -> Any:
    if isinstance(entry, Setting):
        return _setting_value(entry)
    if id(entry) not in made:
        entries = {name: _to_value(each, made) for name, each in entry.items()}
        if entry.is_open:
            entries[MORE] = UNKNOWN
        made[id(entry)] = ConfigNode(entries)
        made[id(entry)].references = dict(entry.references)
    return made[id(entry)]


def _setting_value(setting: Setting) -> Any:
    """A setting's value, which remembers it. A guess may be anything else."""
    value = values.with_origin(values.plain(setting.value), setting)
    if setting.certain:
        return value
    return UNKNOWN if value is None else values.either(value, UNKNOWN)


def to_entry(reader: Interpreter, value: Any, source: Source, depth: int = 0) -> Any:
    """The section or setting that OmegaConf makes of a dict, a dataclass, its instance or a constant."""
    if depth > DEEPEST:
        return tree.UNSEEN
    if isinstance(value, ConfigNode) and value.unexpanded is not None and value.is_unchanged():
        return value.unexpanded
    if isinstance(value, FlagText | FlagNumber):
        return value.origin._replace(value=values.plain(value))
    if isinstance(value, Class):
        members = {name: _field_default(reader, value, name) for name in value.fields}
        is_open = bool(value.library_bases)
    elif isinstance(value, LibraryObject) and value.cls:
        members = {name: value.attrs.get(name, UNKNOWN) for name in value.cls.fields}
        is_open = bool(value.cls.library_bases)
    elif isinstance(value, dict):
        members = {name: each for name, each in value.items() if name is not MORE and each is not ABSENT}
        is_open = MORE in value
    else:
        return _to_setting(value, source)
    section = Section(is_open)
    for name, member in members.items():
        section[name] = to_entry(reader, member, source, depth + 1)
    return section


def _field_default(reader: Interpreter, cls: Class, name: str) -> Any:
    default = cls.member(name)
    if default is ABSENT or _is_missing(default):
        return fields.nested_class(reader, cls, name) or UNKNOWN
    if default is None and fields.nested_class(reader, cls, name):  # an override may reach into it
        return UNKNOWN
    return default


def _is_missing(value: Any) -> bool:
    return isinstance(value, LibraryObject) and value.name == "omegaconf.MISSING"


def _to_setting(value: Any, source: Source) -> Setting:
    if _is_missing(value):
        return Setting(tree.MISSING, source)
    if values.is_constant(value):
        return Setting(values.plain(value), source)
    return tree.UNSEEN
