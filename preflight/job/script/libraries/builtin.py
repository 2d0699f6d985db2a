"""Python's built-in functions, and the methods of strings, lists and dicts."""

import copy
import os
from typing import Any

from preflight.job.script.expressions import joined_path, lookup, unpacked_keywords
from preflight.job.script.interpreter import Interpreter
from preflight.job.script.values import (
    ABSENT,
    ATTRIBUTES,
    MORE,
    UNKNOWN,
    ConfigNode,
    FlagNumber,
    FlagText,
    LibraryObject,
    either,
    fold_constant,
    map_options,
    options,
    short_name,
    truth,
    with_origin,
)

# Computed for real where all their arguments are constants.
PURE: dict[str, Any] = {
    **{f"builtins.{function.__name__}": function for function in (int, float, str, len, min, max)},
    **{f"os.path.{name}": getattr(os.path, name) for name in ("join", "dirname", "basename")},
}
TEXT_METHODS = ("lower", "upper", "strip", "rstrip", "startswith", "endswith", "split")
TYPES = {f"builtins.{kind.__name__}": kind for kind in (bool, int, float, str, list, tuple, dict)}
CALLS_ITS_ARGUMENT = ("builtins.map", "builtins.filter")
MAKE_THEIR_PATH = ("write_text", "write_bytes", "open", "touch", "symlink_to", "hardlink_to")  # methods of a Path
CHANGE_A_DICT = ("update", "setdefault", "__setitem__")
WITH_EFFECTS = ("exit", "quit", "exec", "open")


def evaluate(reader: Interpreter, target: LibraryObject, args: list[Any], keywords: dict[Any, Any]) -> Any:
    """The result of a built-in call. ABSENT for any call that is to be recorded as a library's."""
    if target.name in CALLS_ITS_ARGUMENT or target.short_name in MAKE_THEIR_PATH:
        return ABSENT
    if target.name in PURE:
        return _call_pure(target, args, keywords)
    if target.short_name == "__setattr__" and len(args) in (2, 3):
        owner, key, value = [target.owner, *args][-3:]  # called on the object, or on its class
        reader.store(owner.owner if short_name(owner) == "super" else owner, key, value)
        return None
    if target.short_name in CHANGE_A_DICT and _is_unseen_dict(target.owner):
        _change_unseen_dict(reader, target.owner, target.short_name, args, keywords)
        return UNKNOWN
    if target.library != "builtins":
        return ABSENT
    if ".method." in target.name:
        return call_method(reader, target.owner, target.short_name, args, keywords)
    if target.short_name in WITH_EFFECTS:
        return ABSENT
    return _call_function(reader, target.short_name, args, keywords)


def _is_unseen_dict(value: Any) -> bool:
    return isinstance(value, LibraryObject) and value.name in (ATTRIBUTES, "sys.modules")


def _change_unseen_dict(
    reader: Interpreter, table: LibraryObject, method: str, args: list[Any], keywords: dict[Any, Any]
) -> None:
    if method == "update":
        _update(reader, table, args, keywords)
    elif method == "__setitem__" and len(args) == 2:
        reader.store(table, *args)
    elif args:
        reader.store(table, args[0], UNKNOWN)


def _call_pure(target: LibraryObject, args: list[Any], keywords: dict[Any, Any]) -> Any:
    function = PURE[target.name]
    if function in (str, int) and args and isinstance(args[0], FlagText | FlagNumber):
        return with_origin(fold_constant(function, args[0]), args[0].origin)
    if keywords:
        return UNKNOWN
    if function is os.path.join and args:
        return joined_path(*args)
    if function is len and args and isinstance(args[0], tuple) and MORE not in args[0]:
        return len(args[0])
    return fold_constant(function, *args)


def _call_function(reader: Interpreter, name: str, args: list[Any], keywords: dict[Any, Any]) -> Any:
    match name, args:
        case "bool", [value]:
            return map_options(_bool, value)
        case "dict", []:
            return dict(keywords)
        case "dict", [mapping, *_]:
            return unpacked_keywords(mapping) | keywords
        case "getattr", [owner, key, *default]:
            return map_options(lambda owner, key: _getattr(reader, owner, key, default), owner, key)
        case "hasattr", [LibraryObject() as owner, str(key)] if key in owner.attrs:
            if MORE not in owner.attrs and ABSENT not in options(owner.attrs[key]):
                return True
        case "setattr", [owner, key, value]:
            reader.store(owner, key, value)
        case "vars", [owner]:
            return reader.attribute(owner, "__dict__")
        case "isinstance", [ConfigNode(), _]:  # it is no dict, unless to_container gave it
            return UNKNOWN
        case "isinstance", [value, LibraryObject() as kind] if kind.name in TYPES:
            return fold_constant(lambda known: isinstance(known, TYPES[kind.name]), value)
        case "isinstance", [str(), LibraryObject() as kind] if kind.library == "io":
            return False
    return UNKNOWN


def _bool(value: Any) -> Any:
    known = truth(value)
    return UNKNOWN if known is None else known


def _getattr(reader: Interpreter, owner: Any, key: Any, default: list[Any]) -> Any:
    if not isinstance(key, str):
        return UNKNOWN
    found = reader.attribute(owner, key.removeprefix("torch."))
    never_set = isinstance(found, LibraryObject) and found.owner is owner and not found.is_instance
    if default and never_set:
        return either(default[0], UNKNOWN)
    return found


def call_method(reader: Interpreter, owner: Any, name: str, args: list[Any], keywords: dict[Any, Any]) -> Any:
    """The result of a method of a string, a list or a dict, which it may change."""
    if isinstance(owner, str):
        if name in TEXT_METHODS and not keywords:
            return fold_constant(getattr(str, name), owner, *args)
        return UNKNOWN
    if name == "copy":
        return copy.copy(owner)
    if isinstance(owner, list):
        if name not in ("index", "count"):
            owner += [*args[-1:], MORE]
    elif name in ("get", "pop", "setdefault") and args:
        return _look_up(reader, owner, name, *args[:2])
    elif name in ("update", "clear", "popitem"):
        _update(reader, owner, args, keywords)
    elif name in ("__setitem__", "__delitem__"):
        reader.mark_unknown(owner)
    return UNKNOWN


def _look_up(reader: Interpreter, table: dict[Any, Any], method: str, key: Any, default: Any = None) -> Any:
    found = map_options(lambda option: lookup(table, option, default), key)
    if method == "pop":
        reader.store(table, key, ABSENT)
    elif method == "setdefault":
        reader.store(table, key, found)
    return found


def _update(reader: Interpreter, table: Any, args: list[Any], keywords: dict[Any, Any]) -> None:
    entries = keywords
    if args:
        entries = unpacked_keywords(args[0]) | keywords
    elif not keywords:  # clear() or popitem(): any key may have changed
        entries = {MORE: MORE}
    for key, value in entries.items():
        reader.store(table, key, value)
