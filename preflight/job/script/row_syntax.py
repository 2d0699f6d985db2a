"""What a piece of code does with every row. To the interpreter, loops and callbacks only may run."""

import ast
from collections.abc import Iterator

STRAIGHT = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def keys_of_row(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> list[ast.expr]:
    """List each KEY of `row[KEY]` that a function surely evaluates before it could have changed its first argument."""
    if not function.args.args:
        return []
    row = function.args.args[0].arg
    local_names = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
    local_names |= {node.id for node in ast.walk(function) if isinstance(node, ast.Name) and _is_stored(node)}
    keys = []
    for part in _leading_parts(function):
        uses = [node for node in ast.walk(part) if _is_name(node, row)]
        lookups = [node for node in ast.walk(part) if isinstance(node, ast.Subscript) and _is_name(node.value, row)]
        if len(uses) > len(lookups):  # the row itself is tested, replaced or handed on
            break
        for node in _surely_evaluated(part):
            if isinstance(node, ast.Subscript) and node in lookups and not _is_stored(node):
                names = {each.id for each in ast.walk(node.slice) if isinstance(each, ast.Name)}
                if names.isdisjoint(local_names):
                    keys.append(node.slice)
        if any(map(_is_stored, lookups)):
            break
    return keys


def loads_each_line(tree: ast.AST, line: int) -> bool:
    """Whether json.loads gets every line, blank ones perhaps aside, of the file that is opened on this line."""
    for node in ast.walk(tree):
        if isinstance(node, ast.With) and len(node.items) == 1 and node.items[0].context_expr.lineno == line:
            file = node.items[0].optional_vars
            if isinstance(file, ast.Name):
                return any(_is_loading_loop(each, file.id) for each in _surely_evaluated(node.body[0]))
        elif isinstance(node, ast.For | ast.ListComp) and _loop_of(node).iter.lineno == line:
            return _is_loading_loop(node, None)
    return False


def _is_loading_loop(node: ast.AST, file: str | None) -> bool:
    """Whether it is a plain loop that parses each line of the file of this name, or else of an `open(...)`."""
    if not isinstance(node, ast.For | ast.ListComp):
        return False
    loop = _loop_of(node)
    lines = ast.unparse(loop.iter).removesuffix(".readlines()")
    if not isinstance(loop.target, ast.Name) or not (lines == file or (file is None and lines.startswith("open("))):
        return False
    spellings = (loop.target.id, f"{loop.target.id}.strip()")
    first: ast.AST
    if isinstance(node, ast.ListComp):
        first, tests = node.elt, node.generators[0].ifs
    elif isinstance(node.body[0], ast.If):
        first, tests = node.body[0].body[0], [node.body[0].test]
    else:
        first, tests = node.body[0], []
    may_stop_early = any(isinstance(each, ast.Break | ast.Return) for each in ast.walk(node))
    if may_stop_early or any(ast.unparse(test) not in spellings for test in tests):
        return False
    calls = {ast.unparse(each) for each in _surely_evaluated(first) if isinstance(each, ast.Call)}
    return any(f"json.loads({spelling})" in calls for spelling in spellings)


def _loop_of(node: ast.For | ast.ListComp) -> ast.For | ast.comprehension:
    return node if isinstance(node, ast.For) else node.generators[0]


def _leading_parts(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> Iterator[ast.AST]:
    """Yield a function's statements up to its first branch, and what that branches on."""
    if isinstance(function, ast.Lambda):
        yield function.body
        return
    for statement in function.body:
        if isinstance(statement, STRAIGHT):
            yield statement
        elif isinstance(statement, ast.For):
            yield statement.iter
        elif isinstance(statement, ast.If):
            yield statement.test
        if not isinstance(statement, STRAIGHT) or isinstance(statement, ast.Return):
            return


def _surely_evaluated(node: ast.AST) -> Iterator[ast.AST]:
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
        yield from _surely_evaluated(child)


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _is_stored(node: ast.Name | ast.Subscript) -> bool:
    return not isinstance(node.ctx, ast.Load)
