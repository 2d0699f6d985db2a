"""Finds a definition in the installed packages by its dotted name."""

import ast
import os
import re
import textwrap
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from preflight.system.files import parse_python, read_if_possible

DEEPEST_IMPORT = 12
COMMENT_OR_STRING = re.compile(
    r"#[^\n]*"
    r'|"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"""'
    r"|'''[^'\\]*(?:(?:\\.|'(?!''))[^'\\]*)*'''"
    r'|"[^"\\\n]*(?:\\.[^"\\\n]*)*"'
    r"|'[^'\\\n]*(?:\\.[^'\\\n]*)*'",
    re.DOTALL,
)
FROM_IMPORT = re.compile(r"\n *from ([\w.]+) import (\([^)]*\)|(?:.*\\\n)*.*)")


class Module:
    """One installed file."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path
        self.is_package = path.name == "__init__.py"

    @cached_property
    def code(self) -> str:
        """Its text, without comments and with every triple-quoted string emptied. Each line follows a newline."""
        text = read_if_possible(self.path).replace("\r\n", "\n")
        return "\n" + COMMENT_OR_STRING.sub(_without_prose, text) + "\n"

    @cached_property
    def imports(self) -> dict[str, list[str]]:
        """The dotted names that `from ... import` may bind to each name, anywhere in the file. "*" is a name too."""
        bound: dict[str, list[str]] = {}
        for origin, names in FROM_IMPORT.findall(self.code):
            if "dummy" in origin:  # transformers' placeholders for where torch is missing
                continue
            absolute = self._absolute(origin)
            for name, alias in re.findall(r"(\w+|\*)(?:\s+as\s+(\w+))?", names):
                bound.setdefault(alias or name, []).append(f"{absolute}.{name}")
        return bound

    @property
    def names(self) -> set[str]:
        """What it imports by name, and its classes and functions."""
        return {*self.imports, *re.findall(r"\n(?:class|def) (\w+)", self.code)}

    def mentions(self, word: str) -> bool:
        return word in self.code and re.search(rf"\b{re.escape(word)}\b", self.code) is not None

    def assigned(self, name: str) -> list[ast.expr | None]:
        """Return each expression that is assigned to a name, at any depth; None for one that can't be parsed."""
        values: list[ast.expr | None] = []
        for found in re.finditer(rf"\n( *){re.escape(name)}(?::[^=\n]+)? = ", self.code):
            node = parse(statement_at(self.code, found.start() + 1, found[1]))
            values.append(node.value if isinstance(node, ast.Assign | ast.AnnAssign) else None)
        return values

    def _absolute(self, origin: str) -> str:
        name = origin.lstrip(".")
        dots = len(origin) - len(name)
        if not dots:
            return name
        parts = self.name.split(".")
        if self.is_package:
            parts.append("__init__")
        return ".".join([*parts[:-dots], name]).rstrip(".")


class Definition(NamedTuple):
    """A class or a function at the top level of a module."""

    module: Module
    name: str
    decorators: tuple[str, ...]  # their names
    text: str

    @property
    def is_function(self) -> bool:
        return self.text.startswith("def ")


