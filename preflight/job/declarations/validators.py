"""What a pydantic field's validators do with a value. Only plain tests of that value are followed."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from preflight.job.declarations.choices import constants
from preflight.job.declarations.classes import Declared
from preflight.job.declarations.constants import assigned_once
from preflight.job.declarations.source import Installed, Module, parse, strings_in

COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.In: lambda item, collection: item in collection,
    ast.NotIn: lambda item, collection: item not in collection,
}


class Validator(NamedTuple):
    module: Module
    text: str
    runs_first: bool  # before the value is held to its type


class Refusal(NamedTuple):
    message: str  # empty where the validator computes it
    choices: tuple[str, ...]  # the first set in which it looked for the value


class NotFollowed(Exception):
    """The validator does something that we don't evaluate."""


def validators_of(declared: Declared, name: str) -> Iterator[Validator]:
    seen = set()
    for body in declared.lineages[0]:
        for method_name, method in body.methods.items():
            decorators = method.partition("def ")[0]
            is_overridden = method_name in seen
            seen.add(method_name)
            if "field_validator(" in decorators and name in strings_in(decorators) and not is_overridden:
                runs_first = re.search(r"mode=.(before|wrap|plain)", decorators) is not None
                yield Validator(body.definition.module, method, runs_first)


def is_rewritten(declared: Declared, name: str) -> bool:
    """Say whether a validator of the whole model may drop this key, or translate its value."""
    for body in declared.lineages[0]:
        text = body.definition.text
        if f'del data["{name}"]' in text or f'.pop("{name}"' in text:
            return True
        assigned = [rest.partition("\n")[0] for rest in text.split(f'["{name}"] = ')[1:]]
        if any(name in value for value in assigned):
            return True
    return False


def refusal(installed: Installed, validator: Validator, value: Any) -> Refusal | None:
    """Return how a validator refuses this value. None if it doesn't, or we can't tell."""
    function = parse(validator.text)
    if not isinstance(function, ast.FunctionDef) or len(function.args.args) < 2:
        return None
    run = _Run(installed, validator.module, function.args.args[1].arg, value)
    try:
        last = run.last_statement(function.body)
    except (NotFollowed, TypeError):
        return None
    if not isinstance(last, ast.Raise):
        return None
    return Refusal(_message_of(last), run.first_set)


def _message_of(statement: ast.Raise) -> str:
    match statement.exc:
        case ast.Call(args=[ast.Constant(value=message), *_]):
            return str(message)
    return ""


class _Run:
    """One validator, given one value."""

    def __init__(self, installed: Installed, module: Module, parameter: str, value: Any) -> None:
        self.installed = installed
        self.module = module
        self.parameter = parameter
        self.value = value
        self.first_set: tuple[str, ...] = ()  # of those in which it has looked for the value

    def last_statement(self, body: list[ast.stmt]) -> ast.stmt | None:
        """Return the `raise` or `return` that ends these statements, if one does."""
        for statement in body:
            if isinstance(statement, ast.Raise | ast.Return):
                return statement
            if isinstance(statement, ast.If):
                branch = statement.body if self.evaluate(statement.test) else statement.orelse
                if last := self.last_statement(branch):
                    return last
            elif not self._is_harmless(statement):
                raise NotFollowed
        return None

    def _is_harmless(self, statement: ast.stmt) -> bool:
        if isinstance(statement, ast.Assign):
            return self.parameter not in map(ast.unparse, statement.targets)
        return isinstance(statement, ast.Expr)

    def evaluate(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name) and node.id == self.parameter:
            return self.value
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return not self.evaluate(node.operand)
        if isinstance(node, ast.BoolOp):
            combine = all if isinstance(node.op, ast.And) else any
            return combine(self.evaluate(operand) for operand in node.values)
        if isinstance(node, ast.Compare) and len(node.ops) == 1 and type(node.ops[0]) in COMPARISONS:
            return COMPARISONS[type(node.ops[0])](self.evaluate(node.left), self.evaluate(node.comparators[0]))
        if ast.unparse(node) == f"isinstance({self.parameter}, str)":
            return isinstance(self.value, str)
        return self._words(node)

    def _words(self, node: ast.expr) -> tuple[str, ...]:
        """Evaluate a collection of words, or a constant's name for one."""
        if isinstance(node, ast.Name) and (found := assigned_once(self.installed, self.module, node.id)):
            node = found[1]
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "frozenset" and node.args:
            node = node.args[0]
        if isinstance(node, ast.Dict):
            node = ast.Tuple([key or ast.Name("spread") for key in node.keys])
        words = constants(node)
        if not words or not isinstance(self.value, str):
            raise NotFollowed
        self.first_set = self.first_set or words
        return words
