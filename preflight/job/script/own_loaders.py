"""A file that the script parses with Python's json, and the keys that it then reads from every row.

The rows are followed by their syntax: through the loop that parses them, and from the list that holds them to its
first use, or to the `__getitem__` of the class that keeps it.
"""

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from preflight.facts.inputs import Columns, DataSource
from preflight.job.script.evidence import ScriptEvidence
from preflight.job.script.flow import LibraryCall
from preflight.job.script.row_syntax import keys_read, surely_evaluated
from preflight.job.script.values import options
from preflight.system.files import parse_python

LEAVE_A_BLOCK = (ast.Break, ast.Continue, ast.Return)


class Loop(NamedTuple):
    """A `for` or a list comprehension that goes through all of its items."""

    node: ast.For | ast.ListComp
    items: str  # as the script spells them
    item: str
    body: Sequence[ast.AST]  # what is done with each, blank lines aside

    @property
    def parsed_item(self) -> tuple[str, ...]:
        return f"json.loads({self.item})", f"json.loads({self.item}.strip())"


def as_parsed(evidence: ScriptEvidence, opening: LibraryCall, source: DataSource) -> DataSource:
    """Say how the script parses a file that it opens, and which keys it needs. Unchanged where that isn't seen."""
    label, _, line = opening.where.rpartition(":")
    for load in evidence.named("load"):
        is_plain = load.library == "json" and load.reach.certain and not load.keywords
        if is_plain and options(load.get("fp", 0)) == (opening.result,):
            label, _, line = load.where.rpartition(":")
            tree = _tree_of(evidence, label)
            calls = [node for node in ast.walk(tree) if _is_json_load(node, int(line))]
            columns = _needs_of_list(tree, calls[0], label) if len(calls) == 1 else ()
            return source._replace(loader="json.load", columns=columns)

    tree = _tree_of(evidence, label)
    loop = _loop_over_file(tree, int(line))
    if loop is None or not any(ast.unparse(node) in loop.parsed_item for node in surely_evaluated(loop.body[0])):
        return source
    columns = _needs(loop.body, loop.parsed_item, label) or _needs_of_list(tree, _kept_rows(loop), label)
    return source._replace(loader="json.loads", columns=columns)


def _tree_of(evidence: ScriptEvidence, label: str) -> ast.Module:
    """Parse the file of this name again. The tree is empty where the name is ambiguous."""
    modules = evidence.reader.modules
    texts = [text for path, text in zip(modules.read, modules.sources, strict=False) if str(path).endswith(label)]
    is_relevant = len(texts) == 1 and b"json.load" in texts[0]
    return parse_python(texts[0] if is_relevant else "")


def _is_json_load(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.Call) and node.lineno == line and ast.unparse(node.func) == "json.load"


def _loop_over_file(tree: ast.Module, line: int) -> Loop | None:
    """Find the loop that gets every line of the file which is opened on this line."""
    for node in ast.walk(tree):
        if isinstance(node, ast.With) and len(node.items) == 1 and node.items[0].context_expr.lineno == line:
            file = node.items[0].optional_vars
            return _loop_in(node.body[0], file.id) if isinstance(file, ast.Name) else None
        if isinstance(node, ast.For | ast.ListComp):
            match _header(node).iter:
                case ast.Call(func=ast.Name(id="open") | ast.Attribute(attr="readlines")) as lines:
                    if lines.lineno == line and ast.unparse(lines).startswith("open("):
                        return _plain_loop(node)
    return None


def _loop_in(statement: ast.AST, items: str) -> Loop | None:
    """Find a loop over these items that a statement surely runs."""
    for node in surely_evaluated(statement):
        loop = _plain_loop(node) if isinstance(node, ast.For | ast.ListComp) else None
        if loop and loop.items == items:
            return loop
    return None


def _header(node: ast.For | ast.ListComp) -> ast.For | ast.comprehension:
    return node if isinstance(node, ast.For) else node.generators[0]


def _plain_loop(node: ast.For | ast.ListComp) -> Loop | None:
    """Describe a loop, unless it may end early or passes over items that are not blank."""
    header = _header(node)
    if not isinstance(header.target, ast.Name):
        return None
    item = header.target.id
    items = ast.unparse(header.iter).removesuffix(".readlines()")
    not_blank = (item, f"{item}.strip()")
    if isinstance(node, ast.ListComp):
        takes_all = len(node.generators) == 1 and all(ast.unparse(test) in not_blank for test in node.generators[0].ifs)
        return Loop(node, items, item, [node.elt]) if takes_all else None

    if any(isinstance(each, ast.Break | ast.Return) for each in ast.walk(node)):
        return None
    skips_blanks = [f"{item} = {item}.strip()", *(f"if not {test}:\n    continue" for test in not_blank)]
    body = list(node.body)
    while len(body) > 1 and ast.unparse(body[0]) in skips_blanks:
        del body[0]
    if len(body) == 1 and isinstance(body[0], ast.If) and ast.unparse(body[0].test) in not_blank:
        body = body[0].body
    return Loop(node, items, item, body)


