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
TYPE_NAMES = {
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
    """Return the fields of a dataclass or a named tuple, and none for any other type."""
    if dataclasses.is_dataclass(kind):
        return tuple(kind.__dataclass_fields__)
    return tuple(getattr(kind, "_fields", ()))


def required_names(kind: Any) -> list[str]:
    """Return the fields that have no default."""
    if not dataclasses.is_dataclass(kind):
        return [name for name in kind._fields if name not in kind._field_defaults]
    return [field.name for field in dataclasses.fields(kind) if not _has_default(field)]


def _has_default(field: dataclasses.Field[Any]) -> bool:
    return field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING


def encode(value: object) -> Any:
    """Turn a fact into data that `json` can write."""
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
    """Build a fact from JSON data. Raises `Undecodable`, whose text begins with `name`."""
    return cast(Fact, _at(name or fact.__name__, _decoder(cast(Any, fact)), data))


@functools.cache
def _decoder(kind: Any) -> Decoder:
    """Make the decoder for a type. It is kept, since `compare` decodes thousands of facts."""
    origin = typing.get_origin(kind) or kind
    members = typing.get_args(kind)
    if kind is Any:
        return lambda data: data
    if kind in (bool, int, str):
        return functools.partial(_expect, kind)
    if kind is float:
        return _number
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
        return functools.partial(_sequence, origin, _decoder(members[0]))
    raise TypeError(f"{kind} can't be stored")


def _at(step: str | int, decoder: Decoder, data: object) -> Any:
    """Decode a field or an item, and add its name or index to the place of any error."""
    try:
        return decoder(data)
    except Undecodable as error:
        if error.place and not error.place.startswith("["):
            error.place = f".{error.place}"
        if isinstance(step, int):
            error.place = f"[{step}]{error.place}"
        else:
            error.place = f"{step}{error.place}"
        raise


def _expect(kind: type, data: Any) -> Any:
    if type(data) is not kind:
        raise WrongType(f"should be {TYPE_NAMES[kind]}, not {_describe(data)}")
    return data


def _describe(data: object) -> str:
    if data is None:
        return "null"
    if isinstance(data, list | dict):
        return TYPE_NAMES[type(data)]
    return shorten(repr(data), 40)


def _number(data: object) -> Any:
    if type(data) is int:
        return data
    return _expect(float, data)


def _sequence(container: type, decoder: Decoder, data: object) -> Any:
    items = _expect(list, data)
    return container([_at(index, decoder, item) for index, item in enumerate(items)])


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
    example = next(iter(choices))
    _expect(type(example), data)
    if data not in choices:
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
        raise WrongType(f"should have {TYPE_NAMES[key_type]} as each key") from None


def _record(kind: Any) -> Decoder:
    hints = typing.get_type_hints(kind)
    decoders = {name: _decoder(hints[name]) for name in field_names(kind)}
    required = set(required_names(kind))

    def build(data: Any) -> Any:
        _expect(dict, data)
        values = {name: _at(name, decoders[name], data[name]) for name in data if name in decoders}
        missing = required - values.keys()
        if missing:
            raise OtherRelease(f"lacks {min(missing)}")
        return kind(**values)

    return build
