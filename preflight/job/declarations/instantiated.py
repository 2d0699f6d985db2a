"""Which keys of its config a torchtune recipe surely hands to `config.instantiate`, whatever the other keys say."""

import ast
from collections.abc import Iterator

from preflight.system.files import parse_python

WHOLE = ""  # stands for the config itself, where a name may else stand for one of its keys
DEEPEST_CALL = 6
KEY_CONSTANTS = {"PROFILER_KEY": "profiler"}
Names = dict[str, str]


def surely_instantiated(code: str) -> set[str]:
    """Follow the function under @config.parse through the recipe's own functions and methods."""
    try:
        module = parse_python(code)
    except (SyntaxError, ValueError, RecursionError):
        return set()
    functions = [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)]
    mains = [each for each in functions if "config.parse" in map(ast.unparse, each.decorator_list)]
    if len(mains) != 1 or not mains[0].args.args:
        return set()
    return _Walk(functions).block(mains[0].body, {mains[0].args.args[0].arg: WHOLE}, 0)


class _Walk:
    def __init__(self, functions: list[ast.FunctionDef]) -> None:
        names = [function.name for function in functions]
        self.functions = {each.name: each for each in functions if names.count(each.name) == 1}

    def block(self, body: list[ast.stmt], names: Names, depth: int) -> set[str]:
        """Return the keys that are instantiated on every way through these statements."""
        keys: set[str] = set()
        for statement in body:
            if isinstance(statement, ast.If):
                branches = _branches(statement, names)
                keys |= set.intersection(*(self.block(branch, dict(names), depth) for branch in branches))
                followed = [each for branch in branches for each in branch]
            elif isinstance(statement, ast.With):
                keys |= self.block(statement.body, names, depth)
                followed = statement.body
            else:
                if isinstance(statement, ast.Expr | ast.Assign | ast.AnnAssign | ast.Return) and statement.value:
                    keys |= self.expression(statement.value, names, depth)
                followed = [statement]
            for node in _within(followed):
                if isinstance(node, ast.Return):
                    return keys
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    names.pop(node.id, None)
        return keys

    def expression(self, node: ast.AST, names: Names, depth: int) -> set[str]:
        if isinstance(node, ast.IfExp | ast.BoolOp | ast.Lambda | ast.GeneratorExp):
            return set()
        if isinstance(node, ast.ListComp | ast.DictComp):
            loop = node.generators[0]
            if loop.ifs:
                return set()
            if key := _key(loop.iter, names):  # a list of components
                names = names | {ast.unparse(loop.target): key}
        keys = self.call(node, names, depth) if isinstance(node, ast.Call) else set()
        for child in ast.iter_child_nodes(node):
            keys |= self.expression(child, names, depth)
        return keys

    def call(self, call: ast.Call, names: Names, depth: int) -> set[str]:
        owner, _, name = ast.unparse(call.func).rpartition(".")
        if name == "instantiate" and call.args:
            key = _key(call.args[0], names)
            return {key} if key else set()
        function = self.functions.get(name)
        if function is None or owner not in ("", "self", "recipe") or depth > DEEPEST_CALL:
            return set()
        parameters = [parameter.arg for parameter in function.args.args if parameter.arg != "self"]
        given = dict(zip(parameters, call.args, strict=False))
        given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        bound = {name: key for name, value in given.items() if (key := _key(value, names)) is not None}
        if not bound:
            return set()
        return self.block(function.body, bound, depth + 1)


def _key(node: ast.expr, names: Names) -> str | None:
    """Return the key that `cfg.key`, `cfg.get("key")` or a name stands for."""
    if isinstance(node, ast.Name):
        return names.get(node.id)
    if isinstance(node, ast.Attribute) and _key(node.value, names) == WHOLE:
        return node.attr
    if isinstance(node, ast.Call) and _key(node.func, names) == "get" and node.args:
        return _key_named_by(node.args[0])
    return None


def _key_named_by(node: ast.expr) -> str | None:
    if isinstance(node, ast.Constant):
        return str(node.value)
    return KEY_CONSTANTS.get(ast.unparse(node))


def _branches(statement: ast.If, names: Names) -> list[list[ast.stmt]]:
    """Return the branches that may run: on the first rank, and with each key that is tested being set."""
    test = ast.unparse(statement.test)
    tested = test.removesuffix(" is None").removesuffix(" is not None")
    if test == "self._is_rank_zero":
        return [statement.body]
    tests_a_key = tested != test and names.get(tested)
    if tests_a_key and test.endswith(" is None"):
        return [statement.orelse]
    if tests_a_key:
        return [statement.body]
    return [statement.body, statement.orelse]


def _within(statements: list[ast.stmt]) -> Iterator[ast.AST]:
    for statement in statements:
        if not isinstance(statement, ast.FunctionDef):
            yield from ast.walk(statement)
