"""Reads a launcher's flags as argparse does: its options, then the script, then the script's own arguments."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from preflight.core.plugins import Unavailable
from preflight.core.text import closest, listing, quote
from preflight.facts.command import Problem
from preflight.facts.job import Program
from preflight.job.context import Refused
from preflight.knowledge import versions
from preflight.knowledge.versions import Change, Subject

Kind = Callable[[str], Any] | tuple[str, ...] | None  # a converter, the choices, or None for a switch
HELP_FLAGS = ("-h", "--help", "--print-completion", "--print_completion")
NEGATIVE_NUMBER = re.compile(r"-\d+$|-\d*\.\d+$")
EMPTY_VARIABLE = "If a shell variable was meant to stand there, it is empty."


class UnknownFlag(Refused):
    """A flag that our table lacks. A vendor's fork or an old release may still declare it, in the file `source`."""

    def __init__(self, tool: str, flag: str, source: str, *, fix: str, certain: bool) -> None:
        cause = "The launcher exits at once with a usage error."
        super().__init__(f"{tool} has no flag {flag}", cause=cause, fix=fix, certain=certain)
        self.tool = tool
        self.flag = flag
        self.source = source


class Flag(NamedTuple):
    """One of a launcher's flags."""

    name: str
    kind: Kind = str
    alias: str = ""
    since: Change | None = None  # the first version known to have it
    absent_before: bool = False  # known not to be in earlier ones
    dropped: bool = False  # some releases lack it, so it is accepted but never counted on


class Parsed(NamedTuple):
    """A launcher's line, split at the script."""

    values: dict[str, Any]  # only what was given, by the flag's name
    script: str
    arguments: tuple[str, ...]
    after_flags: int  # how many words follow the launcher's own flags
    typed: dict[str, str]  # how each flag was written, as "-i" for include

    def program(self, values: Mapping[str, Any], injected: str | None = None) -> Program:
        """What the ranks run, by the switches that all three launchers have."""
        if values.get("no_python") and values.get("module"):
            raise Refused("--module and --no_python exclude each other", fix="Keep one of them:\n  --module")
        kind: Any = "file"
        if values.get("no_python"):
            kind = "executable"
        elif values.get("module"):
            kind = "module"
        return Program(script=self.script, kind=kind, arguments=self.arguments, injected=injected)


def flags(kind: Kind, *names: str, **traits: Any) -> list[Flag]:
    """Several flags of one kind. `traits` are fields of `Flag`."""
    return [Flag(name, kind, **traits) for name in names]


