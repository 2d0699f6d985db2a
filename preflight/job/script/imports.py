"""Follows imports into the user's own modules, and notes the libraries that are asked for."""

import ast
import os
from pathlib import Path
from typing import Any

from preflight.core.plugins import Unavailable
from preflight.facts.declarations import ImportedName
from preflight.facts.script import Import
from preflight.job.script.modules import FAMILIAR, Modules
from preflight.job.script.statements import Statements
from preflight.job.script.values import LibraryObject, Scope


class Imports(Statements):
    def __init__(self, modules: Modules, cwd: Path, until: float) -> None:
        super().__init__(until)
        self.modules, self.cwd = modules, cwd
        self.libraries: dict[str, LibraryObject] = {}
        self.missing: dict[str, Import] = {}
        self.imported: list[ImportedName] = []  # from libraries, on lines that are surely reached
        self.unread: list[str] = []
        self.path_extended = False  # the script may make more modules importable
        self._own: dict[str, Scope | None] = {}
        self._folders: dict[Scope, list[Path]] = {}  # of each package

    def library(self, name: str) -> LibraryObject:
        """The object that stands for a top-level library."""
        return self.libraries.setdefault(name, LibraryObject(name))

    def may_have_generators(self) -> bool:
        return self.modules.mention(b"yield")

    def run_main(self, path: Path, package: str = "") -> Scope:
        """Run the script, and give its names. Raises `Unavailable` where it can't be parsed."""
        tree = self.modules.parse(path)
        if package:
            self._module(package, None)
        scope = self._scope(path, "__main__", package)
        self.block(tree.body, scope)
        return scope

    def locate(self, dotted: str) -> Path | None:
        """The file that `python -m` would run, if it is the user's own."""
        folders, found = None, []
        for part in [*dotted.split("."), "__main__"]:
            found = self.modules.find(part, folders)
            if folders is None and not self.modules.is_own(part, found):
                return None
            folders = _package_folders(found)
            if not folders:
                break
        return found[0] if found and not folders else None

    def import_names(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        if isinstance(node, ast.ImportFrom):
            self._import_from(node, scope)
            return
        where = scope.where(node)
        for alias in node.names:
            module = self._module(alias.name, where)
            self._note_import(module, alias.name, "", where)
            if alias.asname:
                self.bind(alias.asname, module, scope)
            else:
                top = alias.name.partition(".")[0]
                self.bind(top, self._module(top, where), scope)

    def import_dotted(self, top: str, rest: list[str]) -> Any:
        """What a name such as "models.small.Net" stands for, where a library imports it for the script."""
        found = self._module(top, None)
        for count, part in enumerate(rest, 1):
            if isinstance(found, Scope) and part not in found.names:
                self._read(".".join([top, *rest[:count]]))
            found = self.attribute(found, part)
        return found

    def _import_from(self, node: ast.ImportFrom, scope: Scope) -> None:
        name = _absolute_name(node, scope.package)
        if node.level and not scope.package:  # a relative import outside any package
            module = LibraryObject("?")
        else:
            module = self._module(name, scope.where(node))
        for alias in node.names:
            if alias.name == "*":
                if isinstance(module, LibraryObject) and module.library not in FAMILIAR:
                    self.doubt_constants(scope)
                scope.names |= _starred_names(module)
                continue
            self._note_import(module, name, alias.name, scope.where(node))
            if isinstance(module, Scope) and alias.name not in module.names:
                self._read(f"{name}.{alias.name}")
            self.bind(alias.asname or alias.name, self.attribute(module, alias.name), scope)

    def _module(self, dotted: str, where: str | None) -> Any:
        """Import a module: read it if it is the user's own, or else give the object that stands for it."""
        top, *rest = dotted.split(".")
        if top in self._own or (top not in self.libraries and self.modules.is_own(top, self.modules.find(top))):
            return self._read(dotted) or LibraryObject(f"?.{dotted}")
        if where:
            self._note_if_missing(top, where)
        module: Any = self.library(top)
        for part in rest:
            module = self.attribute(module, part)
        return module

    def _note_import(self, module: Any, dotted: str, name: str, where: str) -> None:
        is_library = isinstance(module, LibraryObject) and module.library != "?"
        if is_library and self.reach.certain and not self.reach.contexts:  # a context may suppress the error
            self.imported.append(ImportedName(dotted, name, where))

    def _note_if_missing(self, top: str, where: str) -> None:
        if not self.reach.certain or top in self.missing:
            return
        if self.modules.lacks(top) and not self.modules.find(top):
            may_be_found = self.path_extended or "path" in self.library("sys").attrs or self.modules.has_hooks()
            self.missing[top] = Import(top, where, certain=not (may_be_found or self.unread))

    def _read(self, dotted: str) -> Scope | None:
        """Run one of the user's modules, once. None where it can't be found or parsed."""
        if dotted in self._own:
            return self._own[dotted]
        above, _, name = dotted.rpartition(".")
        parent = self._read(above) if above else None
        if dotted in self._own:  # its package has imported it
            return self._own[dotted]
        if not above:
            found = self.modules.find(name)
        elif parent:
            found = self.modules.find(name, self._folders.get(parent, []))
        else:
            found = []
        self._own[dotted] = None
        if not found:
            return None
        folders = _package_folders(found)
        try:
            body = self.modules.parse(found[0]).body if found[0].suffix == ".py" else []
        except Unavailable as reason:
            self.unread.append(reason.reason)
            return None
        scope = self._own[dotted] = self._scope(found[0], dotted, dotted if folders else above)
        self._folders[scope] = folders
        if parent:
            parent.names[name] = scope
        with self.permanently():
            self.block(body, scope)
        return scope

    def _scope(self, path: Path, name: str, package: str) -> Scope:
        label = os.path.relpath(path, self.cwd) if path.is_relative_to(self.cwd) else path.name
        scope = Scope(path, label, package=package)
        scope.names |= {"__name__": name, "__file__": str(path)}
        return scope


def _absolute_name(node: ast.ImportFrom, package: str) -> str:
    """The module of `from ... import`, with its leading dots resolved."""
    parts = []
    if node.level and package:
        parents = package.split(".")
        parts = parents[: len(parents) - node.level + 1]
    if node.module:
        parts.append(node.module)
    return ".".join(parts)


def _starred_names(module: Any) -> dict[str, Any]:
    """What `import *` brings. Of a library only its name is kept, for names that nothing else explains."""
    if isinstance(module, Scope):
        return {name: value for name, value in module.names.items() if not name.startswith("__")}
    return {"*": getattr(module, "name", "?")}


def _package_folders(found: list[Path]) -> list[Path]:
    """Where the submodules are of what `Modules.find` found."""
    if not found or found[0].suffix in (".so", ".pyc"):
        return []
    if found[0].name == "__init__.py":
        return [found[0].parent]
    if found[0].suffix == ".py":
        return []
    return found
