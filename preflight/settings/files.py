"""Finds and reads /etc/preflight.toml and the project's settings."""

import contextlib
import os
import re
import stat
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from preflight.core.plugins import Unavailable
from preflight.settings import Misuse, parse_all, variable_of
from preflight.settings.table import SETTINGS
from preflight.system.files import BadFile, read_if_possible, read_text

SYSTEM_FILE = Path("/etc/preflight.toml")
SHARED_FILE = "pyproject.toml"  # other tools' settings are in it too
# What is taken even from a file that is not TOML, so that a typo there drains no node.
VITAL_LINE = r"""(?m)^[^\w#\n]*(fault|format)\s*=\s*["']?(\w+)"""


@dataclass(eq=False, repr=False)
class StoredSettings:
    """What the settings files say."""

    layers: list[dict[str, Any]] = field(default_factory=list)  # the system's values, then the nearest project's
    never_stale: list[str] = field(default_factory=list)  # from every file, since a pattern can only spare a process
    mistakes: list[str] = field(default_factory=list)  # in the files that count
    notices: list[str] = field(default_factory=list)  # of files that are passed over
    passed_over: dict[str, str] = field(default_factory=dict)  # a notice for each risky setting, by its name

    @property
    def values(self) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for layer in self.layers:
            merged |= layer
        return merged


def read_stored(cwd: Path, system: Path = SYSTEM_FILE) -> StoredSettings:
    """Read the system's file and each from `cwd` upwards. A mistake is noted, and what stands beside it is kept."""
    stored = StoredSettings()
    project_found = False
    for path in [system, *_project_files(cwd)]:
        content = _read(path)
        if content is None:
            continue
        values, mistakes = content
        stored.never_stale += values.get("never_stale", ())
        if project_found:
            continue
        is_system = path is system
        if reason := _why_distrusted(path, is_system):
            stored.notices.append(f"{path} is passed over: {reason}")
            continue
        if not is_system:
            project_found = True
            stored.passed_over = _risky(values, path)
        stored.layers.append({name: value for name, value in values.items() if name not in stored.passed_over})
        stored.mistakes += mistakes
    return stored


def _project_files(cwd: Path) -> list[Path]:
    paths = []
    for folder in (cwd, *cwd.parents):
        paths += [folder / "preflight.toml", folder / SHARED_FILE]
    return paths


def _read(path: Path) -> tuple[dict[str, Any], list[str]] | None:
    """Return a file's good values and its mistakes; None if it holds no settings of ours."""
    if not os.path.exists(path):
        return None
    mistakes = []
    try:
        table = _read_table(path)
    except Misuse as mistake:
        mistakes.append(str(mistake))
        table = dict(re.findall(VITAL_LINE, read_if_possible(path)))
    if table is None:
        return None
    if isinstance(table.get("job"), dict):
        table.update(table.pop("job"))

    values: dict[str, Any] = {}
    for key, value in table.items():
        try:
            values |= parse_all({key: value}, str(path))
        except Misuse as mistake:
            mistakes.append(str(mistake))
    return values, mistakes


def _read_table(path: Path) -> dict[str, Any] | None:
    if path.name != SHARED_FILE:
        document = _parse_toml(_read_text(path), path)
        table = _tool_table(document)
        return document if table is None else table

    text = ""
    with contextlib.suppress(Misuse):  # we can't tell that it is meant for us
        text = _read_text(path)
    if "tool.preflight" not in text:
        return None
    return _tool_table(_parse_toml(text, path))


def _read_text(path: Path) -> str:
    try:
        return read_text(path, encoding="utf-8-sig")
    except BadFile as error:
        raise Misuse(f"{path} {error}") from None
    except Unavailable as error:
        raise Misuse(str(error)) from None


def _parse_toml(text: str, path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        document: dict[str, Any] = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise Misuse(f"{path} is not valid TOML: {error}") from None
    return document


def _tool_table(document: dict[str, Any]) -> dict[str, Any] | None:
    """Return [tool.preflight], if it is there."""
    tools = document.get("tool")
    if isinstance(tools, dict) and isinstance(tools.get("preflight"), dict):
        return dict(tools["preflight"])
    return None


def _risky(values: dict[str, Any], path: Path) -> dict[str, str]:
    """Return a notice for each value that a project's file may not set."""
    notices = {}
    for name, value in values.items():
        setting = SETTINGS[name]
        if setting.risk is None:
            continue
        if risk := setting.risk(value, path.parent):
            notices[name] = (
                f"{path}: {setting.key} is passed over, since it {risk}. "
                f"If you mean it, pass the flag or set {variable_of(name)}."
            )
    return notices


def _why_distrusted(path: Path, is_system: bool) -> str | None:
    if os.geteuid() == 0:
        if _others_can_write(path):
            return "we run as root, and others can write there"
        return None
    trusted = {0, os.geteuid()}
    if is_system:  # in a user namespace, root's files show another owner
        trusted.add(path.parent.stat().st_uid)
    owners = {path.lstat().st_uid, path.stat().st_uid}
    if not owners <= trusted:
        return "it belongs to neither you nor root"
    return None


def _others_can_write(path: Path) -> bool:
    real = Path(os.path.realpath(path))
    for place in (real, real.parent, path.parent):
        status = os.stat(place)
        another_group_writes = status.st_mode & stat.S_IWGRP and status.st_gid != 0
        if status.st_uid != 0 or status.st_mode & stat.S_IWOTH or another_group_writes:
            return True
    return False
