"""A nested config whose values keep their sources, and OmegaConf's ways to read and merge one."""

import datetime
import re
from collections.abc import Iterator
from typing import Any

from preflight.core.edits import Spelling
from preflight.facts.training import Setting, Source

MISSING = "???"  # a value that must be given
UNSEEN = Setting(None, Source("guess"))
EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d{1,3}")  # a number to OmegaConf, and text to PyYAML


class Section(dict[Any, Any]):
    """Each entry is a `Setting` or another section. A list is one setting."""

    def __init__(self, is_open: bool = False) -> None:
        super().__init__()
        self.is_open = is_open  # it may have keys that were not seen
        self.references: dict[Any, str] = {}  # once it is expanded, the text of each entry that had some


def build(content: Any, source: Source) -> Any:
    """Make a section of a mapping, and a setting of anything else."""
    if isinstance(content, Section | Setting):
        return content
    if not isinstance(content, dict):
        return Setting(_as_omegaconf_reads(content), source)
    section = Section()
    for key, value in content.items():
        section[key] = build(value, source)
    return section


def _as_omegaconf_reads(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_omegaconf_reads(item) for item in value]
    if isinstance(value, dict):
        return {key: _as_omegaconf_reads(item) for key, item in value.items()}
    if isinstance(value, datetime.date):
        return str(value)
    if isinstance(value, str) and EXPONENT.fullmatch(value):
        return float(value)
    return value


def nested(key: str, entry: Any) -> Any:
    """Put an entry under a dotted key; the empty key is the top."""
    for part in reversed(key.split(".") if key else ()):
        outer = Section()
        outer[part] = entry
        entry = outer
    return entry


def merge(base: Section, other: Section) -> None:
    """Lay one section over another, sharing nothing with it."""
    base.is_open |= other.is_open
    for key, entry in other.items():
        if isinstance(entry, Section):
            if not isinstance(base.get(key), Section):
                base[key] = Section(is_open=is_unseen(base.get(key)))
            merge(base[key], entry)
        elif entry.value != MISSING or key not in base:
            base[key] = entry


def is_unseen(entry: Any) -> bool:
    """Whether it may stand for anything, a section included."""
    if not isinstance(entry, Setting):
        return False
    return not entry.certain or (isinstance(entry.value, str) and entry.value.startswith("${"))


def select(section: Section, key: str) -> Any:
    """The entry under a dotted key, or None."""
    entry: Any = section
    for part in key.split("."):
        if not isinstance(entry, Section):
            return None
        entry = entry.get(part)
    return entry


def value_at(section: Section, key: str) -> Any:
    entry = select(section, key)
    return entry.value if isinstance(entry, Setting) else None


def walk(section: Section, prefix: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Section, Any]]:
    """Yield each setting's dotted key, its section and its name there. A section that is shared comes once."""
    if seen is None:
        seen = set()
    seen.add(id(section))
    for name, entry in list(section.items()):
        if not isinstance(entry, Section):
            yield f"{prefix}{name}", section, name
        elif id(entry) not in seen:
            yield from walk(entry, f"{prefix}{name}.", seen)


def flatten(section: Section) -> dict[str, Setting]:
    """The settings by dotted key."""
    return {key: holder[name] for key, holder, name in walk(section)}


def spell_as_overrides(section: Section) -> None:
    """Spell as `key=value` each setting that has no spelling yet."""
    for key, holder, name in walk(section):
        if holder[name].spelling is None:
            holder[name] = holder[name]._replace(spelling=Spelling("override", key))


def doubt(section: Section) -> None:
    """Allow for a config that was not seen, which may add any key and overrule any value."""
    section.is_open = True
    for name, entry in section.items():
        if isinstance(entry, Section):
            doubt(entry)
        else:
            section[name] = entry.guessed()
