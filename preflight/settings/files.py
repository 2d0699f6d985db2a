"""Finds and reads /etc/preflight.toml and the project's settings."""

import contextlib
import os
import re
import stat
import sys
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

from preflight.core.plugins import Unavailable
from preflight.settings import PREFIX, Misuse, parse_all
from preflight.settings.table import SETTINGS, names
from preflight.system.files import CONFIG_LIMIT, BadFile, read_if_possible, read_kernel, read_text, working_folder

SYSTEM_FILE = Path("/etc/preflight.toml")


def from_files(
    cwd: Path, notify: Callable[[str], None], system: Path = SYSTEM_FILE, wanted: Container[str] = SETTINGS
) -> Iterator[dict[str, Any]]:
    """The system's settings, then those nearest to `cwd`. A risky one that is `wanted` gets a notice."""
    if _is_usable(system, notify, is_system=True) and (table := _read(system)) is not None:
        yield _parse(table, system)
    for path in _project_files(cwd):
        if _is_usable(path, notify) and (table := _read(path)) is not None:
            yield _without_risks(_parse(table, path), path, notify, wanted)
            break


def never_stale_patterns(cwd: Path, system: Path = SYSTEM_FILE) -> list[str]:
    """The `never-stale` of every file from `cwd` upwards, whoever owns it: a pattern can only spare a process."""
    patterns: list[str] = []
    for path in filter(os.path.exists, [system, *_project_files(cwd)]):
        with contextlib.suppress(ValueError):  # `from_files` reports the mistakes of the files that count
            table = _read(path) or {}
            for key in ("never-stale", "never_stale"):
                patterns += names(table.get(key, ()))
    return patterns


def mentions(name: str, value: str) -> bool:
    """Whether a settings file has this line, even a file that can't be read as a whole."""
    for path in filter(os.path.isfile, [SYSTEM_FILE, *_project_files(working_folder())]):
        if _why_distrusted(path, is_system=path == SYSTEM_FILE):
            continue
        if re.search(rf"""(?m)^\s*{name}\s*=\s*["']?{value}\b""", read_kernel(path, CONFIG_LIMIT) or ""):
            return True
    return False


def _parse(table: dict[str, Any], path: Path) -> dict[str, Any]:
    job = table.pop("job") if isinstance(table.get("job"), dict) else {}
    return parse_all(table | job, str(path))


def _without_risks(
    values: dict[str, Any], path: Path, notify: Callable[[str], None], wanted: Container[str]
) -> dict[str, Any]:
    """The values that a project's file may set."""
    kept = {}
    for name, value in values.items():
        setting = SETTINGS[name]
        risk = setting.risk(value, path.parent) if setting.risk else None
        if not risk:
            kept[name] = value
        elif name in wanted:
            notify(
                f"{path}: {setting.flag[2:]} is passed over, since it {risk}. "
                f"If you mean it, pass the flag or set {PREFIX}{name.upper()}."
            )
    return kept


def _is_usable(path: Path, notify: Callable[[str], None], is_system: bool = False) -> bool:
    """Whether the file is there and may be obeyed. Settings that may not be get a notice."""
    if not os.path.exists(path):
        return False
    reason = _why_distrusted(path, is_system)
    if reason and (path.name != "pyproject.toml" or "tool.preflight" in read_if_possible(path)):
        notify(f"{path} is passed over: {reason}")
    return not reason


def _why_distrusted(path: Path, is_system: bool) -> str | None:
    if os.geteuid() == 0:
        return "we run as root, and others can write there" if _others_can_write(path) else None
    trusted = {0, os.geteuid()}
    if is_system:  # in a user namespace, root's files show another owner
        trusted.add(path.parent.stat().st_uid)
    if not {path.lstat().st_uid, path.stat().st_uid} <= trusted:
        return "it belongs to neither you nor root"
    return None


def _project_files(cwd: Path) -> list[Path]:
    return [folder / name for folder in (cwd, *cwd.parents) for name in ("preflight.toml", "pyproject.toml")]


def _others_can_write(path: Path) -> bool:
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
