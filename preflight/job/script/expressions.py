"""The value of an expression, as far as constants and the job's flags decide it."""

import ast
import builtins
import operator
import os
from collections.abc import Callable
from typing import Any

from preflight.job import vocabulary
from preflight.job.script import values
from preflight.job.script.flow import Flow, choose
from preflight.job.script.values import (
    ABSENT,
    MORE,
    UNKNOWN,
    Class,
    Either,
    Function,
    LibraryObject,
    Method,
    Scope,
    either,
    fold_constant,
    map_options,
    truth,
)

BUILTINS = frozenset(vars(builtins))
ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


class Expressions(Flow):
    def call(self, target: Any, args: list[Any], keywords: dict[Any, Any], where: str) -> Any:
        raise NotImplementedError

    def library_attribute(self, owner: LibraryObject, name: str) -> Any:
        raise NotImplementedError

    def assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        raise NotImplementedError

    def value(self, node: ast.expr | None, scope: Scope) -> Any:
        """Evaluate an expression."""
        self.step()
        match node:
            case ast.Name(name):
                return self._named(name, scope)
            case ast.Constant(constant):
                return constant if values.is_scalar(constant) else UNKNOWN
            case ast.Attribute(owner, name):
                return self.attribute(self.value(owner, scope), name)
            case ast.Call(target, args, keywords):
                function = self.value(target, scope)
                if isinstance(function, LibraryObject) and function.name == "builtins.super":
                    return self._named("super()", scope)
                if isinstance(function, LibraryObject) and function.name == "builtins.globals":
                    return LibraryObject(values.ATTRIBUTES, owner=scope.module())
                if isinstance(function, LibraryObject) and function.name == "builtins.exec":
                    self.doubt_constants(scope.module())
                if keywords:
                    self.keyword_nodes.setdefault(scope.where(node), keywords)
                named = self._mapping([(each.arg, each.value) for each in keywords], scope)
                return self.call(function, self._items(args, scope), named, scope.where(node))
            case ast.Compare(left, [relation], [right]):
                return map_options(
                    lambda a, b: _compare(relation, a, b), self.value(left, scope), self.value(right, scope)
                )
            case ast.Subscript(owner, key):
                return map_options(_item, self.value(owner, scope), self.value(key, scope))
            case ast.BoolOp(op, parts):
                return self._logic(isinstance(op, ast.And), parts, scope)
            case ast.UnaryOp(ast.Not(), operand):
                return map_options(_negated, self.value(operand, scope))
            case ast.UnaryOp(ast.USub(), operand):
                return fold_constant(operator.neg, self.value(operand, scope))
            case ast.BinOp(left, op, right):
                return _arithmetic(op, self.value(left, scope), self.value(right, scope))
            case ast.List(items) | ast.Set(items):
                return self._items(items, scope)
            case ast.Tuple(items):
                return tuple(self._items(items, scope))
            case ast.Dict(keys, items):
                return self._mapping(list(zip(keys, items, strict=True)), scope)
            case ast.JoinedStr(parts):
                return fold_constant(lambda *texts: "".join(map(str, texts)), *self._items(parts, scope))
            case ast.FormattedValue(inner, -1, None) | ast.Await(inner):
                return self.value(inner, scope)
            case ast.IfExp(test, then, otherwise):
                return self._choice(self.value(test, scope), scope.where(node), scope, then, otherwise)
            case ast.Lambda():
                return self.function(node, scope)
            case ast.NamedExpr(target, inner):
                result = self.value(inner, scope)
                self.assign(target, result, scope)
                return result
            case ast.Slice(start, stop, None):
                return fold_constant(slice, self.value(start, scope), self.value(stop, scope))
            case None:
                return None
        return self._unknown_expression(node, scope)

    def function(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda, scope: Scope) -> Function:
        """Define a function, and evaluate its defaults."""
        function = Function(node, scope)
        args = node.args
        positional = [*args.posonlyargs, *args.args]
        last_positional = zip(reversed(positional), reversed(args.defaults), strict=False)
        keyword_only = zip(args.kwonlyargs, args.kw_defaults, strict=True)
        for parameter, default in (*last_positional, *keyword_only):
            if default:
                function.defaults[parameter.arg] = self.value(default, scope)
        return function

    def doubt_constants(self, module: Scope) -> None:
        """Make a module's numbers and texts uncertain, since code that we can't follow may have set them anew."""
        for name, value in list(module.names.items()):
            if values.is_scalar(value) and name != "*" and not name.startswith("__"):
                self.write(module.names, name, either(value, UNKNOWN), optional=False)

    def attribute(self, owner: Any, name: str) -> Any:
        """The value of `owner.name`."""
        if isinstance(owner, Either):
            return map_options(lambda option: self.attribute(option, name), owner)
        if isinstance(owner, Scope):
            return owner.names.get(name, LibraryObject(f"?.{name}"))
        if isinstance(owner, Class):
            return self.member(owner, owner, name)
        if isinstance(owner, str | list | dict):
            return LibraryObject(f"builtins.method.{name}", owner=owner)
        if not isinstance(owner, LibraryObject):
            return LibraryObject(f"?.{name}", owner=owner)
        if name in owner.attrs:
            return owner.attrs[name]
        if owner.name == "super()":
            return self.member(owner.owner, owner.attrs[Class], name, after=True)
        if owner.cls and (owner.cls.member(name) is not ABSENT):
            return self.member(owner, owner.cls, name)
        if owner.name == "torch" and name.removeprefix("torch.") in vocabulary.DTYPES:
            return f"torch.{vocabulary.dtype(name)}"
        return self.library_attribute(owner, name)

    def member(self, receiver: Any, cls: Class, name: str, after: bool = False) -> Any:
        """Look a name up in a class of the script's, and bind it. With `after`, look as super() does in `cls`."""
        on_instance = isinstance(receiver, LibraryObject)
        actual_class = cls
        if on_instance and receiver.cls:
            actual_class = receiver.cls
        found = actual_class.member(name, cls if after else None)
        if found is ABSENT:  # so it is inherited from a library
            base = (actual_class.base or UNKNOWN).name
            if on_instance:
                base += "()"
            return LibraryObject(f"{base}.{name}", owner=receiver)
        if not isinstance(found, Function) or "staticmethod" in found.decorators:
            return found
        if "classmethod" in found.decorators:
            return Method(found, actual_class)
        if getter := found.getter():
            return self.call(getter, [receiver], {}, "")
        if found.decorators & {"property", "functools.cached_property"}:
            return self.call(found, [receiver], {}, "")
        return Method(found, receiver) if on_instance else found

    def _named(self, name: str, scope: Scope) -> Any:
        """The value of a name: the script's own, a built-in, or perhaps one from `from library import *`."""
        if holder := scope.holder(name):
            return holder.names[name]
        if name in BUILTINS:
            return LibraryObject(f"builtins.{name}")
        if starred := scope.holder("*"):
            return LibraryObject(f"{starred.names['*']}.{name}")
        return LibraryObject(f"?.{name}")

    def _items(self, nodes: list[ast.expr], scope: Scope) -> list[Any]:
        """Evaluate the items of a list or the arguments of a call, with `*` unpacked."""
        items: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                inner = self.value(node.value, scope)
                items += inner if isinstance(inner, list | tuple) and len(inner) < values.MOST_ITEMS else [MORE]
            else:
                items.append(self.value(node, scope))
        return items

    def _mapping(self, pairs: list[tuple[Any, ast.expr]], scope: Scope) -> dict[Any, Any]:
        """Evaluate the entries of a dict or the keywords of a call, with `**` unpacked."""
        mapping: dict[Any, Any] = {}
        for name, node in pairs:
            key = self.value(name, scope) if isinstance(name, ast.expr) else name
            item = self.value(node, scope)
            if name is None:
                mapping |= unpacked_keywords(item)
            else:
                mapping[key if values.is_scalar(key) else MORE] = item
        return mapping

    def _logic(self, conjunction: bool, parts: list[ast.expr], scope: Scope) -> Any:
        """Evaluate a chain of `and`, or else of `or`."""
        left = self.value(parts[0], scope)
        short_circuits = truth(left) is (not conjunction)
        if len(parts) == 1 or short_circuits:
            return left
        with self.within(certain=self.reach.certain and truth(left) is conjunction):
            right = self._logic(conjunction, parts[1:], scope)

        def combine(one: Any, other: Any) -> Any:
            if truth(one) is not None:
                return other if truth(one) is conjunction else one
            if conjunction and truth(other) is False:  # `anything and False` is one of the false values
                return either(other, False, 0, None, "")
            return either(one, other)

        return map_options(combine, left, right)

    def _choice(self, test: Any, where: str, scope: Scope, *sides: ast.expr) -> Any:
        """Evaluate a conditional expression."""
        results = [UNKNOWN, UNKNOWN]

        def side(index: int) -> None:
            results[index] = self.value(sides[index], scope)

        self.branch(test, where, lambda: side(0), lambda: side(1))
        return choose(test, *results)

    def _unknown_expression(self, node: ast.expr, scope: Scope) -> Any:
        """Follow the calls inside an expression whose value we don't compute."""
        if isinstance(node, ast.Yield | ast.YieldFrom):
            scope.returns.append(UNKNOWN)
        if isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
            scope = Scope(scope.file, scope.label, scope)
            for loop in node.generators:
                self.value(loop.iter, scope)
                self.assign(loop.target, UNKNOWN, scope)
        with self.within(certain=False):
            for child in ast.iter_child_nodes(node):
                if isinstance(child, ast.expr):
                    self.value(child, scope)
        return UNKNOWN


