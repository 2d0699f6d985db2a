"""Turns a function into a command that takes groups of our shared options."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from preflight.cli.console import complain, emit
from preflight.cli.exits import Exit, exit_code
from preflight.cli.fallback import read_settings_files
from preflight.cli.line import TAKE_A_JOB, Invocation
from preflight.cli.supervision import allow, detach_stdio, note
from preflight.core.plugins import Unavailable
from preflight.facts.request import TIMEOUT, Options
from preflight.inspection import Inspection, prepare
from preflight.report import Report
from preflight.settings import Misuse, from_variables, options_from, parse
from preflight.settings.table import JOB, SETTINGS, OptionSpec
from preflight.settings.void import void_options
from preflight.system.files import BadFile

FIX_ROUNDS = 4  # --fix inspects before and after each of its two changes


class Call(NamedTuple):
    """One use of a command."""

    argv: tuple[str, ...]  # the user's launch command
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
        """Spell our options as they were typed, for another preflight."""
        return [SETTINGS[name].spell(value) for name, value in self.typed.items() if name not in leave_out]

    def prepare(self, given: Mapping[type, object] | None = None) -> Inspection:
        """Set an inspection up, of this machine or of the snapshot that --machine names."""
        allow(self.options.timeout or TIMEOUT)
        if name := self.values.get("machine"):
            return self._prepare_replay(name, given)
        inspection = prepare(self.argv, self.options, given=given)
        inspection.engine.announce = allow
        return inspection

    def _prepare_replay(self, name: str, given: Mapping[type, object] | None) -> Inspection:
        from preflight.cluster.snapshots.replay import prepare_replay
        from preflight.cluster.snapshots.storage import load

        try:
            snapshot = load(Path(name))
        except BadFile as error:
            raise Misuse(f"--machine: {name} {error}") from None
        except Unavailable as error:
            raise Misuse(str(error)) from None
        replay = prepare_replay(snapshot, self.argv, self.options, given)
        replay.engine.announce = allow
        return replay

    def emit(self, text: str, error: bool = False) -> None:
        """Write to --output, or else to standard output or error."""
        emit(text, self.values.get("output"), error=error, colour=self.format == "table")

    def conclude(self, report: Report) -> Exit:
        """Show a report, and return its exit code."""
        code = self.decide(exit_code(report, self.format))
        self.emit(report.render(self.format, self.verbose))
        return code

    def decide(self, code: Exit) -> Exit:
        """Fix the exit code, so that from here on no trouble of ours turns a stop into a launch."""
        note(verdict=int(code))
        return code


class Subcommand(NamedTuple):
    """A command's function, with the shared options that it takes."""

    function: Callable[..., int]  # takes a Call and its own typer options, and returns the exit code
    settings: tuple[OptionSpec, ...]

    @property
    def name(self) -> str:
        return self.function.__module__.rpartition(".")[2]

    @property
    def takes_a_job(self) -> bool:
        return self.name in TAKE_A_JOB

    @property
    def accepted(self) -> set[str]:
        return {setting.name for setting in self.settings}

    def needs_no_typer(self, line: Invocation) -> bool:
        """Tell whether the line, as it was read, is all that this command needs."""
        has_own_options = self.function.__code__.co_argcount > 1
        if has_own_options or not line.plain:
            return False
        if line.argv and not self.takes_a_job:
            return False
        return line.flags.keys() <= self.accepted

    def call(self, flags: Mapping[str, Any], argv: Sequence[str], **own: Any) -> int:
        """Run the function with these flags, laid over the variables and the settings files."""
        detach_stdio()
        call = gather_options(flags, argv, self.accepted)
        note(argv=call.argv)
        nagios_exit = call.format == "nagios" and self.name != "run"
        for notice in void_options(call.options, call.typed, nagios_exit):
            complain(notice)
        timeout = call.options.timeout or TIMEOUT
        if call.values.get("fix"):
            timeout *= FIX_ROUNDS
        allow(timeout)
        return int(self.function(call, **own))


def command(*groups: str, only: tuple[str, ...] = ()) -> Callable[[Callable[..., int]], Subcommand]:
    """Make a command that takes the settings of `groups` and those in `only`."""
    settings = tuple(setting for setting in SETTINGS.values() if setting.group in groups or setting.name in only)
    return lambda function: Subcommand(function, settings)


def gather_options(flags: Mapping[str, Any], argv: Sequence[str], accepted: set[str]) -> Call:
    """Merge the settings files, the variables and the flags, of which the later wins."""
    typed = {name: _parse_flag(SETTINGS[name], value) for name, value in flags.items()}
    stored = read_settings_files()
    for notice in stored.notices:
        complain(notice)
    if stored.mistakes:
        raise Misuse(stored.mistakes[0])
    variables = from_variables(os.environ)
    for name, notice in stored.passed_over.items():
        if name in accepted and name not in typed and name not in variables:
            complain(notice)

    job_defaults = {}
    merged = {}
    for name, value in stored.values.items():
        if SETTINGS[name].group == JOB:  # a file describes the usual job, and the command this one
            job_defaults[name] = value
        else:
            merged[name] = value
    merged |= variables | typed
    # These patterns only protect, so no source overrules another.
    patterns = [*stored.never_stale, *variables.get("never_stale", ()), *typed.get("never_stale", ())]
    merged["never_stale"] = tuple(dict.fromkeys(patterns))

    values = {name: value for name, value in merged.items() if name in accepted}
    return Call(tuple(argv), values, typed, options_from(values, job_defaults))


def _parse_flag(setting: OptionSpec, value: Any) -> Any:
    if setting.is_list:  # the flag may be repeated
        value = ",".join(value)
    return parse(setting.name, value, setting.flag)
