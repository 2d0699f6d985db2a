"""The names that an installed class takes: its dataclass or pydantic fields, or its constructor's parameters."""

import ast
import re
from collections.abc import Iterable
from typing import NamedTuple

from preflight.job.declarations.source import Definition, Installed, Module, parse, strings_in

PLAIN_BASES = ("object", "ABC", "Generic", "Protocol")
PYDANTIC_BASE = "BaseModel"
PLAIN_DECORATORS = ("dataclass", "requires", "add_start_docstrings", "auto_docstring", "final")
MAY_CHANGE_THE_CONSTRUCTOR = ("__new__", "__init_subclass__")
DEEPEST_BASE = 16
# A field or a constructor under a condition, or a constructor that is assigned.
DECLARES_OTHERWISE = re.compile(r"(if|elif|else|try|except)\b.*\n +(\w+: |def __init__)|__init__ =", re.DOTALL)
NO_ARGUMENT = re.compile(r"\w+\s*:\s*(typing\.)?ClassVar\b|.*\binit=False\b", re.DOTALL)


class Field(NamedTuple):
    """The declaration of one field, which is parsed only where the job sets it."""

    module: Module
    text: str

    def node(self) -> ast.AnnAssign | None:
        node = parse(self.text)
        if isinstance(node, ast.AnnAssign):
            return node
        return None

    def option(self, name: str) -> ast.expr | None:
        """Return a keyword of its `field(...)`, or an entry of the metadata there."""
        node = self.node()
        if node is None or not isinstance(node.value, ast.Call):
            return None
        for keyword in node.value.keywords:
            if keyword.arg == name:
                return keyword.value
            if keyword.arg == "metadata" and isinstance(keyword.value, ast.Dict):
                for key, value in zip(keyword.value.keys, keyword.value.values, strict=True):
                    if isinstance(key, ast.Constant) and key.value == name:
                        return value
        return None

    def default(self) -> ast.Constant | None:
        """Return its default, if that is a constant."""
        node = self.node()
        value = self.option("default") or (node.value if node else None)
        if isinstance(value, ast.Constant):
            return value
        return None

    def aliases(self) -> set[str]:
        """Return its other names, for pydantic or for HfArgumentParser."""
        found: set[str] = set()
        if "alias" in self.text:
            for name in ("alias", "validation_alias", "aliases"):
                if value := self.option(name):
                    found |= {word.lstrip("-").replace("-", "_") for word in strings_in(ast.unparse(value))}
        return found


