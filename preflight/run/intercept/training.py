"""Tells a Python script that trains from one that doesn't, by its source.

The hook loads this in the job's interpreter: it may use only the standard library, as Python 3.6 has it.
"""

import ast
import os

LONGEST_SOURCE = 1 << 20
MOST_FILES = 8
TRAINS_WITH_A_TRAINER = ("train", "fit")


def runs_training(arguments: "list[str]", if_missing: bool = False) -> bool:
    """Whether Python, given these arguments, runs a file that trains. `if_missing` is the answer for no file."""
    if "-h" in arguments or "--help" in arguments:
        return False
    for before, word in zip(["", *arguments], arguments):  # noqa: B905
        if before == "-c":
            return False
        if before.startswith("-") and before.endswith("m"):
            return _file_trains(word.replace(".", "/") + ".py", ".", set())
        if not word.startswith("-") and before not in ("-W", "-X"):
            if word.endswith(".py") and not os.path.exists(word):
                return if_missing
            return word.endswith(".py") and _file_trains(word, os.path.dirname(word), set())
    return False


def _file_trains(path: str, root: str, seen: "set[tuple[str, str]]", function: str = "") -> bool:
    """Whether a file, or one function of it, trains by itself or through a function that it imports and calls."""
    if (path, function) in seen or len(seen) >= MOST_FILES:
        return False
    seen.add((path, function))
    tree = _parse(path)
    if tree is None:
        return False
    parts = _reached_from(function, tree) if function else [tree]
    calls = [node.func for part in parts for node in ast.walk(part) if isinstance(node, ast.Call)]
    methods = {call.attr for call in calls if isinstance(call, ast.Attribute)}
    names = {call.id for call in calls if isinstance(call, ast.Name)}
    if "backward" in methods and "step" in methods:
        return True
    makes_a_trainer = any(name.endswith("Trainer") for name in names | methods)
    if makes_a_trainer and methods.intersection(TRAINS_WITH_A_TRAINER):
        return True

    for node in ast.walk(tree):
        if not isinstance(node, ast.ImportFrom) or not node.module:
            continue
        for alias in node.names:
            folders = [os.path.dirname(path)] if node.level else [root, "."]
            modules = [os.path.join(folder, node.module.replace(".", "/") + ".py") for folder in folders]
            is_called = (alias.asname or alias.name) in names
            if is_called and any(
                _file_trains(each, root, seen, alias.name) for each in filter(os.path.isfile, modules)
            ):
                return True
    return False


def _reached_from(function: str, tree: ast.Module) -> "list[ast.AST]":
    """List a module's function, and its other functions that this one names."""
    defined = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    reached = []  # type: list[ast.AST]
    pending = [function]
    while pending:
        node = defined.pop(pending.pop(), None)
        if node is not None:
            reached.append(node)
            pending += [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]
    return reached


def _parse(path: str) -> "ast.Module | None":
    import warnings

    try:
        if not os.path.isfile(path) or os.path.getsize(path) > LONGEST_SOURCE:
            return None
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the interpreter gives them itself, when it runs the file
            return ast.parse(file.read())
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return None
