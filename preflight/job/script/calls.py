"""Follows calls of the script's own functions and classes."""

import ast
from typing import Any

from preflight.job.script.expressions import Expressions
from preflight.job.script.flow import Exit, Guard
from preflight.job.script.values import ABSENT, MORE, UNKNOWN, Class, Either, Function, Method, Scope, Thing, either

DEPTH_LIMIT = 24
RANK_ZERO_DECORATORS = ("on_main_process", "on_local_main_process", "rank_zero_only", "master_only")
# These libraries' decorators fill in a function's parameters themselves.
ENTRY_DECORATORS = ("click.", "hydra.", "typer.", "draccus.", "pyrallis.", "tyro.", "gin.")


class Calls(Expressions):
    def __init__(self, until: float) -> None:
        super().__init__(until)
        self.followed: set[ast.AST] = set()
        self._stack: list[ast.AST] = []

    def block(self, body: list[ast.stmt], scope: Scope) -> Exit:
        raise NotImplementedError

    def call_library(self, target: Thing, args: list[Any], keywords: dict[Any, Any], where: str) -> Any:
        raise NotImplementedError

    def flags_for(self, command: Function) -> dict[str, Any]:
        raise NotImplementedError

    def call(self, target: Any, args: list[Any], keywords: dict[Any, Any], where: str) -> Any:
        if isinstance(target, Either):
            return self._call_any(target, args, keywords, where)
        if isinstance(target, Method):
            return self.call(target.function, [target.receiver, *args], keywords, where)
        if isinstance(target, Function):
            return self._follow(target, args, keywords, where)
        if isinstance(target, Class):
            return self.instance(target, args, keywords, where)
        if isinstance(target, Thing) and target.cls and target.cls.member("__call__") is not ABSENT:
            return self.call(self.attribute(target, "__call__"), args, keywords, where)
        return self.call_library(target if isinstance(target, Thing) else UNKNOWN, args, keywords, where)

    def call_back(self, function: Function | Method, known: dict[Any, Any] | None = None) -> None:
        """Follow a function that a library may call, with arguments of its own."""
        self.maybe(lambda: self.call(function, [], {**(known or {}), MORE: UNKNOWN}, ""))

    def instance(self, cls: Class, args: list[Any], keywords: dict[Any, Any], where: str) -> Thing:
        made = Thing(f"{cls.base.name if cls.base else 'object'}()")
        made.cls, made.made = cls, cls.member("__len__") is ABSENT and cls.member("__bool__") is ABSENT
        if isinstance(cls.member("__init__"), Function):
            self.call(self.attribute(made, "__init__"), args, keywords, where)
            return made
        made.attrs |= {name: value for name in cls.fields if (value := cls.member(name)) is not ABSENT}
        if cls.base:
            self.call(Thing(f"{made.name}.__init__", {}, made), args, keywords, where)
        else:
            made.attrs |= dict(zip(cls.fields, args, strict=False)) | keywords
        if MORE in keywords or MORE in args:
            made.attrs |= {name: either(value, UNKNOWN) for name, value in made.attrs.items() if name not in keywords}
        if isinstance(cls.member("__post_init__"), Function):
            self.call(self.attribute(made, "__post_init__"), [], {}, where)
        return made

    def _call_any(self, target: Either, args: list[Any], keywords: dict[Any, Any], where: str) -> Any:
        if all(isinstance(option, int) for option in target.options):
            return UNKNOWN if args or keywords else target  # get_rank(); within a group it is another number
        results: list[Any] = []
        for option in target.options:
            self.maybe(lambda chosen=option: results.append(self.call(chosen, args, keywords, where)))  # type: ignore[misc]
        return either(*results)

    def _follow(self, function: Function, args: list[Any], keywords: dict[Any, Any], where: str) -> Any:
        node = function.node
        if node in self._stack:
            return UNKNOWN
        if len(self._stack) >= DEPTH_LIMIT:
            return self.call_library(UNKNOWN, args, keywords, where)
        if any(mark.startswith(ENTRY_DECORATORS) for mark in function.marks):
            keywords = {**self.flags_for(function), **keywords, MORE: UNKNOWN}
        scope = _bind(function, args, keywords)
        guarded = any(mark.endswith(RANK_ZERO_DECORATORS) for mark in function.marks)
        guard = self.reach.guard or (Guard(scope.where(node), first=True) if guarded else None)
        self.followed.add(node)
        self._stack.append(node)
        returns = self.early_returns
        with self.within(guard=guard):
            if isinstance(node, ast.Lambda):
                scope.returns.append(self.value(node.body, scope))
            elif self.block(node.body, scope) is None:
                scope.returns.append(None)
        self.early_returns = returns
        self._stack.pop()
        return either(*scope.returns) if scope.returns else UNKNOWN


def _bind(function: Function, args: list[Any], keywords: dict[Any, Any]) -> Scope:
    scope, declared = Scope(function.scope.file, function.scope.label, function.scope), function.node.args
    positional = [arg.arg for arg in (*declared.posonlyargs, *declared.args)]
    names = [*positional, *(arg.arg for arg in declared.kwonlyargs)]
    given = dict(zip(positional, args[: args.index(MORE)] if MORE in args else args, strict=False)) | keywords
    for name in names:
        default = function.defaults.get(name, UNKNOWN)
        scope.names[name] = given.get(name, either(default, UNKNOWN) if MORE in args or MORE in keywords else default)
    if declared.vararg:
        scope.names[declared.vararg.arg] = (MORE,) if MORE in args else tuple(args[len(positional) :])
    if declared.kwarg:
        scope.names[declared.kwarg.arg] = {name: value for name, value in keywords.items() if name not in names}
    if function.cls and args:
        scope.names["super()"] = Thing("super()", {Class: function.cls}, args[0])
    return scope