class ClassBody:
    """A class's own statements, as text."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.fields: dict[str, Field] = {}
        self.methods: dict[str, str] = {}  # each with its decorators
        self.others: list[str] = []
        first_line = re.search(r":\s*\n( +)\S", definition.text)
        indent = first_line[1] if first_line else "    "
        split_at = first_line.start() + 1 if first_line else len(definition.text)
        self.header = parse(definition.text[:split_at] + " pass") or parse(definition.text)
        decorators = ""
        for statement in re.split(rf"\n(?={indent}[^\s)\]}}])", definition.text[split_at:])[1:]:
            if statement.lstrip().startswith("@"):
                decorators += statement + "\n"
                continue
            self._take(statement, decorators)
            decorators = ""

    def _take(self, statement: str, decorators: str) -> None:
        if method := re.match(r" *(?:async )?def (\w+)", statement):
            self.methods[method[1]] = decorators + statement
        elif field := re.match(r" *(?!else\b|try\b)(\w+) *:", statement):
            self.fields[field[1]] = Field(self.definition.module, statement)
        else:
            self.others.append(statement.strip())

    @property
    def bases(self) -> list[str]:
        if not isinstance(self.header, ast.ClassDef):
            return []
        return [ast.unparse(base).partition("[")[0] for base in self.header.bases]

    @property
    def is_dataclass(self) -> bool:
        return "dataclass" in self.definition.decorators

    @property
    def is_plain(self) -> bool:
        """Whether its statements alone decide what it takes."""
        if not isinstance(self.header, ast.ClassDef) or self.header.keywords:
            return False
        if any(name in self.methods for name in MAY_CHANGE_THE_CONSTRUCTOR):
            return False
        if any(DECLARES_OTHERWISE.match(statement) for statement in self.others):
            return False
        return all(name in PLAIN_DECORATORS for name in self.definition.decorators)


class Declared(NamedTuple):
    """What one class takes, or several that share a parser."""

    names: frozenset[str]
    fields: dict[str, Field]
    lineages: tuple[tuple[ClassBody, ...], ...]  # each class with its ancestors, in the order of lookup


def declared_by(installed: Installed, dotted_names: Iterable[str]) -> Declared | None:
    """Read what these classes take together. None if any is not found, or may take any name."""
    names: set[str] = set()
    fields: dict[str, Field] = {}
    lineages: list[tuple[ClassBody, ...]] = []
    for dotted in dotted_names:
        for definition in installed.listed(dotted):
            declared = read_class(installed, definition) if definition else None
            if declared is None:
                return None
            names |= declared.names
            fields |= declared.fields
            lineages += declared.lineages
    return Declared(frozenset(names), fields, tuple(lineages))


def read_class(installed: Installed, definition: Definition) -> Declared | None:
    """Read what a class or a function takes. None where it may take any name."""
    if definition.is_function:
        return _function(definition)
    lineage = _lineage(installed, definition, 0)
    known = tuple(body for body in lineage if body)
    if not all(body.is_plain for body in known):
        return None
    if any(PYDANTIC_BASE in body.bases for body in known):
        if len(known) == len(lineage):
            return _pydantic_model(known)
        return None
    names: set[str] = set()
    for position, body in enumerate(lineage):
        if body is None:
            return None
        if "__init__" in body.methods:
            constructor = _constructor(body.methods["__init__"])
            if constructor is None:
                return None
            names |= constructor.names
            if not constructor.hands_on:
                return Declared(frozenset(names), {}, (known,))
        elif body.is_dataclass:
            if None in lineage[position:]:
                return None
            fields = _fields([each for each in known[position:] if each.is_dataclass])
            return Declared(frozenset(names | _names_of(fields)), fields, (known,))
    return None


def read_members(installed: Installed, definition: Definition) -> Declared | None:
    """Read a class's fields and ancestors, whatever it does with other names. None if an ancestor is not found."""
    lineage = _lineage(installed, definition, 0)
    known = tuple(body for body in lineage if body)
    if len(known) < len(lineage) or not all(body.is_plain for body in known):
        return None
    fields = _fields(known)
    return Declared(frozenset(_names_of(fields)), fields, (known,))


def post_inits(installed: Installed, lineage: tuple[ClassBody, ...]) -> list[ClassBody]:
    """Return the classes whose __post_init__ runs, the subclass first."""
    running: list[ClassBody] = []
    next_is_called = True
    called_by_name: set[Definition | None] = set()
    for body in lineage:
        method = body.methods.get("__post_init__")
        if body.definition in called_by_name:
            next_is_called = True
        if method and next_is_called:
            running.append(body)
            next_is_called = re.search(r"\bsuper\([\w, ]*\)\.__post_init__\(", method) is not None
            for name in re.findall(r"(\w+)\.__post_init__\(self", method):
                called_by_name.add(installed.look_up(body.definition.module, name))
    return running


def _lineage(installed: Installed, definition: Definition, depth: int) -> list[ClassBody | None]:
    """Return a class and its ancestors, each before its own bases. None stands for one that was not found."""
    body = ClassBody(definition)
    lineage: list[ClassBody | None] = [body]
    for name in body.bases:
        if name.rpartition(".")[2] in (*PLAIN_BASES, PYDANTIC_BASE):
            continue
        base = installed.look_up(definition.module, name)
        if base is None or base == definition or depth > DEEPEST_BASE:
            lineage.append(None)
            continue
        ancestors = _lineage(installed, base, depth + 1)
        shared = {each.definition for each in ancestors if each}
        lineage = [each for each in lineage if each is None or each.definition not in shared] + ancestors
    return lineage


