"""What a name in the script may stand for: a plain constant, a list, tuple or dict of values, or one of these."""

import ast
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from preflight.facts.training import Setting

ATTRIBUTES = "?.__dict__"  # the name of an object's dict, of which we know only what is put in
MOST_OPTIONS = 6
MOST_ITEMS = 4096  # in a constant that is computed with, or characters in one that is built


class LibraryObject:
    """Something of a library's, known by how it was reached: "transformers.Trainer().model". "?" is anything."""

    def __init__(self, name: str, attrs: dict[Any, Any] | None = None, owner: Any = None) -> None:
        self.name = name
        self.attrs = attrs or {}  # the keywords that made it, and what was assigned to it
        self.owner = owner  # what it is an attribute of
        self.item_of: tuple[LibraryObject, Any] | None = None  # of `whole[key]`, those two
        self.cls: Class | None = None  # for an instance of the script's own class
        self.is_instance = False  # an instance, so it is true and not None
        self.parsed = False  # it holds the command line's flags

    @property
    def library(self) -> str:
        """The first part of its name, as in "transformers"."""
        return self.name.partition(".")[0].removesuffix("()")

    @property
    def short_name(self) -> str:
        """The last part of its name, as in "Trainer"."""
        return self.name.rpartition(".")[2].removesuffix("()")


UNKNOWN = LibraryObject("?")
MORE = LibraryObject("?")  # as a key or an item: there may be others
ABSENT = LibraryObject("?")  # as an option: the key may not be there


class Either:
    """One of these, depending on something that only the run will tell."""

    def __init__(self, options: Iterable[Any]) -> None:
        self.options = tuple(options)


class Ranked(Either):
    """A value that depends on the rank: the first option on rank 0, and the second on another rank."""


class FlagText(str):
    """A flag's value or default, which remembers the flag."""

    origin: Setting


class FlagNumber(int):
    """The same for a whole number."""

    origin: Setting


class ConfigNode(dict[Any, Any]):
    """OmegaConf's DictConfig, whose keys are attributes too."""

    def __init__(self, entries: dict[Any, Any]) -> None:
        super().__init__(entries)
        self.at_first = dict(entries)
        self.references: dict[Any, str] = {}  # the text of each entry that was expanded, as in "${data.size}"
        self.family: list[ConfigNode] = [self]  # all the nodes of its config
        self.unexpanded: Any = None  # of a top node, the section that it was made of

    def is_unchanged(self) -> bool:
        """Whether the script has left all of its config as it was."""
        for node in self.family:
            if node.keys() != node.at_first.keys() or any(node[key] is not node.at_first[key] for key in node):
                return False
        return True


class Decorator(NamedTuple):
    """A library's decorator, and the file in which it is applied."""

    value: LibraryObject
    file: Path


class Scope:
    """The names of a module, a class body or one call of a function."""

    def __init__(self, file: Path, label: str, parent: "Scope | None" = None, package: str = "") -> None:
        self.names: dict[str, Any] = {}
        self.file, self.label, self.parent = file, label, parent
        self.package: str = parent.package if parent else package
        self.outer: set[str] = set()  # declared global or nonlocal
        self.returns: list[Any] = []

    def holder(self, name: str) -> "Scope | None":
        """The nearest scope that has this name."""
        scope: Scope | None = self
        while scope and name not in scope.names:
            scope = scope.parent
        return scope

    def module(self) -> "Scope":
        """The scope of the module that this one is in."""
        return self.parent.module() if self.parent else self

    def where(self, node: ast.AST) -> str:
        """A place in the script, as in "train.py:3"."""
        return f"{self.label}:{getattr(node, 'lineno', 0)}"


class Function:
    """A function or a lambda of the script's own."""

    def __init__(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda, scope: Scope) -> None:
        self.node, self.scope = node, scope
        self.defaults: dict[str, Any] = {}
        self.decorators: set[str] = set()  # its decorators from libraries, as in "staticmethod" or "click.command"
        self.applied: list[Decorator] = []  # the same, from the innermost
        self.cls: Class | None = None  # whose method it is

    def decorate(self, decorator: Decorator) -> None:
        self.decorators.add(decorator.value.name.removeprefix("builtins."))
        self.applied.append(decorator)

    def getter(self) -> "Function | None":
        """Of a property's setter, the function that reads that property."""
        for decorator in self.applied:
            if decorator.value.short_name == "setter" and isinstance(decorator.value.owner, Function):
                return decorator.value.owner
        return None

    def is_decorated_by(self, prefixes: tuple[str, ...]) -> bool:
        return any(decorator.startswith(prefixes) for decorator in self.decorators)


class Method:
    """A function that is bound to its instance or class."""

    def __init__(self, function: Function, receiver: Any) -> None:
        self.function, self.receiver = function, receiver


