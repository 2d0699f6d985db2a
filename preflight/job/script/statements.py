"""Walks the script's statements in the order in which they would run."""

import ast
from functools import partial
from typing import Any, cast

from preflight.job.script import values
from preflight.job.script.calls import Calls, carries_on
from preflight.job.script.expressions import unpacked_keywords
from preflight.job.script.flow import Exit
from preflight.job.script.values import MORE, UNKNOWN, Class, Function, LibraryObject, Scope, options

EXITS = ("sys.exit", "builtins.exit", "builtins.quit", "os._exit")
Holder = LibraryObject | Scope | Class | dict[Any, Any]  # what has attributes or items to set


class Statements(Calls):
    freezes = False  # whether it may freeze or recast some parameters by hand

    def __init__(self, until: float) -> None:
        super().__init__(until)
        self.classes: list[Class] = []
        self.decorated: list[Function] = []  # by a library

    def import_names(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        """Run an import statement."""
        raise NotImplementedError

    def note_attribute(self, owner: Any, name: str, value: Any, where: str) -> None:
        """Take note of an assignment to an attribute, before it is stored."""
        raise NotImplementedError

    def block(self, body: list[ast.stmt], scope: Scope) -> Exit:
        for node in body:
            self.step()
            if ending := self._statement(node, scope):
                if ending == "return":
                    self.early_returns += 1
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
                condition = self.value(test, scope)
                run_then = partial(self.block, then, scope)
                run_otherwise = partial(self.block, otherwise, scope)
                return self.branch(condition, scope.where(node), run_then, run_otherwise)
            case ast.Import() | ast.ImportFrom():
                self.import_names(node, scope)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self.bind(node.name, self._decorated(self.function(node, scope), node.decorator_list, scope), scope)
            case ast.ClassDef():
                self.bind(node.name, self._class(node, scope), scope)
            case ast.AnnAssign(target, _, value) if value:
                self.assign(target, self.value(value, scope), scope)
            case ast.AugAssign():
                self._augmented(node, scope)
            case ast.Return(value):
                scope.returns.append(self.value(value, scope))
                return "return"
            case ast.Break() | ast.Continue():
                return "return"
            case ast.Raise(error):
                return self._exit() if _is_clean_exit(error) else "raise"
            case ast.For() | ast.AsyncFor() | ast.While():
                self._loop(node, scope)
            case ast.With() | ast.AsyncWith():
                return self._with(node, scope)
            case ast.Match(subject, cases):
                self.value(subject, scope)
                for case in cases:
                    self.branch(UNKNOWN, "", partial(self.block, case.body, scope), lambda: None)
            case ast.Global(names) | ast.Nonlocal(names):
                scope.outer.update(names)
            case ast.Delete(targets):
                for target in targets:
                    self.assign(target, values.ABSENT if isinstance(target, ast.Subscript) else UNKNOWN, scope)
            case _ if hasattr(node, "handlers"):  # also `except*`, which Python 3.10 has no class for
                return self._try(cast(ast.Try, node), scope)
        return None

    def bind(self, name: str, value: Any, scope: Scope) -> None:
        """Give a name a value, in the scope that the name belongs to."""
        if name in scope.outer and scope.parent:
            scope = scope.parent.holder(name) or scope.parent
        self.write(scope.names, name, value, optional=False)

    def assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        """Assign to a name, an attribute, an item or a tuple of these."""
        match target:
            case ast.Name(name):
                self.bind(name, value, scope)
            case ast.Tuple(parts) | ast.List(parts):
                for index, part in enumerate(parts):
                    self.assign(part, values.map_options(partial(_unpacked_item, parts, index), value), scope)
            case ast.Starred(inner):
                self.assign(inner, UNKNOWN, scope)
            case ast.Attribute(owner, name):
                if name in ("requires_grad", "data") and value is not True:
                    self.freezes = True
                holder = self.value(owner, scope)
                self.note_attribute(holder, name, value, scope.where(target))
                setter = _own_method(holder, name)
                if setter and setter.getter():
                    self.call(setter, [holder, value], {}, scope.where(target))
                else:
                    self.store(holder, name, value)
            case ast.Subscript(owner, key):
                self.store(self.value(owner, scope), self.value(key, scope), value)

    def store(self, owner: Any, key: Any, value: Any) -> None:
        """Set an attribute or an item."""
        for option in options(owner):
            if isinstance(option, list):
                option.append(MORE)
            elif isinstance(option, LibraryObject | Scope | Class | dict):
                self._store_in(option, key, value, surely=option is owner)

    def _store_in(self, owner: Holder, key: Any, value: Any, surely: bool) -> None:
        """Set an entry of one object. Unless that is `surely` the one meant, it may also keep its old value."""
        if owner in (UNKNOWN, MORE, values.ABSENT):
            return
        table = _table(owner)
        if not values.is_scalar(key) and isinstance(owner, Scope):
            self.doubt_constants(owner)
            return
        if not values.is_scalar(key):
            self.mark_unknown(table)
            return
        if isinstance(owner, LibraryObject) and owner.cls and owner.cls.member(key) is not values.ABSENT:
            table.setdefault(key, owner.cls.member(key))
        if not surely:
            value = values.either(value, table.get(key, values.ABSENT))
        is_plain_object = isinstance(owner, LibraryObject) and owner.name == "object()"
        self.write(table, key, value, optional=not (is_plain_object or isinstance(owner, Scope)))

    def _augmented(self, node: ast.AugAssign, scope: Scope) -> None:
        """Run `target += value` or its like, which changes a list or a dict in place."""
        operand = self.value(node.value, scope)
        old = self.value(node.target, scope) if isinstance(node.target, ast.Name) else UNKNOWN
        if isinstance(old, dict):
            for key, item in unpacked_keywords(operand).items():
                self.store(old, key, item)
            return
        if isinstance(old, list):
            old.append(MORE)
        self.assign(node.target, UNKNOWN, scope)

    def _expression(self, node: ast.expr, scope: Scope) -> Exit:
        """Run an expression that stands alone, which may end the program."""
        self.value(node, scope)
        if not isinstance(node, ast.Call) or not self.calls:
            return None
        call = self.calls[-1]
        if call.where != scope.where(node):
            return None
        if call.target.name.startswith("os.exec"):  # another program takes over
            return self._exit()
        if call.target.name not in EXITS:
            return None
        is_failure = call.args and values.truth(call.args[0])
        return "raise" if is_failure else self._exit()

    def _exit(self) -> Exit:
        """End the program without an error."""
        self.exits += 1
        return "return"

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While, scope: Scope) -> None:
        """Run a loop's body once, with what it assigns taken as possible."""
        if isinstance(node, ast.While):
            self.value(node.test, scope)
        else:
            items = self.value(node.iter, scope)
            self.assign(node.target, _any_object_of(items), scope)
            if values.short_name(items) == "parameters" and _freezes_each(node):
                self.call(self.attribute(items.owner, "requires_grad_"), [False], {}, scope.where(node))
        returns_before = len(scope.returns)
        self._forget_constants(node.body, scope)
        self.maybe(lambda: self.block(node.body, scope))
        self.maybe(lambda: self.block(node.orelse, scope))
        if len(scope.returns) > returns_before:
            self.early_returns += 1
            self.lose_certainty()

    def _forget_constants(self, body: list[ast.stmt], scope: Scope) -> None:
        """Make uncertain what these statements assign, since some of them may have run already."""
        for node in body:
            for target in _simple_targets(node):
                if isinstance(target, ast.Name) and target.id not in scope.names:
                    continue
                old = self.value(target, scope)
                if not isinstance(old, LibraryObject) or old is UNKNOWN:
                    self.assign(target, values.either(old, UNKNOWN), scope)
            if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                for part in ("body", "orelse", "handlers", "finalbody"):
                    self._forget_constants(getattr(node, part, []), scope)

    def _with(self, node: ast.With | ast.AsyncWith, scope: Scope) -> Exit:
        """Run a `with` block. Under contextlib.suppress, or its like, it may be cut short."""
        before = self.reach.contexts
        for item in node.items:
            context = self.value(item.context_expr, scope)
            self.reach = self.reach._replace(contexts=(*self.reach.contexts, context))
            if enter := _own_method(context, "__enter__"):
                self.call(enter, [context], {}, scope.where(node))
            if item.optional_vars:
                self.assign(item.optional_vars, context if isinstance(context, LibraryObject) else UNKNOWN, scope)
        lenient = any(map(_may_suppress, self.reach.contexts[len(before) :]))
        test = UNKNOWN if lenient else True
        ending = self.branch(test, "", lambda: self.block(node.body, scope), lambda: None)
        for context in reversed(self.reach.contexts[len(before) :]):
            if leave := _own_method(context, "__exit__"):
                self.call(leave, [context, None, None, None], {}, scope.where(node))
        self.reach = self.reach._replace(contexts=before)
        return ending

    def _try(self, node: ast.Try, scope: Scope) -> Exit:
        """Run a `try`. What stands in it is certain only if a failure there still ends the job."""
        handlers = [handler for handler in node.handlers if carries_on(handler)]

        def attempt() -> Exit:
            return self.block(node.body, scope) or self.block(node.orelse, scope)

        def recover() -> Exit:
            self._forget_constants(node.body, scope)
            endings = [self.block(handler.body, scope) for handler in handlers]
            return endings[0] if all(endings) else None

        ending = self.branch(UNKNOWN, "", attempt, recover) if handlers else attempt()
        return self.block(node.finalbody, scope) or ending

    def _decorated(self, function: Function, decorators: list[ast.expr], scope: Scope) -> Any:
        """Apply the script's own decorators to a function, and note those of libraries."""
        result: Any = function
        for node in reversed(decorators):
            decorator = self.value(node, scope)
            if isinstance(decorator, Function):
                wrapped = self.call(decorator, [result], {}, scope.where(node))
                result = wrapped if isinstance(wrapped, Function) else result
            elif isinstance(decorator, LibraryObject):
                result.decorate(values.Decorator(decorator, scope.file))
                self.decorated.append(result)
        return result

    def _class(self, node: ast.ClassDef, scope: Scope) -> Class:
        """Run the body of a class, and define it."""
        inner = Scope(scope.file, scope.label, scope)
        with self.permanently():
            self.block(node.body, inner)
        fields = _annotated(node.body)
        annotations = {each.target.id: each.annotation for each in fields if isinstance(each.target, ast.Name)}
        cls = Class([self.value(base, scope) for base in node.bases], inner.names, annotations)
        cls.scope = scope
        is_decorated = any("dataclass" not in ast.unparse(decorator) for decorator in node.decorator_list)
        if cls.base and (is_decorated or "__new__" in inner.names):
            cls.library_bases.append(UNKNOWN)  # either may change what its calls do, as an unread base may
        if cls.base and cls.base.library == "enum":
            cls.members = dict.fromkeys(cls.members, UNKNOWN)
        for member in inner.names.values():
            if isinstance(member, Function) and member.scope is inner:
                member.scope, member.cls = scope, cls  # a method doesn't see its class's names
        self.classes.append(cls)
        return cls