class Grammar(NamedTuple):
    """A launcher's parser. Its methods take what is `installed`: the job's Python, or the launcher's version."""

    tool: str
    flags: Sequence[Flag]
    newer_than_read: Change  # the first release that `flags` was not compared with
    source: str  # the installed file that declares the flags
    hyphens: bool = True  # --a-b is accepted beside --a_b
    hyphens_since: Change | None = None
    abbreviations: bool = True
    open_prefixes: tuple[str, ...] = ()  # families of flags that each take a value and don't concern us

    def knows(self, installed: Subject) -> bool:
        """Whether `flags` holds all that this release has."""
        return not self.newer_than_read.holds_for(installed)

    def spellings(self) -> dict[str, Flag]:
        """Every way to write a flag, in any release."""
        return self._spell(self.flags, self.hyphens)

    def parse(self, argv: Sequence[str], installed: Subject, interpreter: Subject = None) -> Parsed:
        """Split the arguments after the launcher's name. Raises `Refused` where its parser would exit."""
        known = self.spellings()
        values: dict[str, Any] = {}
        typed = {}
        rest = list(argv)
        while rest and rest[0] != "--" and _is_option(rest[0], known):
            written = rest[0].partition("=")[0]
            flag, value = self._take_flag(rest, known, installed)
            values[flag.name] = value
            typed[flag.name] = written

        after_flags = len(rest)
        ended_by_dashes = rest[:1] == ["--"]
        if ended_by_dashes:
            rest.pop(0)
        if not rest:
            raise Refused(
                f"{self.tool} is given no script",
                cause="A flag before it may have taken the script's name as its value.",
                fix=f"Put the script after the launcher's flags:\n  {self.tool} ... train.py",
            )
        script, *arguments = rest
        if not ended_by_dashes:
            if not versions.ARGPARSE_SKIPS_LATER_AMBIGUITY.holds_for(interpreter):
                self._refuse_ambiguous(arguments, installed)
            if arguments[:1] == ["--"]:
                arguments.pop(0)
        return Parsed(values, script, tuple(arguments), after_flags, typed)

    def convert(self, flag: Flag, value: str, typed: str, installed: Subject) -> Any:
        """A flag's value as its parser would store it. `typed` is the flag or variable that gave it."""
        if isinstance(flag.kind, tuple):
            if value not in flag.kind and self.knows(installed):
                fix = f"Use one of {', '.join(flag.kind)}:\n  {typed} {flag.kind[0]}"
                raise Refused(f"{typed} can't be {value!r}", fix=fix)
            return value
        converter = flag.kind or int  # a switch's variable holds 0 or 1
        try:
            return converter(value)
        except ValueError:
            cause = f"{self.tool} exits at once."
            if not value or value.endswith(".py"):
                cause = EMPTY_VARIABLE
            fix = f"Give it one:\n  {typed}=NUMBER"
            raise Refused(f"{typed} must be a number, not {value!r}", cause=cause, fix=fix) from None

    def misplaced(self, arguments: Sequence[str], names: Sequence[str]) -> list[Problem]:
        """The launcher's own flags among the script's arguments. Only `names` count, since scripts have flags too."""
        watched = self._spell([flag for flag in self.flags if flag.name in names], hyphens=True)
        problems = []
        for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
            typed, equals, _ = word.partition("=")
            if typed not in watched or typed == watched[typed].alias:
                continue
            moved = quote(word)
            value_follows = watched[typed].kind is not None and not equals
            if value_follows and following:
                moved += f" {quote(following)}"
            problem = Problem(
                summary=f"{typed} stands after the script",
                cause="The launcher doesn't read it there. The script gets it, and may reject it.",
                fix=f"Move it before the script:\n  {self.tool} {moved} ...",
                certain=False,
                flag=typed,
            )
            problems.append(problem)
        return problems

    def _take_flag(self, rest: list[str], known: Mapping[str, Flag], installed: Subject) -> tuple[Flag, Any]:
        """Remove the first flag from `rest`, and return it with its value."""
        word = rest.pop(0)
        typed = word.partition("=")[0]
        if typed in HELP_FLAGS:
            raise Unavailable(f"{self.tool} would only print its help")
        flag, value = self._find(word, rest[:1], known, installed)
        if flag.kind is None:
            is_cluster = not word.startswith("--") and "=" not in word  # as in -mq
            if value is not None and not is_cluster:
                raise Refused(f"{self.tool}'s --{flag.name} takes no value", fix=f"Write only:\n  --{flag.name}")
            if value is not None:
                rest.insert(0, f"-{value}")
            return flag, True
        if value is None:
            if not rest or _is_option(rest[0], known):
                raise Refused(f"{word} has no value", cause=EMPTY_VARIABLE, fix=f"Give it one:\n  {word}=VALUE")
            value = rest.pop(0)
        return flag, self.convert(flag, value, typed, installed)

    def _find(
        self, word: str, following: Sequence[str], known: Mapping[str, Flag], installed: Subject
    ) -> tuple[Flag, str | None]:
        """The flag that a word names, and the value that is attached to it."""
        typed, equals, attached = word.partition("=")
        value = attached if equals else None
        if typed not in known and word[:2] in known:
            typed, value = word[:2], word[2:]
        if typed in known:
            self._refuse_if_too_new(known[typed], typed, installed)
            return known[typed], value

        name = typed[2:].replace("-", "_")
        if name.startswith(self.open_prefixes):
            return Flag(name), value
        matches = self._completions(typed, installed)
        if len(matches) == 1:
            return known[matches[0]], value
        if matches:
            raise Refused(
                f"{typed} is ambiguous to {self.tool}",
                cause=f"It could mean {listing(matches, 4)}, so {self.tool} exits at once.",
                fix=f"Write it in full:\n  {_corrected(word, following, matches[0], known)}",
                certain=len(self._sure_completions(typed, installed)) > 1,
            )

        close = closest(typed, known, 0.8)
        if close:
            fix = f"Write:\n  {_corrected(word, following, close, known)}"
        elif self.knows(installed):
            fix = f"If it is the script's, move it:\n  {self.tool} ... SCRIPT {quote(word)}"
        else:
            raise Unavailable(f"{self.tool}'s flag {typed} is not known to us", "pass --nproc-per-node")
        raise UnknownFlag(self.tool, typed, self.source, fix=fix, certain=self.knows(installed))

    def _refuse_if_too_new(self, flag: Flag, typed: str, installed: Subject) -> None:
        if flag.since and flag.absent_before and not flag.since.holds_for(installed):
            version = versions.seen_version(flag.since.package, installed)
            fix = f"Remove it, or upgrade to {flag.since.since} or later."
            raise Refused(f"{self.tool} {version} has no {typed}", fix=fix)

    def _completions(self, prefix: str, installed: Subject) -> list[str]:
        """The flags that a prefix may stand for. In a release that was not seen, any may be there."""
        if versions.seen_version(self.newer_than_read.package, installed) is None:
            return self._starting_with(prefix, self.spellings())
        return self._sure_completions(prefix, installed)

    def _sure_completions(self, prefix: str, installed: Subject) -> list[str]:
        """The flags with this prefix that the job's release is known to have."""

        def has(change: Change | None) -> bool:
            return change is None or change.surely_holds_for(installed)

        present = [flag for flag in self.flags if has(flag.since) and not flag.dropped]
        return self._starting_with(prefix, self._spell(present, self.hyphens and has(self.hyphens_since)))

    def _starting_with(self, prefix: str, spellings: Mapping[str, Flag]) -> list[str]:
        if not self.abbreviations or not prefix.startswith("--"):
            return []
        return [spelling for spelling in spellings if spelling.startswith(prefix)]

    def _refuse_ambiguous(self, arguments: Sequence[str], installed: Subject) -> None:
        """Older versions of argparse try even the script's flags as abbreviations of the launcher's."""
        known = self.spellings()
        for word in arguments:
            if word == "--":
                return
            prefix = word.partition("=")[0]
            if prefix in known:
                continue
            matches = self._completions(prefix, installed)
            if len(matches) > 1:
                mended = versions.ARGPARSE_SKIPS_LATER_AMBIGUITY.since
                raise Refused(
                    f"the script's {prefix} is ambiguous to {self.tool}",
                    cause=f"Before Python {mended}, {self.tool} tries it against its own {listing(matches, 3)}, "
                    "and exits.",
                    fix=f"End the launcher's flags with two dashes:\n  {self.tool} ... -- SCRIPT {quote(prefix)} ...",
                    certain=self.knows(installed),
                )

    @staticmethod
    def _spell(chosen: Sequence[Flag], hyphens: bool) -> dict[str, Flag]:
        spellings = {}
        for flag in chosen:
            spellings[f"--{flag.name}"] = flag
            if hyphens:
                spellings[f"--{flag.name.replace('_', '-')}"] = flag
            if flag.alias:
                spellings[flag.alias] = flag
        return spellings


def _corrected(word: str, following: Sequence[str], right: str, known: Mapping[str, Flag]) -> str:
    """The line that puts the right flag in place of a mistyped one, and keeps its value."""
    typed, equals, attached = word.partition("=")
    if known[right].kind is None:
        line = right
    elif equals:
        line = f"{right}={quote(attached)}"
    else:
        line = " ".join([right, *map(quote, following)])
    return f"{line}  # in place of {quote(typed)}"


def _is_option(word: str, known: Mapping[str, Flag]) -> bool:
    """Whether argparse would take a word for a flag, and not for a value or the script."""
    typed = word.partition("=")[0]
    if typed in known or word[:2] in known:
        return True
    if word == "-" or NEGATIVE_NUMBER.match(word):
        return False
    return word.startswith("-") and " " not in typed