def _kept_rows(loop: Loop) -> ast.AST | None:
    """Return the comprehension or the `append` with which a loop does nothing but keep each row as it is."""
    if isinstance(loop.node, ast.ListComp):
        return loop.node if ast.unparse(loop.node.elt) in loop.parsed_item else None
    match loop.body:
        case [ast.Expr(value=ast.Call(func=ast.Attribute(attr="append"), args=[row]) as call)]:
            return call if ast.unparse(row) in loop.parsed_item else None
    return None


def _needs(body: Sequence[ast.AST], row: Sequence[str], label: str, certain: bool = True) -> tuple[Columns, ...]:
    """Return the constant keys that some code surely reads from a row, which it spells in one of these ways."""
    nodes = keys_read(body, lambda node: isinstance(node, ast.expr) and ast.unparse(node) in row)
    keys = {node.value: node.lineno for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    if not keys:
        return ()
    return (Columns(f"{label}:{min(keys.values())}", (tuple(keys),), certain, in_every_row=True),)


def _needs_of_list(tree: ast.Module, rows: ast.AST | None, label: str) -> tuple[Columns, ...]:
    """Follow the rows that an expression gives or appends, to the code that first reads them."""
    holder = _holder_of(tree, rows)
    if holder is None:
        return ()
    if isinstance(holder, ast.Attribute):
        return _needs_of_class(tree, holder, label)
    if not isinstance(holder, ast.Name) or _is_shared(tree, holder):
        return ()
    for statement in _statements_after(tree, holder):
        if _uses(statement, holder.id):
            loop = _loop_in(statement, holder.id)
            return _needs(loop.body, [loop.item], label) if loop else ()
        if any(isinstance(node, LEAVE_A_BLOCK) for node in ast.walk(statement)):
            break
    return ()


def _uses(code: ast.AST, name: str) -> list[ast.Name]:
    """List where some code uses a name for more than its length."""
    lengths = [node.args for node in ast.walk(code) if isinstance(node, ast.Call) and ast.unparse(node.func) == "len"]
    return [node for node in ast.walk(code) if isinstance(node, ast.Name) and node.id == name and [node] not in lengths]


def _is_shared(tree: ast.Module, holder: ast.Name) -> bool:
    """Whether another function uses this name without binding it, and so may change the rows."""
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef) and holder not in ast.walk(function):
            uses = _uses(function, holder.id)
            is_argument = any(each.arg == holder.id for each in function.args.args)
            if uses and not is_argument and all(isinstance(use.ctx, ast.Load) for use in uses):
                return True
    return False


def _holder_of(tree: ast.Module, rows: ast.AST | None) -> ast.expr | None:
    """Find the name or attribute to which the rows are assigned or appended."""
    match rows:
        case ast.Call(func=ast.Attribute(attr="append", value=holder)):
            return holder
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and node.value is rows and len(node.targets) == 1:
            return node.targets[0]
    return None


def _statements_after(tree: ast.Module, inner: ast.AST) -> Iterator[ast.stmt]:
    """Yield the statements that follow the one around a node, up to the end of the block that may not run."""
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    node = inner
    while not isinstance(node, ast.stmt):
        node = parents[node]
    if isinstance(node, ast.Expr):  # an append, which is complete only after its loop
        while not isinstance(node, ast.For):
            node = parents[node]
    while True:
        parent = parents[node]
        block = getattr(parent, "body", [])
        if node in block:
            yield from block[block.index(node) + 1 :]
        if not isinstance(parent, ast.With):
            return
        node = parent


def _needs_of_class(tree: ast.Module, holder: ast.Attribute, label: str) -> tuple[Columns, ...]:
    """Return what `__getitem__` reads of `self.ROWS[index]`, if nothing else may change the rows.

    Whether a loader ever asks this object for a row is not seen, so the need isn't certain.
    """
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    owner = next((each for each in classes if holder in ast.walk(each)), None)
    if owner is None or any(owner.name in map(ast.unparse, each.bases) for each in classes):
        return ()
    methods = {each.name: each for each in owner.body if isinstance(each, ast.FunctionDef)}
    getter = methods.get("__getitem__")
    if getter is None or len(getter.args.args) != 2:
        return ()
    rows = ast.unparse(holder)
    harmless: set[ast.AST] = {holder, *ast.walk(getter)}
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(id="len"), args=[use]) | ast.Assign(targets=[use], value=ast.List(elts=[])):
                harmless.add(use)
    uses = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node.attr == holder.attr]
    if not harmless.issuperset(uses):
        return ()
    return _needs(getter.body, [f"{rows}[{getter.args.args[1].arg}]"], label, certain=False)
