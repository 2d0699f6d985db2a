"""Where Hydra looks for a config: folders, packages, and the script's ConfigStore."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from preflight.core.plugins import Unavailable
from preflight.core.text import closest, listing, quote, shorten
from preflight.facts.training import Source
from preflight.job.context import Refused
from preflight.job.hydra import tree
from preflight.job.hydra.tree import Section
from preflight.system.files import BadFile, names_in, read_text, read_yaml

MOST_LOADS = 300
HEADER = re.compile(r"\s*#[ \t]*@package[ \t]+(\S+)")  # it counts only before any other line
# Hydra's own plugins, which add configs only under hydra/.
PLAIN_PLUGINS = re.compile(r"hydra_(colorlog|\w+_launcher|\w+_sweeper)|__pycache__")


class Config(NamedTuple):
    """One file, or one node of the ConfigStore."""

    content: Any  # a section; for a file that holds a list, an unseen setting
    defaults: list[Any]
    package: str | None = None  # of its `# @package` header


def make_config(content: Section, package: str | None) -> Config:
    """Take the defaults list out of a config's content."""
    defaults = content.pop("defaults", None)
    if defaults is None:
        return Config(content, [], package)
    if isinstance(defaults, Section) or not isinstance(defaults.value, list):
        raise Unavailable("a defaults list was not seen")
    return Config(content, defaults.value, package)


class ConfigRepository:
    def __init__(self, cwd: Path, python_path: Sequence[Path]) -> None:
        self.cwd = cwd
        self.python_path = python_path
        self.folders: list[Path] = []
        self.stored: dict[str, Config] = {}  # by group/name
        self.is_complete = not self._has_plugins()  # no config comes from anywhere else
        self._loads = 0

    def _has_plugins(self) -> bool:
        names = [name for folder in self.python_path for name in names_in(folder / "hydra_plugins")]
        return not all(PLAIN_PLUGINS.fullmatch(name) for name in names)

    def add_place(self, place: str, base: Path) -> None:
        """Search a folder, which counts from `base`, or a package."""
        if place.startswith("pkg://"):
            relative = place.removeprefix("pkg://").replace(".", "/")
            candidates = [folder / relative for folder in self.python_path]
        else:
            candidates = [base / place.removeprefix("file://")]
        found = [Path(os.path.normpath(folder)) for folder in candidates if os.path.isdir(folder)]
        self.folders += found[:1]
        if not found and (place.startswith("pkg://") or "${" in place):
            self.is_complete = False

    def has_group(self, group: str) -> bool:
        if any(name.startswith(f"{group}/") for name in self.stored):
            return True
        return bool(group) and any(os.path.isdir(folder / group) for folder in self.folders)

    def options(self, group: str) -> list[str]:
        """The names of the configs in a group; the empty one is the top."""
        names = {name.rpartition("/")[2] for name in self.stored if name.rpartition("/")[0] == group}
        for folder in self.folders:
            names |= {name.removesuffix(".yaml") for name in names_in(folder / group) if name.endswith(".yaml")}
        return sorted(names)

    def load(self, name: str) -> Config | None:
        """Read a config, such as "model/small". Raises `Refused` for a broken file, and `Unavailable`."""
        self._loads += 1
        if self._loads > MOST_LOADS or name.endswith(".yml"):
            raise Unavailable(f"{name} is left unread")
        name = name.removesuffix(".yaml")
        for folder in self.folders:
            path = folder / f"{name}.yaml"
            if os.path.isfile(path):
                return self._read(path)
        return self.stored.get(name)

    def _read(self, path: Path) -> Config:
        shown = os.path.relpath(path, self.cwd) if path.is_relative_to(self.cwd) else str(path)
        try:
            content = read_yaml(path, unique_keys=True)
            header = HEADER.match(read_text(path)[:4096])
        except BadFile as error:
            if "!!" in str(error) or "tag" in str(error):  # OmegaConf knows tags that we don't
                raise Unavailable(f"{shown} {error}") from None
            raise Refused(
                f"{shown} {error}", cause="Hydra would stop as it reads it.", fix=f"Mend {quote(shown)}."
            ) from None
        if not isinstance(content, dict | None):
            return Config(tree.UNSEEN, [], header[1] if header else None)
        return make_config(tree.build(content or {}, Source("file", shown)), header[1] if header else None)

    def no_such_config(self, name: str, typed: bool) -> Exception:
        """The error for a main config that was not found. One that the script names may come from unread code."""
        group, _, last = name.removesuffix(".yaml").rpartition("/")
        known = self.options(group)
        if not typed or not known or not self.is_complete:
            return Unavailable(f"the config {name} was not found")
        close = closest(last, known, 0) or known[0]
        return Refused(
            f"Hydra has no config {shorten(name, 40)}",
            cause=f'It would stop with "Cannot find primary config". There are {listing(known)}.',
            fix=f"Use the nearest:\n  --config-name {quote(os.path.join(group, close))}",
        )