class Class:
    """A class of the script's own."""

    def __init__(self, bases: list[Any], members: dict[str, Any], annotations: dict[str, ast.expr]) -> None:
        self.members = members
        self.scope: Scope | None = None  # in which its annotations are to be read
        own_bases = [base for base in bases if isinstance(base, Class)]
        self.mro: list[Class] = [self]  # itself and its ancestors in the script, in the order of lookup
        self.library_bases: list[LibraryObject] = []
        for base in own_bases:
            self.mro += base.mro
            self.library_bases += base.library_bases
        self.mro = list(dict.fromkeys(self.mro))
        for base in bases:
            if isinstance(base, LibraryObject):
                if base.library not in ("builtins", "abc", "typing"):
                    self.library_bases.append(base)
            elif not isinstance(base, Class):
                self.library_bases.append(UNKNOWN)
        del self.library_bases[MOST_OPTIONS:]
        self.base = self.library_bases[0] if self.library_bases else None

        self.fields: dict[str, ast.expr] = {}  # the annotated names, as a dataclass has them
        for base in reversed(own_bases):
            self.fields |= base.fields
        self.fields |= annotations

    def member(self, name: str, after: "Class | None" = None) -> Any:
        """Look a name up, or give ABSENT. The search starts behind `after`, as that of super() does."""
        classes = self.mro
        if after is not None and after in classes:
            classes = classes[classes.index(after) + 1 :]
        for cls in classes:
            if name in cls.members:
                return cls.members[name]
        return ABSENT


def short_name(value: Any) -> str:
    """The last part of a library object's name; empty for any other value."""
    return value.short_name if isinstance(value, LibraryObject) else ""


def options(value: Any) -> tuple[Any, ...]:
    """All that a value may be."""
    if not isinstance(value, Either):
        return (value,)
    found: list[Any] = []
    for option in value.options:
        found += options(option)
    return tuple(found)


def reachable(roots: Iterable[Any]) -> list[Any]:
    """The objects and containers that code can get hold of, given these values."""
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending and len(found) < MOST_ITEMS:
        item = pending.pop()
        if is_scalar(item) or id(item) in found:
            continue
        found[id(item)] = item
        if isinstance(item, Either):
            pending += item.options
        elif isinstance(item, list | tuple):
            pending += item
        elif isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, LibraryObject) and (item.cls or item.short_name.endswith("Trainer")):
            pending += item.attrs.values()
    return list(found.values())


def same(one: Any, other: Any) -> bool:
    """Whether both are one object, or equal constants of one type."""
    return one is other or (is_scalar(one) and type(one) is type(other) and one == other)


def either(*values: Any) -> Any:
    """A value that may be any of these."""
    if all(same(values[0], value) for value in values):
        return values[0]
    distinct: list[Any] = []
    for option in options(Either(values)):
        if not any(same(option, known) for known in distinct):
            distinct.append(option)
    if len(distinct) > MOST_OPTIONS:
        distinct[MOST_OPTIONS - 1 :] = [UNKNOWN]
    return Either(distinct)


def ranked(first: Any, other: Any) -> Any:
    """A value that is `first` on rank 0 and `other` elsewhere."""
    if same(first, other):
        return first
    return Ranked((on_rank(first, 0), on_rank(other, 1)))


def on_rank(value: Any, rank: int) -> Any:
    """What a value is on rank 0, or on the other rank (1)."""
    return value.options[rank] if isinstance(value, Ranked) else value


def is_scalar(value: Any) -> bool:
    """Whether it is None, a string or a number."""
    return value is None or isinstance(value, str | int | float)


def is_constant(value: Any) -> bool:
    """Whether it is known in full, and small."""
    pending = [value]
    budget = MOST_ITEMS
    while pending:
        item = pending.pop()
        if is_scalar(item):
            continue
        if not isinstance(item, list | tuple | dict):
            return False
        budget -= len(item) + 1
        if budget <= 0:
            return False
        pending += item
        if isinstance(item, dict):
            pending += item.values()
    return True


def truth(value: Any) -> bool | None:
    """What bool() gives for a value; None where only the run will tell."""
    if isinstance(value, Either):
        truths = {truth(option) for option in value.options}
        return truths.pop() if len(truths) == 1 else None
    if isinstance(value, LibraryObject):
        return value.is_instance or None
    if isinstance(value, list | tuple | dict) and any(item is MORE for item in value):
        return None
    if isinstance(value, dict) and any(ABSENT in options(item) for item in value.values() if isinstance(item, Either)):
        return None
    return bool(value)


def map_options(function: Callable[..., Any], *values: Any) -> Any:
    """Apply a function to every combination of options."""
    if any(isinstance(value, Ranked) for value in values):
        first = map_options(function, *(on_rank(value, 0) for value in values))
        other = map_options(function, *(on_rank(value, 1) for value in values))
        return ranked(first, other)
    if sum(isinstance(value, Either) for value in values) > 2:  # too many combinations
        return UNKNOWN
    combinations = itertools.product(*map(options, values))
    return either(*(function(*chosen) for chosen in combinations))


def fold_constant(function: Callable[..., Any], *values: Any) -> Any:
    """Compute with constants. The function is always one of ours."""

    def compute(*chosen: Any) -> Any:
        if not all(map(is_constant, chosen)):
            return UNKNOWN
        try:
            result = function(*chosen)
        except (TypeError, ValueError, ArithmeticError, LookupError, AttributeError):
            return UNKNOWN
        too_large = isinstance(result, int) and abs(result) > 2**64
        too_long = isinstance(result, str | list | tuple) and len(result) > MOST_ITEMS
        if too_large or too_long:
            return UNKNOWN
        return result

    return map_options(compute, *values)


def with_origin(value: Any, origin: Setting) -> Any:
    """Make a string or a whole number remember the flag that it comes from."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        return value
    remembered = FlagText(value) if isinstance(value, str) else FlagNumber(value)
    remembered.origin = origin
    return remembered


def plain(value: Any) -> Any:
    """A constant without its memory of flags, and sharing nothing with the reader."""
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, FlagText):
        return str(value)
    if isinstance(value, FlagNumber):
        return int(value)
    return value
