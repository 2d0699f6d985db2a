"""Turns a function into a command that takes groups of our shared options."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from preflight.cli.console import complain, emit
from preflight.cli.exits import Exit, exit_code
from preflight.cli.supervision import allow, note, seclude
from preflight.core.plugins import Unavailable
from preflight.facts.request import Options
from preflight.inspection import TIMEOUT, Inspection, prepare
from preflight.report import Report
from preflight.settings import PREFIX, Misuse, from_variables, options_from, parse
from preflight.settings.files import from_files, never_stale_patterns
from preflight.settings.table import JOB, SETTINGS, Setting, names, switch
from preflight.system.files import BadFile, working_folder

ENDING = ("format", "output", "fault", "fail_on")  # the settings that `trouble` needs
FIX_ROUNDS = 4  # --fix inspects before and after each of its two changes


@dataclass(frozen=True)
class Call:
    """One use of a command."""

    words: tuple[str, ...]  # the user's launch command
    values: Mapping[str, Any]  # our options by name, from files, variables and flags
    typed: Mapping[str, Any]  # those of them that were flags
    options: Options

    @property
    def format(self) -> str:
        return str(self.values.get("format", "table"))

    @property
    def verbose(self) -> bool:
        return bool(self.values.get("verbose"))

    def flags(self, *leave_out: str) -> list[str]:
        """Our options as typed, for another preflight."""
        words = []
        for name, value in self.typed.items():
            flag = SETTINGS[name].flag
            if name not in leave_out:
                text = ",".join(value) if isinstance(value, tuple) else value
                words.append(flag if value is True else f"--no-{flag[2:]}" if value is False else f"{flag}={text}")
        return words

    def prepare(self, given: Mapping[type, object] | None = None) -> Inspection:
        allow(self.options.timeout or TIMEOUT)
        if name := self.values.get("machine"):
            from preflight.cluster.snapshots.replay import prepare_replay
            from preflight.cluster.snapshots.storage import load

            try:
                snapshot = load(Path(name))
            except (BadFile, Unavailable) as error:
                raise Misuse(f"--machine: {name} {error}" if isinstance(error, BadFile) else str(error)) from None
            return prepare_replay(snapshot, self.words, self.options, given)
        inspection = prepare(self.words, self.options, given=given)
        inspection.engine.announce = allow
        return inspection

    def emit(self, text: str, error: bool = False) -> None:
        """Write to --output, or else to standard output or error."""
        emit(text, self.values.get("output"), error=error, colour=self.format == "table")

    def conclude(self, report: Report) -> Exit:
        """Show a report, and give its exit code."""
        code = self.decide(exit_code(report, self.format))
        self.emit(report.render(self.format, self.verbose))
        return code

    def decide(self, code: Exit) -> Exit:
        """From here on, no trouble of ours turns a stop into a launch."""
        note(verdict=int(code))
        return code


class Subcommand(NamedTuple):
    function: Callable[..., int]  # takes a Call and its own typer options, and returns the exit code
    settings: tuple[Setting, ...]
    takes_words: bool

    def main(self, arguments: Sequence[str]) -> int:
        """A well-formed line is read here, since loading typer takes as long as a whole check."""
        if self.function.__code__.co_argcount == 1 and (read := self.read_plainly(arguments)):
            return self.call(*read)
        from preflight.cli.parser import build, run

        return run(build(self), arguments, f"preflight {self.name}")

    @property
    def name(self) -> str:
        return self.function.__module__.rpartition(".")[2]

    def read_plainly(self, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]] | None:
        """Our flags and the command after them; None for help, a mistake or anything unusual."""
        known = {setting.flag: setting for setting in self.settings}
        given: dict[str, Any] = {}
        rest = list(arguments)
        while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
            flag, equals, value = word.partition("=")
            setting = known.get(flag)
            if not setting or (equals if setting.read is switch else not (equals or rest)):
                return None
            if setting.read is switch:
                given[setting.name] = True
            else:
                value = value if equals else rest.pop(0)
                given[setting.name] = [*given.get(setting.name, ()), value] if setting.read is names else value
        return (given, rest) if self.takes_words or not rest else None

    def call(self, given: Mapping[str, Any], words: Sequence[str], **own: Any) -> int:
        seclude()
        typed = {name: _typed(SETTINGS[name], value) for name, value in given.items()}
        call = _call(tuple(words), typed, {setting.name for setting in self.settings})
        note(words=call.words)
        allow((call.options.timeout or TIMEOUT) * (FIX_ROUNDS if call.values.get("fix") else 1))
        return int(self.function(call, **own))


def command(*groups: str, words: bool = True, only: tuple[str, ...] = ()) -> Callable[[Callable[..., int]], Subcommand]:
    """Make a command that takes the settings of `groups` and those in `only`; with `words`, a launch command too."""
    settings = tuple(setting for setting in SETTINGS.values() if setting.group in groups or setting.name in only)
    return lambda function: Subcommand(function, settings, words)


def _typed(setting: Setting, value: object) -> Any:
    return parse(setting.name, ",".join(value) if isinstance(value, list | tuple) else value, setting.flag)


def _call(words: tuple[str, ...], typed: dict[str, Any], accepted: set[str]) -> Call:
    stored: dict[str, Any] = {}
    not_given = {name for name in accepted - typed.keys() if not os.environ.get(PREFIX + name.upper())}
    for layer in from_files(working_folder(), complain, wanted=not_given):
        stored |= layer
        note(**{name: str(layer[name]) for name in ENDING if name in layer and name in accepted})
    defaults = {name: stored.pop(name) for name in list(stored) if SETTINGS[name].group == JOB}
    variables = from_variables(os.environ)
    values = {name: value for name, value in (stored | variables | typed).items() if name in accepted}
    if "never_stale" in accepted:  # it only protects, so no layer overrules another
        patterns = never_stale_patterns(working_folder())
        patterns += [*variables.get("never_stale", ()), *typed.get("never_stale", ())]
        values["never_stale"] = tuple(dict.fromkeys(patterns))
    return Call(words, values, typed, options_from(values, defaults))
