"""Reads users' files within limits, telling a file that the real tool would refuse from one that we can't read."""

import ast
import io
import json
import os
import stat
import warnings
from pathlib import Path
from typing import Any

from preflight.core.plugins import Unavailable
from preflight.core.text import NUMBER_LIMIT, MiB, size

CONFIG_LIMIT = 4 * MiB
YAML_LIMIT = MiB


class BadFile(Exception):
    """The file is missing or malformed, so the real tool would refuse it too. The text completes "FILE ..."."""


def read_bytes(path: Path, limit: int = CONFIG_LIMIT) -> bytes:
    """Read a regular file. A pipe is never opened, since that would take what is meant for the job."""
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            raise BadFile("is a folder, not a file")
        if not stat.S_ISREG(status.st_mode):
            raise Unavailable(f"{path} is not a regular file, so it is left unread")
        with open(path, "rb") as file:
            data = file.read(limit + 1) if status.st_size <= limit else None  # it may grow, or lie about its size
    except (FileNotFoundError, NotADirectoryError):
        raise BadFile("does not exist") from None
    except PermissionError:
        raise BadFile("can't be read: permission denied") from None
    except OSError as error:
        raise Unavailable(f"{path} can't be read: {error.strerror}") from None
    except ValueError:
        raise BadFile("has a character that no file's name can hold") from None
    if data is None or len(data) > limit:
        raise Unavailable(f"{path} is over the limit of {size(limit)}, so it is left unread")
    return data


def read_text(path: Path, limit: int = CONFIG_LIMIT, encoding: str = "utf-8") -> str:
    """Read text as `open(path).read()` does.

    A byte-order mark stays, since it breaks some of the real tools. Read files of our own as "utf-8-sig".
    """
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path, limit)), encoding).read()
    except UnicodeDecodeError as error:
        raise BadFile(f"is not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def parse_python(source: str | bytes) -> ast.Module:
    """Parse other people's code as `ast.parse` does, without its warnings about their escapes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


def names_in(folder: Path) -> list[str]:
    """List a folder's entries in order; none for a folder that can't be listed."""
    try:
        return sorted(os.listdir(folder))
    except (OSError, ValueError):
        return []


def read_if_possible(path: Path) -> str:
    """Read text with its line ends as they are; empty for a file that can't be read, which real readers pass over."""
    try:
        return read_bytes(path).decode(errors="replace")
    except (BadFile, Unavailable):
        return ""


def read_json(path: Path, limit: int = CONFIG_LIMIT) -> Any:
    """Read strict JSON, as `json.load` reads it."""
    text = read_text(path, limit)
    if text.startswith("\ufeff"):
        raise BadFile("begins with a byte-order mark, which Python's json refuses; save it as UTF-8 without BOM")
    try:
        return json.loads(text, parse_int=_whole)
    except json.JSONDecodeError as error:
        raise BadFile(f"is not valid JSON: {error.msg}, line {error.lineno} column {error.colno}") from None
    except (RecursionError, ValueError):
        raise Unavailable(f"{path} is nested too deeply or holds too long a number, so it is left unread") from None


def _whole(digits: str) -> int:
    if len(digits) > NUMBER_LIMIT:
        raise ValueError(digits)
    return int(digits)


def read_yaml(path: Path, unique_keys: bool = False) -> Any:
    """Read YAML as `yaml.safe_load` does; with `unique_keys`, refuse a repeated top-level key as OmegaConf does."""
    import yaml

    from preflight.system.bounded_yaml import BoundedLoader, OverLimit, RepeatedKey

    text = read_text(path, YAML_LIMIT)
    try:
        return BoundedLoader(text, unique_keys).get_single_data()
    except RepeatedKey as repeat:
        raise BadFile(f"{repeat}, which OmegaConf refuses") from None
    except OverLimit as excess:
        raise Unavailable(f"{path} {excess}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadFile(f"is not valid YAML: {error.problem}{line}") from None
    except yaml.YAMLError as error:
        raise BadFile(f"is not valid YAML: {str(error).splitlines()[0]}") from None
    except (ValueError, LookupError, AttributeError, OverflowError):  # their text may hold the value, and that a token
        raise BadFile("is not valid YAML: a number, a date or a value with a !!tag is malformed") from None


def read_kernel(path: Path | str, limit: int = -1) -> str | None:
    """Read a small file of /proc or /sys, stripped; None where it is absent or forbidden."""
    try:
        with open(path, errors="replace") as file:
            return file.read(limit).strip()
    except (OSError, ValueError):
        return None


def read_number(path: Path) -> int | None:
    """Read a file of /sys that holds a count; None for any other word, such as a cgroup's "max"."""
    text = read_kernel(path) or ""
    return int(text) if text.isdecimal() else None


def working_folder() -> Path:
    try:
        return Path.cwd()
    except OSError:  # it has been deleted
        return Path("/proc/self/cwd")
