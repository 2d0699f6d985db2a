"""Whether an installed module has a name. Any sign of it counts, so that only a name which is surely gone is missed."""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from preflight.job.declarations.source import Installed, Module
from preflight.system.files import read_if_possible

# transformers answers for these with another class or module, where the one that is asked for is gone.
SUBSTITUTED_ENDINGS = ("Fast", "Tokenizer", "ImageProcessor", "_fast")
MAKES_NAMES = re.compile(
    r"def __getattr__\(\w+(: str)?\)|(globals\(\)|module\.__dict__)(\[[^\]]*\] =|\.update)|setattr\(sys\.modules"
)
EXPORTS_ITS_FOLDER = "define_import_structure("


def first_missing_module(installed: Installed, dotted: str) -> str | None:
    """Return the first part of a dotted module that surely doesn't exist, with all the parts before it."""
    top, *rest = dotted.split(".")
    parent = installed.module(top)
    for part in rest:
        if parent is None or not parent.is_package:
            return None
        name = f"{parent.name}.{part}"
        if installed.module(name) is None:
            may_be_alias = part.endswith(SUBSTITUTED_ENDINGS) or parent.mentions(part)
            if may_be_alias or _has_entry(parent, part):
                return None
            return name
        parent = installed.module(name)
    return None


def lacks(installed: Installed, module: Module, name: str, until: float, seen: tuple[str, ...] = ()) -> bool:
    """Say whether `from module import name` surely fails. `until` is on the clock of time.monotonic()."""
    if not module.code.strip() or name.startswith("__") or module.mentions(name):
        return False
    if MAKES_NAMES.search(module.code) or _has_entry(module, name):
        return False
    if module.is_package and EXPORTS_ITS_FOLDER in module.code:
        return not name.endswith(SUBSTITUTED_ENDINGS) and _no_file_exports(module.path.parent, name, until)
    for origin in module.imports.get("*", ()):
        starred = installed.module(origin.removesuffix(".*"))
        if starred is None:
            return False
        if starred.name not in seen and not lacks(installed, starred, name, until, (*seen, module.name)):
            return False
    return True


def _has_entry(package: Module, name: str) -> bool:
    """Say whether a package holds a folder or a file of this name, perhaps a compiled one."""
    if not package.is_package:
        return False
    return any(entry.name.partition(".")[0] == name for entry in _entries(package.path.parent))


def _no_file_exports(folder: Path, name: str, until: float) -> bool:
    """Search a package that exports what its files list in `__all__`, as transformers does with its models."""
    if os.path.isdir(folder / "models"):
        folder = folder / "models"
    for path in _likeliest_first(folder, name.lower().replace("_", "")):
        if time.monotonic() > until or path.stem == name:
            return False
        text = read_if_possible(path)
        if name in text and re.search(rf'"{name}"|\n(class|def) {name}\b', text):
            return False
    return True


def _likeliest_first(folder: Path, wanted: str) -> Iterator[Path]:
    """Yield the Python files below a folder. Those of llama/ come first for "llamaconfig"."""

    def rank(entry: os.DirEntry[str]) -> tuple[int, str]:
        is_prefix = wanted.startswith(entry.name.replace("_", ""))
        return -len(entry.name) if is_prefix else 0, entry.name

    for entry in sorted(_entries(folder), key=rank):
        if entry.name.endswith(".py") and not entry.name.startswith(("modular_", "convert_")):
            yield Path(entry.path)
        elif entry.name != "__pycache__" and entry.is_dir(follow_symlinks=False):
            yield from _likeliest_first(Path(entry.path), wanted)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []
