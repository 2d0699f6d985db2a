"""What a name in the script may stand for: a plain constant, a list, tuple or dict of values, or one of these."""

import ast
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from preflight.facts.training import Setting

MOST_OPTIONS = 6
MOST_ITEMS = 4096  # in a constant that is computed with, or characters in one that is built


class Thing:
    """Something of a library's, known by how it was reached: "transformers.Trainer().model". "?" is anything."""

    def __init__(self, name: str, attrs: dict[Any, Any] | None = None, owner: Any = None) -> None:
        self.name = name
        self.attrs = attrs or {}  # the keywords that made it, and what was assigned to it
        self.owner = owner  # what it is an attribute of
        self.cls: Class | None = None  # for an instance of the script's own class
        self.made = False  # an instance, so it is true and not None
        self.parsed = False  # it holds the command line's flags

    @property
    def library(self) -> str:
        return self.name.partition(".")[0].removesuffix("()")

    @property
    def last(self) -> str:
        return self.name.rpartition(".")[2].removesuffix("()")


UNKNOWN = Thing("?")
MORE = Thing("?")  # as a key or an item: there may be others
ABSENT = Thing("?")  # as an option: the key may not be there


class Either:
    """One of these, depending on something that only the run will tell."""

    def __init__(self, options: Iterable[Any]) -> None:
        self.options = tuple(options)


class Ranked(Either):
    """The first option on rank 0, and the second on another rank."""


class Text(str):
    """A flag's value or default, which remembers the flag."""

    origin: Setting


class Number(int):
    origin: Setting


class Scope:
    """The names of a module, a class body or one call of a function."""

    def __init__(self, file: Path, label: str, parent: "Scope | None" = None, package: str = "") -> None:
        self.names: dict[str, Any] = {}
        self.file, self.label, self.parent = file, label, parent
        self.package: str = parent.package if parent else package
        self.outer: set[str] = set()  # declared global or nonlocal
        self.returns: list[Any] = []

    def holder(self, name: str) -> "Scope | None":
        scope: Scope | None = self
        while scope and name not in scope.names:
            scope = scope.parent
        return scope

    def where(self, node: ast.AST) -> str:
        return f"{self.label}:{getattr(node, 'lineno', 0)}"


class Function:
    def __init__(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda, scope: Scope) -> None:
        self.node, self.scope = node, scope
        self.defaults: dict[str, Any] = {}
        self.marks: set[str] = set()  # its decorators from libraries, as in "staticmethod" or "click.command"
        self.cls: Class | None = None  # whose method it is


class Method:
    def __init__(self, function: Function, receiver: Any) -> None:
        self.function, self.receiver = function, receiver


class Class:
    """One of the script's own."""

    def __init__(self, bases: list[Any], members: dict[str, Any], annotations: dict[str, ast.expr]) -> None:
        self.members = members
        own = [base for base in bases if isinstance(base, Class)]
        self.line: list[Class] = list(dict.fromkeys([self, *(each for base in own for each in base.line)]))
        self.fields: dict[str, ast.expr] = {k: v for base in own[::-1] for k, v in base.fields.items()} | annotations
        others = [base if isinstance(base, Thing) else UNKNOWN for base in bases if not isinstance(base, Class)]
        self.foreign: list[Thing] = [each for base in own for each in base.foreign]  # its bases from libraries
        self.foreign += [base for base in others if base.library not in ("builtins", "abc", "typing")]
        del self.foreign[MOST_OPTIONS:]
        self.base = self.foreign[0] if self.foreign else None

    def member(self, name: str, after: "Class | None" = None) -> Any:
        line = self.line[self.line.index(after) + 1 :] if after and after in self.line else self.line
        return next((each.members[name] for each in line if name in each.members), ABSENT)


def options(value: Any) -> tuple[Any, ...]:
    return tuple(leaf for each in value.options for leaf in options(each)) if isinstance(value, Either) else (value,)


def reachable(roots: Iterable[Any]) -> list[Any]:
    """The objects and containers that code can get hold of, given these values."""
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending and len(found) < MOST_ITEMS:
        item = pending.pop()
        if scalar(item) or id(item) in found:
            continue
        found[id(item)] = item
        if isinstance(item, Either):
            pending += item.options
        elif isinstance(item, list | tuple):
            pending += item
        elif isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, Thing) and (item.cls or item.last.endswith("Trainer")):
            pending += item.attrs.values()
    return list(found.values())


def same(one: Any, other: Any) -> bool:
    return one is other or (scalar(one) and type(one) is type(other) and one == other)


def either(*values: Any) -> Any:
    if all(same(values[0], value) for value in values):
        return values[0]
    distinct: list[Any] = []
    for option in (option for value in values for option in options(value)):
        if not any(same(option, known) for known in distinct):
            distinct.append(option)
    return Either([*distinct[: MOST_OPTIONS - 1], UNKNOWN] if len(distinct) > MOST_OPTIONS else distinct)


def ranked(first: Any, other: Any) -> Any:
    return first if same(first, other) else Ranked((on_rank(first, 0), on_rank(other, 1)))


def on_rank(value: Any, rank: int) -> Any:
    return value.options[rank] if isinstance(value, Ranked) else value


def scalar(value: Any) -> bool:
    return value is None or isinstance(value, str | int | float)


def constant(value: Any) -> bool:
    """Whether it is known in full, and small."""
    pending, budget = [value], MOST_ITEMS
    while pending:
        item = pending.pop()
        if isinstance(item, list | tuple | dict) and (budget := budget - len(item) - 1) > 0:
            pending += [*item, *item.values()] if isinstance(item, dict) else item
        elif not scalar(item):
            return False
    return True


def truth(value: Any) -> bool | None:
    if isinstance(value, Either):
        truths = {truth(option) for option in value.options}
        return truths.pop() if len(truths) == 1 else None
    if isinstance(value, Thing):
        return value.made or None
    if isinstance(value, list | tuple | dict) and any(item is MORE for item in value):
        return None
    if isinstance(value, dict) and any(ABSENT in options(item) for item in value.values() if isinstance(item, Either)):
        return None
    return bool(value)


def each(function: Callable[..., Any], *values: Any) -> Any:
    """Apply a function to every combination of options."""
    if any(isinstance(value, Ranked) for value in values):
        return ranked(*(each(function, *(on_rank(value, rank) for value in values)) for rank in (0, 1)))
    if sum(isinstance(value, Either) for value in values) > 2:
        return UNKNOWN
    return either(*(function(*chosen) for chosen in itertools.product(*map(options, values))))


def fold(function: Callable[..., Any], *values: Any) -> Any:
    """Compute with constants. The function is always one of ours."""

    def compute(*chosen: Any) -> Any:
        try:
            result = function(*chosen) if all(map(constant, chosen)) else UNKNOWN
        except (TypeError, ValueError, ArithmeticError, LookupError, AttributeError):
            return UNKNOWN
        large = abs(result) > 2**64 if isinstance(result, int) else False
        return UNKNOWN if large or (isinstance(result, str | list | tuple) and len(result) > MOST_ITEMS) else result

    return each(compute, *values)


def tagged(value: Any, origin: Setting) -> Any:
    if isinstance(value, bool) or not isinstance(value, str | int):
        return value
    remembered = Text(value) if isinstance(value, str) else Number(value)
    remembered.origin = origin
    return remembered


def plain(value: Any) -> Any:
    """A constant without its memory of flags, and sharing nothing with the reader."""
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, Text) else int(value) if isinstance(value, Number) else value
