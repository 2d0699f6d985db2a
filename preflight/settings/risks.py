"""What a setting could do if a stranger had written it, as in a repository that was just cloned."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from preflight.system.files import read_if_possible

# Takes a value and the project's folder. Gives words that complete "it ...", or None for a harmless value.
Risk = Callable[[Any, Path], str | None]

STREAMS = ("-", "/dev/stdout", "/dev/stderr", "/dev/null")
REPORT_SUFFIXES = (".json", ".xml", ".prom", ".txt", ".log", ".out")  # a new .pth or .sh would be run by something
JSON_KEYS = ({"verdict", "findings"}, {"cause", "evidence"}, {"facts", "gaps"})
TEXT_REPORTS = (
    r'\A<\?xml [^\n]*\n<testsuites name="preflight"',
    r"\A# HELP preflight_verdict ",
    r"\APREFLIGHT (OK|WARNING|CRITICAL|UNKNOWN) - ",
    r"\A(?=(?s:.*)\(\d+\.\d s\)\n\Z)(.*\n){0,60}(pass|FAIL|warn|unknown|skip)  ",  # the last line and a row of a table
)


def always(risk: str) -> Risk:
    return lambda value, project: risk


def when_on(risk: str) -> Risk:
    return lambda value, project: risk if value else None


def when_off(risk: str) -> Risk:
    return lambda value, project: None if value else risk


def replaces_a_file(name: str, project: Path) -> str | None:
    """Name the risk of an output file. A project may write a new one inside itself, or replace an earlier report."""
    if name in STREAMS:
        return None
    if "\0" in name:
        return "is no file's name"
    path = Path(os.path.realpath(name))
    is_descriptor = name.startswith(("/dev/fd/", "/proc/"))
    if is_descriptor or not path.is_relative_to(os.path.realpath(project)):
        return "leads out of the project's folder"
    if os.path.lexists(path):
        if is_report(read_if_possible(path)):
            return None
        return "would replace a file that is not a report of ours"
    if path.suffix not in REPORT_SUFFIXES:
        return f"would make a file that ends in none of {', '.join(REPORT_SUFFIXES)}"
    return None


def is_report(text: str) -> bool:
    """Tell whether we wrote this text, in any format."""
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return any(re.search(pattern, text) for pattern in TEXT_REPORTS)
    if not isinstance(record, dict) or "schema" not in record:
        return False
    return any(keys <= record.keys() for keys in JSON_KEYS)