def _table(owner: Holder) -> dict[Any, Any]:
    if isinstance(owner, LibraryObject):
        return owner.attrs
    if isinstance(owner, Scope):
        return owner.names
    if isinstance(owner, Class):
        return owner.members
    return owner


def _simple_targets(node: ast.stmt) -> list[ast.expr]:
    """What a statement assigns to, of the forms `name`, `name.attribute` and `name[key]`."""
    targets: list[ast.expr] = []
    if isinstance(node, ast.Assign):
        targets = node.targets
    elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.For | ast.AsyncFor):
        targets = [node.target]
    parts: list[ast.expr] = []
    for target in targets:
        parts += getattr(target, "elts", [target])
    return [part for part in parts if isinstance(getattr(part, "value", part), ast.Name)]


def _unpacked_item(targets: list[ast.expr], index: int, whole: Any) -> Any:
    """What one of the targets gets in `a, b = whole`."""
    if isinstance(whole, LibraryObject) and whole.library == "unsloth" and index == 0:
        return whole  # (model, tokenizer)
    if not isinstance(whole, list | tuple) or index >= len(whole) or MORE in whole[: index + 1]:
        return UNKNOWN
    if any(isinstance(target, ast.Starred) for target in targets[:index]):
        return UNKNOWN
    return whole[index]