def unpacked_keywords(value: Any) -> dict[Any, Any]:
    """What `**value` passes."""
    choices = [option if isinstance(option, dict) else {MORE: UNKNOWN} for option in values.options(value)]
    keywords = {}
    for choice in choices:
        for key in choice:
            keywords[key] = either(*(other.get(key, ABSENT) for other in choices))
    return keywords


def lookup(table: dict[Any, Any], key: Any, default: Any) -> Any:
    """The value of `table.get(key, default)`."""
    if not values.is_scalar(key):
        return either(*table.values(), UNKNOWN)
    missing = either(default, UNKNOWN) if MORE in table else default
    return map_options(lambda found: missing if found is ABSENT else found, table.get(key, ABSENT))


def joined_path(*parts: Any) -> Any:
    """What os.path.join gives. Of a path in an unknown folder, the file's name is kept."""
    path = fold_constant(os.path.join, *parts)
    if path is UNKNOWN and isinstance(parts[-1], str):
        return LibraryObject("?", {"name": os.path.basename(parts[-1])})
    return path


def _item(owner: Any, key: Any) -> Any:
    """The value of `owner[key]`."""
    if isinstance(owner, dict):
        return lookup(owner, key, UNKNOWN)
    if isinstance(owner, LibraryObject) and "." in owner.name[:200]:
        item = LibraryObject(f"{owner.name}[]")
        item.item_of = (owner, key)
        return item
    if not isinstance(owner, list | tuple | str) or not isinstance(key, int | slice):
        return UNKNOWN
    if any(item is MORE for item in owner) and not _is_within_known_part(owner, key):
        return UNKNOWN
    try:
        return owner[key]
    except (IndexError, TypeError):
        return UNKNOWN


