"""Reads a launcher's flags as argparse does: its options, then the script, then the script's own words."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from preflight.core.plugins import Unavailable
from preflight.core.text import closest, dotted, listing, quote
from preflight.facts.command import Problem
from preflight.facts.job import Program
from preflight.job.context import Refused

Version = tuple[int, ...]
Kind = Callable[[str], Any] | tuple[str, ...] | None  # a converter, the choices, or None for a switch
OLDEST = (0,)  # stands for a version that was not seen, where the fewest flags favour the job
_NEGATIVE = re.compile(r"-\d+$|-\d*\.\d+$")
_EMPTY_VARIABLE = "If a shell variable was meant to stand there, it is empty."


class UnknownFlag(Refused):
    """A flag that our table lacks. A vendor's fork or an old release may still declare it, in the file `source`."""

    def __init__(self, tool: str, flag: str, source: str, *, fix: str, certain: bool) -> None:
        cause = "The launcher exits at once with a usage error."
        super().__init__(f"{tool} has no flag {flag}", cause=cause, fix=fix, certain=certain)
        self.tool, self.flag, self.source = tool, flag, source


class Flag(NamedTuple):
    name: str
    kind: Kind = str
    alias: str = ""
    since: Version = ()  # the first version known to have it
    absent_before: bool = False  # known not to be in earlier ones


class Parsed(NamedTuple):
    values: dict[str, Any]  # only what was given, by the flag's name
    script: str
    arguments: tuple[str, ...]
    after_flags: int  # how many words follow the launcher's own flags

    def program(self, values: Mapping[str, Any], injected: str | None = None) -> Program:
        """What the ranks run, by the switches that all three launchers have."""
        if values.get("no_python") and values.get("module"):
            raise Refused("--module and --no_python exclude each other", fix="Keep one of them:\n  --module")
        kind: Any = "executable" if values.get("no_python") else "module" if values.get("module") else "file"
        return Program(script=self.script, kind=kind, arguments=self.arguments, injected=injected)


def flags(kind: Kind, names: str, since: Version = (), absent_before: bool = False) -> list[Flag]:
    """From words such as "tee/-t", a name with an optional second spelling."""
    return [
        Flag(name, kind, alias, since, absent_before) for name, _, alias in (w.partition("/") for w in names.split())
    ]