def _is_clean_exit(error: ast.expr | None) -> bool:
    """Whether raising this ends the program with the status 0."""
    match error:
        case ast.Name("SystemExit") | ast.Call(ast.Name("SystemExit"), [] | [ast.Constant(0 | None)]):
            return True
    return False


def _own_method(value: Any, name: str) -> Function | None:
    """A method of one of the script's classes, given an instance."""
    if not isinstance(value, LibraryObject) or not value.cls:
        return None
    found = value.cls.member(name)
    return found if isinstance(found, Function) else None


def _annotated(body: list[ast.stmt]) -> list[ast.AnnAssign]:
    """The fields that a class's body declares, perhaps under a condition."""
    fields = []
    for node in body:
        if isinstance(node, ast.AnnAssign):
            fields.append(node)
        elif isinstance(node, ast.If | ast.Try):
            fields += _annotated([*node.body, *node.orelse])
    return fields


def _any_object_of(items: Any) -> Any:
    """What a loop's variable may be. It keeps the objects among the items, since the body may change those."""
    if not isinstance(items, list | tuple) or len(items) >= values.MOST_OPTIONS:
        return UNKNOWN
    objects = [item for item in items if isinstance(item, LibraryObject) and item is not MORE]
    return values.either(*objects, UNKNOWN)


def _freezes_each(loop: ast.For | ast.AsyncFor) -> bool:
    """Whether a loop's first statement freezes its variable, whatever that is."""
    match loop.body[0]:
        case ast.Assign([ast.Attribute(ast.Name(), "requires_grad")], ast.Constant(False)):
            return True
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(), "requires_grad_"), [ast.Constant(False)])):
            return True
    return False


def _may_suppress(context: Any) -> bool:
    """Whether a context manager may swallow an error of its block."""
    leave = _own_method(context, "__exit__")
    if leave is None:
        return values.short_name(context) == "suppress"
    results = [node.value for node in ast.walk(leave.node) if isinstance(node, ast.Return) and node.value]
    return any(not isinstance(result, ast.Constant) or result.value for result in results)
