"""Facts to JSON and back, led by their type annotations.

Stored facts must open in every later release, and in earlier ones as far as they can: a field that isn't known is
ignored, and one that is missing takes its default.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

from preflight.core.text import shorten

Fact = TypeVar("Fact")
Decoder = Callable[[Any], Any]
WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


class Undecodable(Exception):
    """The text completes the path of the value, as in "Gpus.devices[0].total should be a whole number"."""

    place = ""

    def __str__(self) -> str:
        return f"{self.place} {self.args[0]}"


class WrongType(Undecodable):
    """No release writes this."""


class OtherRelease(Undecodable):
    """Another release may have written this: it lacks a field that has no default, or holds a choice that is new."""


def field_names(kind: Any) -> tuple[str, ...]:
    """Those of a dataclass or a named tuple; none for any other type."""
    return tuple(getattr(kind, "__dataclass_fields__", None) or getattr(kind, "_fields", ()))


def required_names(kind: Any) -> list[str]:
    if not dataclasses.is_dataclass(kind):
        return [name for name in kind._fields if name not in kind._field_defaults]
    return [
        each.name for each in dataclasses.fields(kind) if each.default is each.default_factory is dataclasses.MISSING
    ]


def encode(value: object) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Path):
        return str(value)
    if names := field_names(type(value)):
        return {name: encode(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {str(key): encode(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return [encode(item) for item in sorted(value)]
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    return value


def decode(fact: type[Fact], data: object, name: str = "") -> Fact:
    """Raises `Undecodable`, whose text begins with `name`."""
    return cast(Fact, _at(name or fact.__name__, _decoder(cast(Any, fact)), data))


@functools.cache
def _decoder(kind: Any) -> Decoder:
    """Annotations are read once for each type, since `compare` decodes thousands of facts."""
    origin, members = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind is Any:
        return lambda data: data
    if kind in (bool, int, str):
        return functools.partial(_expect, kind)
    if kind is float:
        return lambda data: data if type(data) is int else _expect(float, data)
    if kind is Path:
        return lambda data: Path(_expect(str, data))
    if origin in (typing.Union, types.UnionType):
        return functools.partial(_union, members)
    if origin is Literal:
        return functools.partial(_choice, {member: member for member in members})
    if field_names(origin):
        return _record(kind)
    if issubclass(origin, Enum):
        return functools.partial(_choice, {member.value: member for member in kind})
    if issubclass(origin, Mapping):
        return functools.partial(_mapping, members[0], _decoder(members[1]))
    if origin is tuple and members[-1] is not ...:
        return functools.partial(_fixed, [_decoder(member) for member in members])
    if origin in (tuple, list, frozenset):
        item = _decoder(members[0])
        return lambda data: origin([_at(index, item, each) for index, each in enumerate(_expect(list, data))])
    raise TypeError(f"{kind} can't be stored")


def _at(step: str | int, decoder: Decoder, data: object) -> Any:
    try:
        return decoder(data)
    except Undecodable as error:
        own = f"[{step}]" if isinstance(step, int) else step
        error.place = own + ("" if error.place[:1] in ("", "[") else ".") + error.place
        raise


def _expect(kind: type, data: Any) -> Any:
    if type(data) is not kind:
        found = "null" if data is None else WORDS[type(data)] if isinstance(data, list | dict) else repr(data)
        raise WrongType(f"should be {WORDS[kind]}, not {shorten(found, 40)}")
    return data


def _union(members: tuple[Any, ...], data: object) -> Any:
    if data is None and type(None) in members:
        return None
    *others, last = (member for member in members if member is not type(None))
    for member in others:
        try:
            return _decoder(member)(data)
        except Undecodable:
            continue
    return _decoder(last)(data)


def _choice(choices: Mapping[Any, Any], data: object) -> Any:
    if _expect(type(next(iter(choices))), data) not in choices:
        raise OtherRelease(f"is {shorten(repr(data), 40)}, which this release doesn't know")
    return choices[data]


def _fixed(decoders: list[Decoder], data: Any) -> tuple[Any, ...]:
    if len(_expect(list, data)) != len(decoders):
        raise WrongType(f"should hold {len(decoders)} values, not {len(data)}")
    return tuple(_at(index, decoder, data[index]) for index, decoder in enumerate(decoders))


def _mapping(key_type: type, item: Decoder, data: Any) -> dict[Any, Any]:
    try:
        return {key_type(key): _at(key, item, value) for key, value in _expect(dict, data).items()}
    except ValueError:
        raise WrongType(f"should have {WORDS[key_type]} as each key") from None


def _record(kind: Any) -> Decoder:
    hints = typing.get_type_hints(kind)
    decoders = {name: _decoder(hints[name]) for name in field_names(kind)}
    required = set(required_names(kind))

    def build(data: Any) -> Any:
        values = {name: _at(name, decoders[name], data[name]) for name in _expect(dict, data) if name in decoders}
        if not required <= values.keys():
            raise OtherRelease(f"lacks {min(required - values.keys())}")
        return kind(**values)

    return build
