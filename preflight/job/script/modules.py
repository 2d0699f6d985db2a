"""Finds modules as the job's Python would, and tells the user's own from libraries."""

import ast
import itertools
import os
import re
import sys
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.version import Version

from preflight.core.plugins import Unavailable
from preflight.core.text import KiB
from preflight.facts.python import PythonEnv
from preflight.job.editable import editable_packages
from preflight.knowledge import versions
from preflight.system.files import BadFile, names_in, parse_python, read_bytes

if TYPE_CHECKING:
    from preflight.job.declarations.source import Installed

FILE_LIMIT = 256 * KiB
TOTAL_LIMIT = 512 * KiB
COUNT_LIMIT = 200

# Known by their public names, so never read, even where they are installed as editable.
MODELLED = frozenset(("torch", "transformers", "trl", "peft", "accelerate", "deepspeed"))
LARGE = ("apex", "diffusers", "flash_attn", "liger_kernel", "lightning", "megatron", "ray", "timm", "unsloth", "vllm")
# These change neither a model nor the settings that they are handed.
HARMLESS = (
    "bitsandbytes",
    "clearml",
    "click",
    "comet_ml",
    "datasets",
    "dotenv",
    "draccus",
    "evaluate",
    "fire",
    "huggingface_hub",
    "loguru",
    "mlflow",
    "neptune",
    "numpy",
    "omegaconf",
    "packaging",
    "pandas",
    "PIL",
    "psutil",
    "pyrallis",
    "rich",
    "safetensors",
    "simple_parsing",
    "sklearn",
    "swanlab",
    "tensorboard",
    "tensorboardX",
    "torchvision",
    "tqdm",
    "trackio",
    "typer",
    "tyro",
    "wandb",
    "yaml",
)
FAMILIAR = MODELLED | sys.stdlib_module_names | {*HARMLESS, "object"}
# .pth files that are known to supply no module that we can't find.
PLAIN_HOOKS = ("distutils-precedence", "_virtualenv", "__editable__", "coloredlogs", "easy-install", "a1_coverage")


class Modules:
    def __init__(self, first: Iterable[Path], python: PythonEnv | None) -> None:
        self.python = python
        self.search = list(dict.fromkeys([*first, *(python.paths if python else ())]))  # as sys.path
        self._sites = python.site_packages if python else ()
        self.read: list[Path] = []
        self.sources: list[bytes] = []
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def version(self, package: str) -> Version | None:
        """The release that the job gets. None where it was not seen, or a wrapper may install another."""
        return self.python.settled(package) if self.python else None

    def mention(self, *words: bytes) -> bool:
        """Whether any file that was read holds one of these words, in a line that is reached or not."""
        return any(word in source for word in words for source in self.sources)

    def find(self, name: str, folders: Iterable[Path] | None = None) -> list[Path]:
        """A module's file or a package's __init__.py; else the folders of a namespace package; else nothing."""
        namespace = []
        for folder in self.search if folders is None else folders:
            for entry in self._listing(folder).get(name, ()):
                path = folder / entry
                if entry.endswith((".py", ".so", ".pyc")):
                    return [path]
                if entry == name and os.path.isfile(path / "__init__.py"):
                    return [path / "__init__.py"]
                if entry == name and os.path.isdir(path):
                    namespace.append(path)
        if folders is None and name in self._editables:
            target = self._editables[name]
            return self.find(target.name, [target.parent]) or namespace
        return namespace

    def is_own(self, name: str, found: list[Path]) -> bool:
        """Whether a module that was found there is the user's own code, and so is read."""
        if not found or name in MODELLED or name in LARGE or name in sys.builtin_module_names:
            return False
        path = found[0]
        script_folder = self.search[0]
        is_file_beside_script = path.parent == script_folder and path.suffix == ".py"
        if name in FAMILIAR and not is_file_beside_script:
            return name not in sys.stdlib_module_names and path == script_folder / name / "__init__.py"
        for part in path.parts:
            if part in ("site-packages", "dist-packages") or re.match(r"python3\.\d+$", part):
                return False
        return not any(path.is_relative_to(site) for site in self._sites)

    def lacks(self, name: str) -> bool:
        """Whether nothing in the job's Python may supply a module that was not found."""
        if not self.python or name == "__main__" or _is_standard(name, self.python.python):
            return False
        if name == "distutils":
            return "setuptools" not in self.python.packages
        if any(mapped.startswith(f"{name}.") for mapped in self._editables):  # a namespace package
            return False
        return name.lower().replace("_", "-") not in self.python.packages

    @cached_property
    def installed(self) -> "Installed":
        """The libraries' source. None of it counts where a wrapper may yet install other releases."""
        from preflight.job.declarations.source import Installed

        if self.python and self.python.may_change:
            return Installed([])
        return Installed([*self.search, *(folder.parent for folder in self._editables.values())])

    def has_hooks(self) -> bool:
        """Whether an archive on the path, or code that runs at start-up, may supply what we can't find."""
        if any(os.path.isfile(path) for path in self.search):
            return True
        for path in (*self.find("sitecustomize"), *self.find("usercustomize")):
            if re.search(rb"\b(sys|site)\b", _content(path)):
                return True
        for site in self._sites:
            for name in itertools.chain.from_iterable(self._listing(site).values()):
                may_be_hook = name.endswith(".pth") and not name.startswith(PLAIN_HOOKS) and "nspkg" not in name
                if may_be_hook and b"import " in _content(site / name):
                    return True
        return False

    def parse(self, path: Path) -> ast.Module:
        """Read and parse a file, within the limits. Raises `Unavailable`."""
        if len(self.read) >= COUNT_LIMIT or sum(map(len, self.sources)) > TOTAL_LIMIT:
            raise Unavailable(f"the script imports over {COUNT_LIMIT} files or {TOTAL_LIMIT // KiB} KiB of code")
        try:
            source = read_bytes(path, FILE_LIMIT)
            self.sources.append(source)
            tree = parse_python(source)
        except BadFile as refusal:
            raise Unavailable(f"{path.name} {refusal}") from None
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            line = f":{error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
            ours = f"{sys.version_info.major}.{sys.version_info.minor}"
            raise Unavailable(f"{path.name}{line} can't be parsed as Python {ours}") from None
        self.read.append(path)
        return tree

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        """A folder's entries, by the name before their first dot."""
        if folder not in self._listings:
            self._listings[folder] = {}
            for entry in names_in(folder):
                self._listings[folder].setdefault(entry.partition(".")[0], []).append(entry)
        return self._listings[folder]

    @cached_property
    def _editables(self) -> dict[str, Path]:
        return editable_packages(self._sites)


def _is_standard(name: str, python: tuple[int, int]) -> bool:
    """Whether the module comes with the job's Python, which may be older or newer than ours."""
    for change, names in versions.STDLIB_ADDED.items():
        if name in names:
            return change.holds_for(python)
    for change, names in versions.STDLIB_REMOVED.items():
        if name in names:
            return not change.holds_for(python)
    return name in sys.stdlib_module_names


def _content(path: Path) -> bytes:
    try:
        return read_bytes(path)
    except (BadFile, Unavailable):
        return b""
