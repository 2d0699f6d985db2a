"""Follows calls of the script's own functions and classes."""

import ast
from functools import partial
from typing import Any

from preflight.job.script.expressions import Expressions
from preflight.job.script.flow import Exit, Guard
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
)

DEPTH_LIMIT = 24
RANK_ZERO_DECORATORS = ("on_main_process", "on_local_main_process", "rank_zero_only", "master_only")


class Calls(Expressions):
    def __init__(self, until: float) -> None:
        super().__init__(until)
        self.followed: set[ast.AST] = set()
        self.exits = 0  # counts the calls that end the program without an error
        self._generators: dict[ast.AST, bool] = {}
        self._stack: list[ast.AST] = []

    def block(self, body: list[ast.stmt], scope: Scope) -> Exit:
        """Run statements, and say how they end."""
        raise NotImplementedError

    def call_library(self, target: LibraryObject, args: list[Any], keywords: dict[Any, Any], where: str) -> Any:
        """The result of a call of something that is not the script's own."""
        raise NotImplementedError

    def arguments_for(
        self, function: Function, args: list[Any], keywords: dict[Any, Any]
    ) -> tuple[list[Any], dict[Any, Any]]:
        """The arguments that a function gets through its decorators, when it is called with these."""
        raise NotImplementedError

    def may_have_generators(self) -> bool:
        """Whether any code that was read holds the word `yield`."""
        raise NotImplementedError

    def is_inside(self, function: Function) -> bool:
        """Whether a call of this function is being followed now."""
        return function.node in self._stack

    def call(self, target: Any, args: list[Any], keywords: dict[Any, Any], where: str) -> Any:
        """The result of calling any value."""
        if isinstance(target, Either):
            return self._call_any(target, args, keywords, where)
        if isinstance(target, Method):
            return self.call(target.function, [target.receiver, *args], keywords, where)
        if isinstance(target, Function):
            if self._is_generator(target.node):
                return self._start_generator(target, args, keywords, where)
            return self._follow(target, args, keywords, where)
        if isinstance(target, Class):
            return self.instance(target, args, keywords, where)
        if isinstance(target, LibraryObject) and target.cls and target.cls.member("__call__") is not ABSENT:
            return self.call(self.attribute(target, "__call__"), args, keywords, where)
        return self.call_library(target if isinstance(target, LibraryObject) else UNKNOWN, args, keywords, where)

    def call_back(self, function: Function | Method, known: dict[Any, Any] | None = None) -> None:
        """Follow a function that a library may call, with arguments of its own."""
        exits = self.exits  # one in a handler of signals is not on the script's way
        self.maybe(lambda: self.call(function, [], {**(known or {}), MORE: UNKNOWN}, ""))
        self.exits = exits

    def instance(self, cls: Class, args: list[Any], keywords: dict[Any, Any], where: str) -> LibraryObject:
        """Make an instance of one of the script's classes. One without a constructor is taken for a dataclass."""
        base_name = cls.base.name if cls.base else "object"
        instance = LibraryObject(f"{base_name}()")
        instance.cls = cls
        instance.is_instance = cls.member("__len__") is ABSENT and cls.member("__bool__") is ABSENT
        if isinstance(cls.member("__init__"), Function):
            self.call(self.attribute(instance, "__init__"), args, keywords, where)
            return instance
        for name in cls.fields:
            if cls.member(name) is not ABSENT:
                instance.attrs[name] = cls.member(name)
        if cls.base:
            self.call(LibraryObject(f"{instance.name}.__init__", owner=instance), args, keywords, where)
        else:
            instance.attrs |= dict(zip(cls.fields, args, strict=False)) | keywords
        if MORE in keywords or MORE in args:
            for name, value in instance.attrs.items():
                if name not in keywords:
                    instance.attrs[name] = either(value, UNKNOWN)
        self.call_post_init(instance, where)
        return instance

    def call_post_init(self, instance: LibraryObject, where: str) -> None:
        if instance.cls and isinstance(instance.cls.member("__post_init__"), Function):
            self.call(self.attribute(instance, "__post_init__"), [], {}, where)

    def _call_any(self, target: Either, args: list[Any], keywords: dict[Any, Any], where: str) -> Any:
        """Call each function that the target may be."""
        if all(isinstance(option, int) for option in target.options):
            if args or keywords:  # within a group, get_rank() is another number
                return UNKNOWN
            return target  # get_rank was looked up as the rank itself
        results: list[Any] = []

        def call_option(option: Any) -> None:
            results.append(self.call(option, args, keywords, where))

        for option in target.options:
            self.maybe(partial(call_option, option))
        return either(*results)

    def _is_generator(self, node: ast.AST) -> bool:
        if node not in self._generators:
            self._generators[node] = self.may_have_generators() and _yields(node)
        return self._generators[node]

    def _start_generator(self, function: Function, args: list[Any], keywords: dict[Any, Any], where: str) -> Any:
        """Follow a generator, whose body runs only if something asks for its items. A `with` surely does."""
        if "contextlib.contextmanager" not in function.decorators:
            self.maybe(lambda: self._follow(function, args, keywords, where))
            return UNKNOWN
        self._follow(function, args, keywords, where)
        return LibraryObject("contextlib.suppress()") if _swallows_errors(function.node) else UNKNOWN

    def _follow(self, function: Function, args: list[Any], keywords: dict[Any, Any], where: str) -> Any:
        """Run the body of one of the script's functions, and give what it returns."""
        node = function.node
        if self.is_inside(function):
            return UNKNOWN
        if len(self._stack) >= DEPTH_LIMIT:
            return self.call_library(UNKNOWN, args, keywords, where)
        scope = _bind(function, *self.arguments_for(function, args, keywords))
        guard = self.reach.guard
        if guard is None and any(decorator.endswith(RANK_ZERO_DECORATORS) for decorator in function.decorators):
            guard = Guard(scope.where(node), first=True)
        self.followed.add(node)
        self._stack.append(node)
        returns, exits = self.early_returns, self.exits
        with self.within(guard=guard):
            if isinstance(node, ast.Lambda):
                scope.returns.append(self.value(node.body, scope))
            elif self.block(node.body, scope) is None:
                scope.returns.append(None)
        self.early_returns = returns
        if self.exits > exits:  # the caller may not go on either
            self.early_returns += 1
            self.lose_certainty()
        self._stack.pop()
        return either(*scope.returns) if scope.returns else UNKNOWN


def _bind(function: Function, args: list[Any], keywords: dict[Any, Any]) -> Scope:
    """The scope of one call, with each parameter bound to its argument or its default."""
    scope = Scope(function.scope.file, function.scope.label, function.scope)
    declared = function.node.args
    positional = [arg.arg for arg in (*declared.posonlyargs, *declared.args)]
    names = [*positional, *(arg.arg for arg in declared.kwonlyargs)]
    has_more_args = MORE in args
    known_args = args[: args.index(MORE)] if has_more_args else args
    given = dict(zip(positional, known_args, strict=False)) | keywords
    for name in names:
        default = function.defaults.get(name, UNKNOWN)
        if has_more_args or MORE in keywords:
            default = either(default, UNKNOWN)
        scope.names[name] = given.get(name, default)
    if declared.vararg:
        scope.names[declared.vararg.arg] = (MORE,) if has_more_args else tuple(args[len(positional) :])
    if declared.kwarg:
        scope.names[declared.kwarg.arg] = {name: value for name, value in keywords.items() if name not in names}
    if function.cls and args:
        scope.names["super()"] = LibraryObject("super()", {Class: function.cls}, args[0])
    return scope


def _yields(node: ast.AST) -> bool:
    """Whether a function yields, leaving aside the functions that it defines."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Yield | ast.YieldFrom):
            return True
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) and _yields(child):
            return True
    return False


def _swallows_errors(generator: ast.AST) -> bool:
    """Whether a generator may go on after an error, as one must that suppresses those of a `with` block."""
    return any(isinstance(node, ast.ExceptHandler) and carries_on(node) for node in ast.walk(generator))


def carries_on(handler: ast.ExceptHandler) -> bool:
    """Whether the script may go on after an error that this handler catches."""
    if isinstance(handler.type, ast.Name) and handler.type.id == "KeyboardInterrupt":
        return False
    has_no_branches = all(isinstance(node, ast.Expr | ast.Raise | ast.Assign) for node in handler.body)
    always_raises = has_no_branches and isinstance(handler.body[-1], ast.Raise)
    return not always_raises