def _fields(lineage: Iterable[ClassBody]) -> dict[str, Field]:
    fields: dict[str, Field] = {}
    for body in lineage:
        fields = body.fields | fields
    return {name: field for name, field in fields.items() if not NO_ARGUMENT.match(field.text.lstrip())}


def _names_of(fields: dict[str, Field]) -> set[str]:
    names = set(fields)
    for field in fields.values():
        names |= field.aliases()
    return names


def _pydantic_model(lineage: tuple[ClassBody, ...]) -> Declared | None:
    """Read a model that forbids other keys, and has no validator which could rename them first."""
    text = "\n".join(body.definition.text for body in lineage)
    extra = re.search(r"""\bextra ?= ?(?:["']|Extra\.)(\w+)""", text)
    if extra is None or extra[1] != "forbid":
        return None
    if re.search(r"""model_validator\(mode=["'](before|wrap)|root_validator\(pre=True|alias_generator""", text):
        return None
    fields = _fields(lineage)
    unannotated = {found[1] for body in lineage for each in body.others if (found := re.match(r"(\w+) = ", each))}
    return Declared(frozenset(_names_of(fields) | unannotated - {"model_config"}), fields, (lineage,))


def _function(definition: Definition) -> Declared | None:
    """Read a function's parameters as fields. One without a default has no value there."""
    node = parse(definition.text)
    if not isinstance(node, ast.FunctionDef) or node.args.kwarg or set(definition.decorators) - {"deprecated"}:
        return None
    positional = [*node.args.posonlyargs, *node.args.args]
    optional = positional[len(positional) - len(node.args.defaults) :]
    optional += [each for each, value in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True) if value]
    fields = {}
    for parameter in (*node.args.args, *node.args.kwonlyargs):
        annotation = ast.unparse(parameter.annotation) if parameter.annotation else "Any"
        default = " = ..." if parameter in optional else ""
        fields[parameter.arg] = Field(definition.module, f"{parameter.arg}: {annotation}{default}")
    return Declared(frozenset(fields), fields, ())


class Constructor(NamedTuple):
    names: set[str]
    hands_on: bool  # other keywords go to the parent's


def _constructor(method: str) -> Constructor | None:
    """Read an __init__. None where it keeps unknown keywords, or has a decorator that may."""
    signature = re.search(r"def __init__\(.*?\)( -> [\w\"]+)?:(?= *\n)", method, re.DOTALL)
    node = parse(method[: signature.end()] + " pass" if signature else method)
    if not isinstance(node, ast.FunctionDef):
        return None
    names = {argument.arg for argument in (*node.args.args[1:], *node.args.kwonlyargs)}
    for decorator in map(ast.unparse, node.decorator_list):
        if "deprecate" not in decorator.partition("(")[0]:
            return None
        names |= {word for word in strings_in(decorator) if word.isidentifier()}
    if node.args.kwarg is None:
        return Constructor(names, hands_on=False)

    rest = node.args.kwarg.arg
    body = method[signature.end() :] if signature else ""
    by_name = rf"""\b{rest}(?:\.pop\(|\.get\(|\[)\s*["'](\w+)["']|["'](\w+)["'] (?:not )?in {rest}\b"""
    names |= {first or second for first, second in re.findall(by_name, body)}
    uses = re.findall(rf"\b{rest}\b", re.sub(by_name, "", body))
    if len(uses) != 1 or not _goes_to_parent(method, rest):
        return None
    return Constructor(names, hands_on=True)


def _goes_to_parent(method: str, rest: str) -> bool:
    """Say whether a constructor calls super().__init__(**rest)."""
    function = parse(method)
    for node in ast.walk(function) if function else ():
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "super().__init__":
            return any(each.arg is None and ast.unparse(each.value) == rest for each in node.keywords)
    return False
