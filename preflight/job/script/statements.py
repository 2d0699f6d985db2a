"""Walks the script's statements in the order in which they would run."""

import ast
from typing import Any, cast

from preflight.job.script import values
from preflight.job.script.calls import Calls
from preflight.job.script.flow import Exit
from preflight.job.script.values import MORE, UNKNOWN, Class, Function, LibraryObject, Scope, options

EXITS = ("sys.exit", "builtins.exit", "builtins.quit", "os._exit")


class Statements(Calls):
    freezes = False  # whether it may freeze or recast some parameters by hand

    def __init__(self, until: float) -> None:
        super().__init__(until)
        self.classes: list[Class] = []

    def import_names(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        raise NotImplementedError

    def note_attribute(self, owner: Any, name: str, value: Any, where: str) -> None:
        raise NotImplementedError

    def block(self, body: list[ast.stmt], scope: Scope) -> Exit:
        for node in body:
            self.step()
            if ending := self._statement(node, scope):
                self.early_returns += ending == "return"
                return ending
        return None

    def _statement(self, node: ast.stmt, scope: Scope) -> Exit:
        match node:
            case ast.Assign(targets, value):
                result = self.value(value, scope)
                for target in targets:
                    self.assign(target, result, scope)
            case ast.Expr(value):
                return self._expression(value, scope)
            case ast.If(test, then, otherwise):
                sides = (lambda: self.block(then, scope)), (lambda: self.block(otherwise, scope))
                return self.branch(self.value(test, scope), scope.where(node), *sides)
            case ast.Import() | ast.ImportFrom():
                self.import_names(node, scope)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self.bind(node.name, self._decorated(self.function(node, scope), node.decorator_list, scope), scope)
            case ast.ClassDef():
                self.bind(node.name, self._class(node, scope), scope)
            case ast.AnnAssign(target, _, value) if value:
                self.assign(target, self.value(value, scope), scope)
            case ast.AugAssign(target, _, value):
                self.value(value, scope)
                self.assign(target, UNKNOWN, scope)
            case ast.Return(value):
                scope.returns.append(self.value(value, scope))
                return "return"
            case ast.Break() | ast.Continue():
                return "return"
            case ast.Raise():
                return "raise"
            case ast.For() | ast.AsyncFor() | ast.While():
                self._loop(node, scope)
            case ast.With() | ast.AsyncWith():
                return self._with(node, scope)
            case ast.Match(subject, cases):
                self.value(subject, scope)
                for case in cases:
                    self.branch(UNKNOWN, "", lambda body=case.body: self.block(body, scope), lambda: None)  # type: ignore[misc]
            case ast.Global(names) | ast.Nonlocal(names):
                scope.outer.update(names)
            case ast.Delete(targets):
                for target in targets:
                    self.assign(target, values.ABSENT if isinstance(target, ast.Subscript) else UNKNOWN, scope)
            case _ if hasattr(node, "handlers"):  # also `except*`, which Python 3.10 has no class for
                return self._try(cast(ast.Try, node), scope)
        return None

    def bind(self, name: str, value: Any, scope: Scope) -> None:
        if name in scope.outer and scope.parent:
            scope = scope.parent.holder(name) or scope.parent
        self.write(scope.names, name, value, optional=False)

    def assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                self.bind(name, value, scope)
            case ast.Tuple(parts) | ast.List(parts):
                for index, part in enumerate(parts):
                    self.assign(part, values.map_options(lambda whole, at=index: _part(whole, at, parts), value), scope)
            case ast.Starred(inner):
                self.assign(inner, UNKNOWN, scope)
            case ast.Attribute(owner, name):
                self.freezes |= name in ("requires_grad", "data") and value is not True
                holder = self.value(owner, scope)
                self.note_attribute(holder, name, value, scope.where(target))
                self.store(holder, name, value)
            case ast.Subscript(owner, key):
                self.store(self.value(owner, scope), self.value(key, scope), value)

    def store(self, owner: Any, key: Any, value: Any) -> None:
        """Set an attribute or an item."""
        for option in options(owner):
            if isinstance(option, list):
                option.append(MORE)
            elif isinstance(option, LibraryObject | Scope | Class | dict) and option not in (
                UNKNOWN,
                MORE,
                values.ABSENT,
            ):
                table = _table(option)
                if not values.is_scalar(key):
                    self.mark_unknown(table)
                else:
                    if isinstance(option, LibraryObject) and option.cls and option.cls.member(key) is not values.ABSENT:
                        table.setdefault(key, option.cls.member(key))
                    new = value if option is owner else values.either(value, table.get(key, values.ABSENT))
                    own = isinstance(option, Scope) or (isinstance(option, LibraryObject) and option.name == "object()")
                    self.write(table, key, new, optional=not own)

    def _expression(self, node: ast.expr, scope: Scope) -> Exit:
        self.value(node, scope)
        last = self.calls[-1] if isinstance(node, ast.Call) and self.calls else None
        if last and last.where == scope.where(node) and last.target.name in EXITS:
            return "raise" if last.args and values.truth(last.args[0]) else "return"
        return None

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While, scope: Scope) -> None:
        """Once, with what it assigns taken as possible."""
        self.value(node.test if isinstance(node, ast.While) else node.iter, scope)
        if not isinstance(node, ast.While):
            self.assign(node.target, UNKNOWN, scope)
        returned = len(scope.returns)
        self._forget_constants(node.body, scope)
        self.maybe(lambda: self.block(node.body, scope))
        self.maybe(lambda: self.block(node.orelse, scope))
        self.early_returns += len(scope.returns) > returned
        self.reach = self.reach._replace(certain=self.reach.certain and len(scope.returns) == returned)

    def _forget_constants(self, body: list[ast.stmt], scope: Scope) -> None:
        """Some of these statements may have run already, so the constants that they assign are no longer known."""
        for node in body:
            targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
            for target in (part for each in targets for part in getattr(each, "elts", [each])):
                simple = isinstance(getattr(target, "value", target), ast.Name)
                if target and simple and (not isinstance(target, ast.Name) or target.id in scope.names):
                    old = self.value(target, scope)
                    if not isinstance(old, LibraryObject) or old is UNKNOWN:
                        self.assign(target, values.either(old, UNKNOWN), scope)
            for part in ("body", "orelse", "handlers", "finalbody") if not hasattr(node, "decorator_list") else ():
                self._forget_constants(getattr(node, part, []), scope)

    def _with(self, node: ast.With | ast.AsyncWith, scope: Scope) -> Exit:
        before = self.reach.contexts
        for item in node.items:
            context = self.value(item.context_expr, scope)
            self.reach = self.reach._replace(contexts=(*self.reach.contexts, context))
            if item.optional_vars:
                self.assign(item.optional_vars, context if isinstance(context, LibraryObject) else UNKNOWN, scope)
        lenient = any(values.short_name(each) == "suppress" for each in self.reach.contexts[len(before) :])
        test = UNKNOWN if lenient else True
        ending = self.branch(test, "", lambda: self.block(node.body, scope), lambda: None)
        self.reach = self.reach._replace(contexts=before)
        return ending

    def _try(self, node: ast.Try, scope: Scope) -> Exit:
        """What stands in a `try` is certain only if a failure there still ends the job."""
        handlers = [handler for handler in node.handlers if _carries_on(handler)]

        def attempt() -> Exit:
            return self.block(node.body, scope) or self.block(node.orelse, scope)

        def recover() -> Exit:
            self._forget_constants(node.body, scope)
            endings = [self.block(handler.body, scope) for handler in handlers]
            return endings[0] if all(endings) else None

        ending = self.branch(UNKNOWN, "", attempt, recover) if handlers else attempt()
        return self.block(node.finalbody, scope) or ending

    def _decorated(self, function: Function, decorators: list[ast.expr], scope: Scope) -> Any:
        result: Any = function
        for node in reversed(decorators):
            decorator = self.value(node, scope)
            if isinstance(decorator, Function):
                wrapped = self.call(decorator, [result], {}, scope.where(node))
                result = wrapped if isinstance(wrapped, Function) else result
            elif isinstance(decorator, LibraryObject):
                result.decorators.add(decorator.name.removeprefix("builtins."))
        return result

    def _class(self, node: ast.ClassDef, scope: Scope) -> Class:
        inner = Scope(scope.file, scope.label, scope)
        with self.permanently():
            self.block(node.body, inner)
        fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
        annotations = {each.target.id: each.annotation for each in fields if isinstance(each.target, ast.Name)}
        made = Class([self.value(base, scope) for base in node.bases], inner.names, annotations)
        if made.base and made.base.library == "enum":
            made.members = dict.fromkeys(made.members, UNKNOWN)
        for member in inner.names.values():
            if isinstance(member, Function) and member.scope is inner:
                member.scope, member.cls = scope, made  # a method doesn't see its class's names
        self.classes.append(made)
        return made


def _table(owner: LibraryObject | Scope | Class | dict[Any, Any]) -> dict[Any, Any]:
    if isinstance(owner, dict):
        return owner
    return (
        owner.attrs if isinstance(owner, LibraryObject) else owner.names if isinstance(owner, Scope) else owner.members
    )


def _part(whole: Any, index: int, parts: list[ast.expr]) -> Any:
    if isinstance(whole, LibraryObject) and whole.library == "unsloth" and index == 0:
        return whole  # (model, tokenizer)
    if not isinstance(whole, list | tuple) or index >= len(whole) or MORE in whole[: index + 1]:
        return UNKNOWN
    return UNKNOWN if any(isinstance(part, ast.Starred) for part in parts[:index]) else whole[index]


def _carries_on(handler: ast.ExceptHandler) -> bool:
    interrupt = isinstance(handler.type, ast.Name) and handler.type.id == "KeyboardInterrupt"
    straight = all(isinstance(node, ast.Expr | ast.Raise | ast.Assign) for node in handler.body)
    return not interrupt and not (straight and isinstance(handler.body[-1], ast.Raise))
