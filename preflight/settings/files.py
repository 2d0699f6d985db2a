"""Finds and reads /etc/preflight.toml and the project's settings."""

import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from preflight.files import CONFIG_LIMIT, BadFile, read_kernel, read_text, working_folder
from preflight.plugins import Unavailable
from preflight.settings import Misuse, parse_all

SYSTEM_FILE = Path("/etc/preflight.toml")


def from_files(cwd: Path, notify: Callable[[str], None], system: Path = SYSTEM_FILE) -> Iterator[dict[str, Any]]:
    """The system's settings, then those nearest to `cwd`."""
    for candidates in ([system], _project_files(cwd)):
        for path in filter(os.path.exists, candidates):
            if os.geteuid() == 0 and _others_can_write(path):
                if path.name != "pyproject.toml":
                    notify(f"{path} is not read: we run as root, and others can write there")
            elif (table := _read(path)) is not None:
                job = table.pop("job") if isinstance(table.get("job"), dict) else {}
                yield parse_all(table | job, str(path))
                break


def mentions(name: str, value: str) -> bool:
    """Whether a settings file has this line, even a file that can't be read as a whole."""
    paths = filter(os.path.isfile, [SYSTEM_FILE, *_project_files(working_folder())])
    texts = (read_kernel(path, CONFIG_LIMIT) or "" for path in paths)
    return any(re.search(rf"""(?m)^\s*{name}\s*=\s*["']?{value}\b""", text) for text in texts)


def _project_files(cwd: Path) -> list[Path]:
    return [folder / name for folder in (cwd, *cwd.parents) for name in ("preflight.toml", "pyproject.toml")]


def _others_can_write(path: Path) -> bool:
    """A setting can name an interpreter for us to run, or a file for us to write."""
    real = Path(os.path.realpath(path))
    statuses = map(os.stat, (real, real.parent, path.parent))
    return any(
        s.st_uid != 0 or s.st_mode & stat.S_IWOTH or (s.st_mode & stat.S_IWGRP and s.st_gid != 0) for s in statuses
    )


def _read(path: Path) -> dict[str, Any] | None:
    shared = path.name == "pyproject.toml"
    try:
        text = read_text(path).removeprefix("\ufeff")
    except (BadFile, Unavailable) as error:
        if shared:
            return None
        raise Misuse(f"{path} {error}" if isinstance(error, BadFile) else str(error)) from None
    if shared and "tool.preflight" not in text:
        return None
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        document: dict[str, Any] = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise Misuse(f"{path} is not valid TOML: {error}") from None
    tools = document.get("tool")
    table = tools.get("preflight") if isinstance(tools, dict) else None
    return table if isinstance(table, dict) else None if shared else document
