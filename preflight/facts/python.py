"""The job's Python environment, read from its files."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from preflight.core.text import quote
from preflight.knowledge.versions import release


class Package(NamedTuple):
    version: str
    metadata: Path | None = None  # its .dist-info or .egg-info


@dataclass(frozen=True, kw_only=True)
class PythonEnv:
    """The Python that the ranks run under, and its packages."""

    executable: Path
    prefix: Path  # of the virtual or conda environment, else of the installation
    python: tuple[int, int]
    paths: tuple[Path, ...] = ()  # sys.path: PYTHONPATH, the standard library, site-packages and their .pth lines
    site_packages: tuple[Path, ...] = ()
    packages: Mapping[str, Package] = field(default_factory=dict, repr=False)  # by name-like-this
    active_prefix: Path | None = None  # the activated environment, where that is another one
    may_change: bool = False  # a wrapper such as `uv run` may install packages before the job starts
    uses_uv: bool = False  # uv made it, without pip

    def pip(self, verb: str = "install") -> str:
        """Return the start of a command that installs into it, or uninstalls."""
        if self.uses_uv:
            return f"uv pip {verb} --python {quote(self.executable)}"
        if verb == "uninstall":
            return f"{quote(self.executable)} -m pip uninstall -y"
        return f"{quote(self.executable)} -m pip {verb}"

    def installed(self, name: str) -> Version | None:
        """Return an installed distribution's release, or None if it is missing or its version can't be read."""
        package = self.packages.get(name)
        if package is None:
            return None
        return release(package.version)

    def settled(self, name: str) -> Version | None:
        """Return the release that the job will surely get: None also where a wrapper may install another."""
        if self.may_change:
            return None
        return self.installed(name)


@dataclass(frozen=True, kw_only=True)
class Torch:
    """The torch that the job would import, from its version.py."""

    version: str
    folder: Path
    cuda: tuple[int, int] | None = None
    hip: str | None = None

    @property
    def cpu_only(self) -> bool:
        return not self.cuda and not self.hip and "xpu" not in self.version
