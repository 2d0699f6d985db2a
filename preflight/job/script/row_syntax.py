"""What a piece of code does with every row. To the interpreter, loops and callbacks only may run."""

import ast
from collections.abc import Callable, Iterator, Sequence

STRAIGHT = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def keys_of_row(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> list[ast.expr]:
    """List each KEY of `row[KEY]` that a function surely evaluates before it could have changed its first argument."""
    if not function.args.args:
        return []
    row = function.args.args[0].arg
    local_names = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
    local_names |= {node.id for node in ast.walk(function) if isinstance(node, ast.Name) and _is_stored(node)}
    body = [function.body] if isinstance(function, ast.Lambda) else function.body
    keys = []
    for key in keys_read(body, lambda node: _is_name(node, row)):
        if local_names.isdisjoint(each.id for each in ast.walk(key) if isinstance(each, ast.Name)):
            keys.append(key)
    return keys


def keys_read(body: Sequence[ast.AST], is_row: Callable[[ast.AST], bool]) -> list[ast.expr]:
    """List each KEY of `ROW[KEY]` that some code surely evaluates before it could have changed the row."""
    aliases: set[str] = set()

    def means_row(node: ast.AST) -> bool:
        return is_row(node) or (isinstance(node, ast.Name) and node.id in aliases)

    keys = []
    for part in _leading_parts(body):
        match part:
            case ast.Assign(targets=[ast.Name(id=alias)], value=value) if means_row(value):
                aliases.add(alias)
                continue
        uses = [node for node in ast.walk(part) if means_row(node)]
        lookups = [node for node in ast.walk(part) if isinstance(node, ast.Subscript) and means_row(node.value)]
        if len(uses) > len(lookups):  # the row itself is tested, replaced or handed on
            break
        for node in surely_evaluated(part):
            if isinstance(node, ast.Subscript) and node in lookups and not _is_stored(node):
                keys.append(node.slice)
        if any(map(_is_stored, lookups)):
            break
    return keys


def _leading_parts(body: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Yield the statements up to the first branch, and what that branches on."""
    for statement in body:
        is_straight = isinstance(statement, (*STRAIGHT, ast.expr))
        if is_straight:
            yield statement
        elif isinstance(statement, ast.For):
            yield statement.iter
        elif isinstance(statement, ast.If):
            yield statement.test
        if not is_straight or isinstance(statement, ast.Return):
            return


def surely_evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """Yield a node and those below it that no condition, loop or `try` guards."""
    yield node
    children: list[ast.AST] = []
    if isinstance(node, ast.IfExp):
        children = [node.test]
    elif isinstance(node, ast.BoolOp):
        children = [node.values[0]]
    elif isinstance(node, COMPREHENSIONS):
        children = [node.generators[0].iter]
    elif isinstance(node, (*STRAIGHT, ast.expr, ast.keyword)) and not isinstance(node, ast.Lambda):
        children = list(ast.iter_child_nodes(node))
    for child in children:
        yield from surely_evaluated(child)


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _is_stored(node: ast.Name | ast.Subscript) -> bool:
    return not isinstance(node.ctx, ast.Load)