def _is_within_known_part(items: Any, key: int | slice) -> bool:
    """Whether an index or a slice stays before a tuple's MORE. In a list, that may stand for any change."""
    if not isinstance(items, tuple):
        return False
    known = items.index(MORE)
    if isinstance(key, int):
        return 0 <= key < known
    return all(isinstance(end, int) and 0 <= end <= known for end in (key.start or 0, key.stop))


def _negated(value: Any) -> Any:
    return UNKNOWN if truth(value) is None else not truth(value)


def _arithmetic(op: ast.operator, left: Any, right: Any) -> Any:
    if isinstance(op, ast.Add):
        return fold_constant(operator.add, left, right)
    if isinstance(op, ast.BitOr) and isinstance(left, dict):
        return left | unpacked_keywords(right)
    if isinstance(op, ast.Div) and isinstance(right, str):
        return joined_path(left, right)

    def on_numbers(one: Any, other: Any) -> Any:
        if type(op) in ARITHMETIC and isinstance(one, int | float) and isinstance(other, int | float):
            return ARITHMETIC[type(op)](one, other)
        return UNKNOWN

    return fold_constant(on_numbers, left, right)


def _compare(test: ast.cmpop, left: Any, right: Any) -> Any:
    match test:
        case ast.IsNot():
            return map_options(_negated, _compare(ast.Is(), left, right))
        case ast.NotIn():
            return map_options(_negated, _compare(ast.In(), left, right))
        case ast.In() if isinstance(right, dict):
            entry = lookup(right, left, default=MORE)  # no entry's value is MORE
            return map_options(lambda found: UNKNOWN if found is UNKNOWN else found is not MORE, entry)
        case ast.In():
            return fold_constant(operator.contains, right, left)
        case ast.Is():
            both_known = all(not isinstance(side, LibraryObject) or side.is_instance for side in (left, right))
            is_singleton = right is None or isinstance(right, bool)
            return left is right if both_known and is_singleton else UNKNOWN
    return fold_constant(COMPARISONS[type(test)], left, right)