class Installed:
    """The packages in some folders, which are searched as sys.path is."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self.folders = list(folders)
        self._modules: dict[str, Module | None] = {}
        self._definitions: dict[tuple[str, str], Definition | None] = {}

    def module(self, dotted: str) -> Module | None:
        if dotted not in self._modules:
            self._modules[dotted] = self._find_module(dotted)
        return self._modules[dotted]

    def code(self, dotted: str) -> str:
        """Return a module's code; empty if it isn't there."""
        module = self.module(dotted)
        if module:
            return module.code
        return ""

    def definition(self, dotted: str, depth: int = 0) -> Definition | None:
        """Find the class or function that a name such as "trl.SFTConfig" stands for."""
        above, _, name = dotted.rpartition(".")
        module = self.module(above)
        if module is None:
            return None
        return self.look_up(module, name, depth)

    def look_up(self, module: Module, name: str, depth: int = 0) -> Definition | None:
        """Find what a name stands for in a module. None also where it may be one of several."""
        key = module.name, name
        if key not in self._definitions and depth < DEEPEST_IMPORT:
            self._definitions[key] = None  # imports may form a circle
            self._definitions[key] = self._look_up(module, name, depth + 1)
        return self._definitions.get(key)

    def listed(self, dotted: str) -> list[Definition | None]:
        """Find a class, or the classes in a variable such as `classes = (A, B)` or `parser = Parser((A, B))`."""
        above, _, name = dotted.rpartition(".")
        module = self.module(above)
        if module is None:
            return [None]
        if found := self.look_up(module, name):
            return [found]
        values = module.assigned(name)
        value = values[0] if len(values) == 1 else None
        if isinstance(value, ast.Call) and value.args:
            value = value.args[0]
        if not isinstance(value, ast.Tuple | ast.List):
            return [None]
        return [self.look_up(module, ast.unparse(item)) for item in value.elts]

    def _look_up(self, module: Module, name: str, depth: int) -> Definition | None:
        first, dot, rest = name.partition(".")
        if dot:  # as in transformers.Trainer
            return self.definition(f"{module.imports.get(first, [first])[0]}.{rest}", depth)
        found: list[Definition | None] = []
        for start in re.finditer(rf"\n(?:( *)class|def) {re.escape(name)}\b", module.code):
            is_nested = bool(start[1])
            found.append(None if is_nested else _definition_at(module, name, start.start() + 1))
        origins = list(module.imports.get(name, ()))
        for value in module.assigned(name):
            if isinstance(value, ast.Call) and ast.unparse(value.func) == "partial" and len(value.args) == 1:
                value = value.args[0]  # it takes the same keywords
            if isinstance(value, ast.Name) and value.id in module.imports:
                origins += module.imports[value.id]
            elif isinstance(value, ast.Name):
                found.append(self.look_up(module, value.id, depth))
            else:
                found.append(None)
        for origin in origins:
            if self.module(origin.partition(".")[0]):  # else that import can't be the one that holds
                found.append(self.definition(origin, depth))
        if not found and module.is_package and not origins:
            found = self._in_own_file(module, name, depth)
        if len(set(found)) != 1:
            return None
        return found[0]

    def _in_own_file(self, package: Module, name: str, depth: int) -> list[Definition | None]:
        """Find a class that is exported lazily with no import statement, in the file that is named for it."""
        file = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower().replace("arguments", "args")
        found = (self.definition(f"{package.name}.{place}.{name}", depth) for place in (file, f"trainer.{file}"))
        return [definition for definition in found if definition]

    def _find_module(self, dotted: str) -> Module | None:
        above, _, name = dotted.rpartition(".")
        if not name.isidentifier():
            return None
        folders = self.folders
        if above:
            parent = self.module(above)
            if parent is None or not parent.is_package:
                return None
            folders = [parent.path.parent]
        for folder in folders:
            for path in (folder / name / "__init__.py", folder / f"{name}.py"):
                if os.path.isfile(path):
                    return Module(dotted, path)
        return None


def statement_at(code: str, start: int, indent: str) -> str:
    """Cut out the statement that starts here: up to the next line that is no deeper and closes no bracket."""
    end = re.compile(rf"\n {{0,{len(indent)}}}[^\s)\]}}]").search(code, start)
    return code[start : end.start() if end else len(code)]


def parse(statement: str) -> ast.stmt | None:
    """Parse one statement, at any indentation."""
    try:
        return parse_python(textwrap.dedent(statement)).body[0]
    except (SyntaxError, ValueError, IndexError, RecursionError):
        return None


def strings_in(text: str) -> set[str]:
    """Return the quoted words of some code."""
    return set(re.findall(r"""["']([\w.-]+)["']""", text))


def _definition_at(module: Module, name: str, start: int) -> Definition:
    decorators = []
    line_end = start - 1
    while line_end > 0:
        line_start = module.code.rfind("\n", 0, line_end)
        line = module.code[line_start + 1 : line_end]
        if line.startswith("@"):
            decorators.append(line[1:].partition("(")[0].rpartition(".")[2].strip())
        elif line[:1] not in ("", " ", ")"):
            break
        line_end = line_start
    return Definition(module, name, tuple(decorators), statement_at(module.code, start, ""))


def _without_prose(token: re.Match[str]) -> str:
    if token[0].startswith("#"):
        return ""
    if token[0].startswith(('"""', "'''")):
        return '""'
    return token[0]
