"""Composes a config from the defaults lists of its files [Hydra 1.1 to 1.3: _internal/defaults_list.py].

A list is walked from its end, so that an `override` is known before the entry that it changes. The configs are then
merged from the first to the last.
"""

import posixpath
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from preflight.core.plugins import Unavailable
from preflight.core.text import closest, listing, quote, shorten
from preflight.job.context import Refused
from preflight.job.hydra import tree
from preflight.job.hydra.overrides import COMPUTED, STOPS, Override
from preflight.job.hydra.repository import Config, ConfigRepository
from preflight.job.hydra.tree import Section

SELF = "_self_"


class Entry(NamedTuple):
    """One item of a defaults list, with its place made absolute."""

    group: str  # as in "model/optimizer"
    option: Any  # a name, several, or None
    package: str  # where its content goes, unless its header says otherwise
    has_own_package: bool = False  # by an @, which overrules the header
    is_choice: bool = True  # `group: option`, which can be overridden, and not a bare path
    keywords: tuple[str, ...] = ()  # "override", "optional"

    @property
    def key(self) -> str:
        """What an override calls it."""
        if self.package == self.group.replace("/", "."):
            return self.group
        return f"{self.group}@{self.package or '_global_'}"


class Composer:
    def __init__(self, repository: ConfigRepository, overrides: Sequence[Override]) -> None:
        """`overrides` are those that name a group."""
        self.repository = repository
        self.typed = {_key_of(each): each for each in overrides if not each.prefix}
        self.choices = {key: each.value for key, each in self.typed.items()}
        self.deleted = {_key_of(each) for each in overrides if each.prefix == "~"}
        self.appended = [each for each in overrides if each.prefix.startswith("+")]
        self.chosen: dict[str, Any] = {}  # by key, as the walk meets them
        self.has_gaps = False

    def compose(self, name: str | None) -> Section:
        """Raises `Refused` where Hydra would, and `Unavailable`."""
        primary = self.repository.load(name) if name else None
        if primary is None:
            primary = Config(Section(), [])
        group = posixpath.dirname(name or "")
        package = group.replace("/", ".")
        if primary.package is not None:
            package = _header_package(primary.package, group, name or "")
        appended = [_entry({_key_of(each): each.value}, "", "") for each in self.appended]
        config = Section()
        for part in self._parts(primary, group, package, appended):
            if part is None:
                tree.doubt(config)
            else:
                tree.merge(config, part)
        if self.has_gaps:
            self.repository.is_complete = False
            _open(config)
        else:
            self._refuse_unused()
        return config

    def _parts(self, config: Config, group: str, package: str, appended: Sequence[Entry] = ()) -> list[Section | None]:
        """The contents to merge for one config, in order. None stands for one that was not seen."""
        entries = [None if item == SELF else _entry(item, group, package) for item in config.defaults]
        if None not in entries:
            entries.append(None)
        entries += appended
        for entry in entries:
            if entry and "override" in entry.keywords:
                self.choices.setdefault(entry.key, entry.option)

        parts: dict[int, list[Section | None]] = {}
        for index, entry in sorted(enumerate(entries), key=self._turn):
            if entry is None:
                content = tree.nested(package, config.content)
                parts[index] = [content if isinstance(content, Section) else None]
            elif "override" not in entry.keywords and entry.group.partition("/")[0] != "hydra":
                parts[index] = self._parts_of_entry(entry)
        return [part for index in sorted(parts) for part in parts[index]]

    def _turn(self, numbered: tuple[int, Entry | None]) -> tuple[bool, int]:
        """From the last to the first, but those that refer to another's choice wait until the end."""
        index, entry = numbered
        return entry is not None and "${" in f"{entry.group}{entry.option}", -index

    def _parts_of_entry(self, entry: Entry) -> list[Section | None]:
        option = entry.option
        if entry.is_choice:
            option = self.choices.get(entry.key, option)
            if entry.key in self.deleted:
                self.chosen[entry.key] = None
                return []
            if self.chosen.setdefault(entry.key, option) != option:
                self._refuse_second_choice(entry.key)
        if option is None:
            return []
        if option == tree.MISSING:
            raise self._must_choose(entry)
        names = option if isinstance(option, list) else [option]
        return [part for name in names for part in self._parts_of_option(entry, str(name))]

    def _parts_of_option(self, entry: Entry, name: str) -> list[Section | None]:
        path = re.sub(r"\$\{([^{}]*)\}", self._choice_named, posixpath.join(entry.group, name))
        config = self.repository.load(path)
        if config is None:
            is_unseen = "${" in path or not self.repository.is_complete
            if "optional" in entry.keywords and not is_unseen:
                return []
            # A library may have stored a schema at the top, or a whole group.
            if not is_unseen and entry.group and self.repository.options(entry.group):
                raise self._no_such_option(entry, name)
            self.has_gaps = True
            return [None]
        package = entry.package
        if config.package is not None and not entry.has_own_package:
            package = _header_package(config.package, entry.group, name)
        return self._parts(config, entry.group, package)

    def _choice_named(self, reference: re.Match[str]) -> str:
        choice = self.chosen.get(reference[1])
        return choice if isinstance(choice, str) else COMPUTED

    def _refuse_second_choice(self, key: str) -> None:
        for override in self.appended:
            if _key_of(override) == key:
                fix = f"Drop the plus:\n  {quote(override.word.lstrip('+'))}"
                raise Refused(f"{key} is in the defaults list already, so + can't add it", cause=STOPS, fix=fix)

    def _must_choose(self, entry: Entry) -> Exception:
        known = self.repository.options(entry.group)
        if not known:
            return Unavailable(f"the options of {entry.group} were not found")
        return Refused(
            f"the config group {entry.key} must be given an option",
            cause=f"{STOPS} There are {listing(known)}.",
            fix=f"Add one, such as:\n  {quote(f'{entry.key}={known[0]}')}",
        )

    def _no_such_option(self, entry: Entry, name: str) -> Refused:
        known = self.repository.options(entry.group)
        close = closest(name, known, 0) or known[0]
        fix = f"Name {quote(close)} in the defaults list, or add the file."
        if entry.is_choice:
            was_appended = any(_key_of(each) == entry.key for each in self.appended)
            prefix = "+" if was_appended else ""
            fix = f"Use the nearest:\n  {quote(f'{prefix}{entry.key}={close}')}"
        return Refused(
            f"Hydra has no config {shorten(posixpath.join(entry.group, name), 50)}",
            cause=f"{STOPS} There are {listing(known)}.",
            fix=fix,
        )

    def _refuse_unused(self) -> None:
        for key, override in self.typed.items():
            if key in self.chosen:
                continue
            fix = f"Add it with a plus:\n  {quote('+' + override.word)}"
            if namesakes := [each for each in self.chosen if each.partition("@")[0] == override.key]:
                fix = f"Name its package:\n  {quote(f'{namesakes[0]}={override.text}')}"
            raise Refused(
                f"the defaults list has no {shorten(key, 50)} to override",
                cause=STOPS,
                fix=fix,
                certain=self.repository.is_complete,
            )


