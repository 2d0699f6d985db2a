"""Tells a PEFT model from the model that it wraps, which the reader takes for one object, by the variable's name."""

import ast
from collections.abc import Iterable

from preflight.system.files import parse_python

WRAPPER = "get_peft_model"


def is_kept_as(name: str, line: int, sources: Iterable[bytes]) -> bool:
    """Whether this line is `name = get_peft_model(...)`, and its function or module hands that variable on."""
    for source in sources:
        if WRAPPER.encode() not in source:
            continue
        try:
            module = parse_python(source)
        except (SyntaxError, ValueError, RecursionError):
            continue
        scopes = [scope for scope in ast.walk(module) if _is_scope_with(scope, name, line)]
        if scopes and _hands_on(scopes[-1], name, line):  # the last is the innermost
            return True
    return False


def _is_scope_with(scope: ast.AST, name: str, line: int) -> bool:
    """Whether it is a function or a module that holds the assignment."""
    if not isinstance(scope, ast.Module | ast.FunctionDef):
        return False
    for node in ast.walk(scope):
        if isinstance(node, ast.Assign) and node.value.lineno == line and isinstance(node.value, ast.Call):
            return ast.unparse(node.targets[0]) == name and ast.unparse(node.value.func).endswith(WRAPPER)
    return False


def _hands_on(scope: ast.AST, name: str, line: int) -> bool:
    """Whether later code uses the variable itself, and not only its attributes. Others can read `self.model`."""
    if not name.isidentifier():
        return True
    owners = [node.value for node in ast.walk(scope) if isinstance(node, ast.Attribute)]
    uses = [node for node in ast.walk(scope) if isinstance(node, ast.Name) and node.id == name]
    return any(use.lineno > line and use not in owners for use in uses)