@dataclass(frozen=True, kw_only=True)
class Grammar:
    tool: str
    flags: Sequence[Flag]
    newest: Version  # the last release that `flags` was compared with
    source: str  # the installed file that declares the flags
    hyphens: bool = True  # --a-b is accepted beside --a_b
    hyphens_since: Version = ()
    abbreviations: bool = True
    open_prefixes: tuple[str, ...] = ()  # families of flags that each take a value and don't concern us

    def spellings(self, version: Version | None = None) -> dict[str, Flag]:
        """With a version, only those that it is known to have."""
        hyphens = self.hyphens and (version is None or version >= self.hyphens_since)
        return {
            spelling: flag
            for flag in self.flags
            if version is None or version >= flag.since
            for spelling in (f"--{flag.name}", hyphens and f"--{flag.name.replace('_', '-')}", flag.alias)
            if spelling
        }

    def parse(self, words: Sequence[str], version: Version | None, python: Version | None = None) -> Parsed:
        known = self.spellings()
        values: dict[str, Any] = {}
        rest = list(words)
        word = ""
        while rest and _is_option(rest[0], known) and (word := rest.pop(0)) != "--":
            if word.split("=")[0] in ("-h", "--help", "--print-completion", "--print_completion"):
                raise Unavailable(f"{self.tool} would only print its help")
            flag, value = self._find(word, known, version)
            if flag.kind is None and value is not None and word[1] != "-" and "=" not in word:
                rest.insert(0, f"-{value}")  # as in -mq
            elif flag.kind is None and value is not None:
                raise Refused(f"{self.tool}'s --{flag.name} takes no value", fix=f"Write only:\n  --{flag.name}")
            elif flag.kind is not None and value is None:
                if not rest or rest[0] == "--" or _is_option(rest[0], known):
                    raise Refused(f"{word} has no value", cause=_EMPTY_VARIABLE, fix=f"Give it one:\n  {word}=VALUE")
                value = rest.pop(0)
            values[flag.name] = (
                True if flag.kind is None else self.convert(flag, value or "", word.split("=")[0], version)
            )
        if not rest:
            raise Refused(
                f"{self.tool} is given no script",
                cause="A flag before it may have taken the script's name as its value.",
                fix=f"Put the script after the launcher's flags:\n  {self.tool} ... train.py",
            )
        arguments = rest[2:] if rest[1:2] == ["--"] and word != "--" else rest[1:]
        if self.abbreviations and word != "--" and python and python < (3, 12):
            self._refuse_ambiguous(rest[1 : rest.index("--") if "--" in rest else None], version)
        return Parsed(values, rest[0], tuple(arguments), len(rest) + (word == "--"))

    def convert(self, flag: Flag, value: str, typed: str, version: Version | None) -> Any:
        if isinstance(flag.kind, tuple):
            if value not in flag.kind and self.knows(version):
                raise Refused(
                    f"{typed} can't be {value!r}", fix=f"Use one of {', '.join(flag.kind)}:\n  {typed} {flag.kind[0]}"
                )
            return value
        try:
            return (flag.kind or int)(value)
        except ValueError:
            cause = _EMPTY_VARIABLE if not value or value.endswith(".py") else f"{self.tool} exits at once."
            raise Refused(
                f"{typed} must be a number, not {value!r}", cause=cause, fix=f"Give it one:\n  {typed}=NUMBER"
            ) from None

    def misplaced(self, arguments: Sequence[str], names: Sequence[str]) -> list[Problem]:
        """The launcher's own flags among the script's words. Only `names` count, since scripts have flags too."""
        spellings = {spelling for name in names for spelling in (f"--{name}", f"--{name.replace('_', '-')}")}
        problems = []
        for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
            if (flag := word.split("=")[0]) in spellings:
                takes = self.spellings()[f"--{flag[2:].replace('-', '_')}"].kind is not None and flag == word
                moved = f"{quote(word)} {quote(following)}" if takes and following else quote(word)
                problems.append(
                    Problem(
                        summary=f"{flag} stands after the script",
                        cause="The launcher doesn't read it there. The script gets it, and may reject it.",
                        fix=f"Move it before the script:\n  {self.tool} {moved} ...",
                        certain=False,
                        flag=flag,
                    )
                )
        return problems

    def knows(self, version: Version | None) -> bool:
        return version is not None and version[:2] <= self.newest[:2]

    def _find(self, word: str, known: Mapping[str, Flag], version: Version | None) -> tuple[Flag, str | None]:
        spelling, equals, attached = word.partition("=")
        value = attached if equals else None
        if spelling not in known and word[:2] in known:
            spelling, value = word[:2], word[2:]
        if flag := known.get(spelling):
            if flag.absent_before and version and version < flag.since:
                raise Refused(
                    f"{self.tool} {dotted(version)} has no {spelling}",
                    fix=f"Remove it, or upgrade to {dotted(flag.since)} or later.",
                )
            return flag, value
        if spelling[2:].replace("-", "_").startswith(self.open_prefixes):
            return Flag(spelling[2:].replace("-", "_")), value
        matches = self._completions(spelling, version)
        if len(matches) == 1:
            return known[matches[0]], value
        if matches:
            raise Refused(
                f"{spelling} is ambiguous to {self.tool}",
                cause=f"It could mean {listing(matches, 4)}, so {self.tool} exits at once.",
                fix=f"Write it in full:\n  {matches[0]}",
                certain=len(self._completions(spelling, version or OLDEST)) > 1,
            )
        close = closest(spelling, known, 0.8)
        if not close and not self.knows(version):
            raise Unavailable(f"{self.tool}'s flag {spelling} is not known to us", "pass --nproc-per-node")
        fix = f"If it is the script's, move it:\n  {self.tool} ... SCRIPT {quote(word)}"
        if close:
            fix = f"Write:\n  {close}"
        raise UnknownFlag(self.tool, spelling, self.source, fix=fix, certain=self.knows(version))

    def _completions(self, prefix: str, version: Version | None) -> list[str]:
        if not self.abbreviations or not prefix.startswith("--"):
            return []
        return [spelling for spelling in self.spellings(version) if spelling.startswith(prefix)]

    def _refuse_ambiguous(self, arguments: Sequence[str], version: Version | None) -> None:
        known = self.spellings()
        for prefix in {word.split("=")[0] for word in arguments if word.startswith("--")} - known.keys():
            if len(matches := self._completions(prefix, version)) > 1:
                raise Refused(
                    f"the script's {prefix} is ambiguous to {self.tool}",
                    cause=f"Before Python 3.12, {self.tool} tries it against its own {listing(matches, 3)}, and exits.",
                    fix=f"End the launcher's flags with two dashes:\n  {self.tool} ... -- SCRIPT {quote(prefix)} ...",
                    certain=self.knows(version),
                )


def _is_option(word: str, known: Mapping[str, Flag]) -> bool:
    if word.split("=")[0] in known or word[:2] in known:
        return True
    return word.startswith("-") and word != "-" and not _NEGATIVE.match(word) and " " not in word.split("=")[0]
