"""Expands OmegaConf's `${key}`, `${.sibling}`, `${oc.env:NAME,default}` and `${oc.select:key,default}`.

A value with any other resolver is computed by code, and so is unseen.
"""

import re
from collections.abc import Mapping
from typing import Any

from preflight.facts.training import Setting, Source
from preflight.job.hydra.overrides import read_value
from preflight.job.hydra.tree import MISSING, UNSEEN, Section

INNERMOST = re.compile(r"\$\{([^{}]*)\}")
LONGEST_VALUE = 4096  # references can double one at each step
MOST_REFERENCES = 64  # in one value
Path = tuple[Any, ...]


def expand(config: Section, variables: Mapping[Any, Any]) -> Section:
    """A copy of the config with no reference left in it. A variable that is no text counts as unseen."""
    try:
        expanded: Section = _Expander(config, variables).entry((), config)
    except RecursionError:
        return Section(is_open=True)
    return expanded


class _Expander:
    def __init__(self, config: Section, variables: Mapping[Any, Any]) -> None:
        self.config = config
        self.variables = variables
        self.done: dict[Path, Any] = {}

    def entry(self, path: Path, raw: Any) -> Any:
        if path not in self.done:
            self.done[path] = UNSEEN  # for a reference to itself
            if isinstance(raw, Section):
                self.done[path] = self._section(path, raw)
            else:
                self.done[path] = self._setting(path, raw)
        return self.done[path]

    def _section(self, path: Path, raw: Section) -> Section:
        section = Section(raw.is_open)
        for name, entry in raw.items():
            section[name] = self.entry((*path, name), entry)
            if isinstance(entry, Setting) and "${" in str(entry.value):
                section.references[name] = str(entry.value)
        return section

    def _setting(self, path: Path, raw: Setting) -> Any:
        if raw.value == MISSING:
            return UNSEEN._replace(spelling=raw.spelling)
        if not isinstance(raw.value, str | list) or "${" not in str(raw.value):
            return raw
        if isinstance(raw.value, list):
            return UNSEEN._replace(spelling=raw.spelling)
        found = self._text(path, raw.value, raw.source)
        if isinstance(found, Section):
            return found
        return found._replace(spelling=raw.spelling).guessed(not raw.certain)

    def _text(self, path: Path, text: str, source: Source) -> Any:
        certain = True
        for _ in range(MOST_REFERENCES):
            reference = INNERMOST.search(text)
            if reference is None:
                return Setting(text, source).guessed(not certain)
            found = self._referent(path, reference[1].strip(), source)
            if reference[0] == text:
                return found if isinstance(found, Section) else found.guessed(not certain)
            if isinstance(found, Section) or found.value is None or "\\$" in text:
                break
            certain = certain and found.certain
            text = text[: reference.start()] + str(found.value) + text[reference.end() :]
            if len(text) > LONGEST_VALUE:
                break
        return UNSEEN

    def _referent(self, path: Path, reference: str, source: Source) -> Any:
        resolver, colon, arguments = reference.partition(":")
        if not colon:
            return self._look_up(path, reference) or UNSEEN
        name, comma, default = (part.strip() for part in arguments.partition(","))
        if resolver == "oc.env" and name in self.variables:
            value = self.variables[name]
            return Setting(str(value), source) if isinstance(value, str) else UNSEEN
        if resolver == "oc.env" and comma:
            value = read_value(default)
            may_be_set = not all(isinstance(variable, str) for variable in self.variables)
            return Setting(None if value is None else str(value), source).guessed(may_be_set)
        if resolver == "oc.select":
            found = self._look_up(path, name)
            if found is None:
                return Setting(read_value(default or "null"), source)
            return found
        return UNSEEN

    def _look_up(self, origin: Path, key: str) -> Any:
        """The expanded entry that a key names, which may begin with dots. None where there surely is none."""
        levels_up = len(key) - len(key.lstrip("."))
        start = origin[:-levels_up] if levels_up else ()
        entry: Any = self.config
        path: Path = ()
        for part in (*start, *key.lstrip(".").split(".")):
            if not isinstance(entry, Section):
                return UNSEEN
            if part not in entry:
                return UNSEEN if entry.is_open else None
            entry = entry[part]
            path = (*path, part)
        return self.entry(path, entry)