def _key_of(override: Override) -> str:
    return override.key if override.package is None else f"{override.key}@{override.package}"


def _entry(item: Any, parent_group: str, parent_package: str) -> Entry:
    """Read `path@package`, or `optional group@package: option`."""
    is_choice = isinstance(item, dict) and len(item) == 1
    if is_choice:
        [(left, option)] = item.items()
        *keywords, target = str(left).split() or [""]
        group, at, package = target.partition("@")
    elif isinstance(item, str):
        keywords = []
        path, at, package = item.partition("@")
        group, option = posixpath.split(path)
    else:
        raise Unavailable("an item of a defaults list was not understood")
    if not at:
        package = group.strip("/").replace("/", ".")
    if "_name_" in package or "_group_" in package:
        raise Unavailable("a package of Hydra 1.0 is not read")
    package = ".".join(part for part in (parent_package, package) if part not in ("", "_here_"))
    absolute = posixpath.join(parent_group, group).strip("/")
    return Entry(absolute, option, package.rpartition("_global_")[2].strip("."), bool(at), is_choice, tuple(keywords))


def _header_package(header: str, group: str, name: str) -> str:
    """The package that `# @package` names, which counts from the top."""
    package = header.replace("_group_", group.replace("/", ".")).replace("_name_", name)
    return package.rpartition("_global_")[2].strip(".")


def _open(section: Section) -> None:
    section.is_open = True
    for entry in section.values():
        if isinstance(entry, Section):
            _open(entry)
