"""Turns a function into a command that takes groups of our shared options."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from preflight.cli.console import complain, emit
from preflight.cli.exits import Exit, exit_code
from preflight.facts.request import Options
from preflight.files import BadFile, working_folder
from preflight.inspection import Inspection, prepare
from preflight.plugins import Unavailable
from preflight.report import Report
from preflight.settings import Misuse, from_variables, options_from, parse
from preflight.settings.files import from_files
from preflight.settings.table import JOB, SETTINGS, Setting, names, switch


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
        if name := self.values.get("machine"):
            from preflight.cluster.replay import prepare_replay
            from preflight.cluster.snapshot import load

            try:
                snapshot = load(Path(name))
            except (BadFile, Unavailable) as error:
                raise Misuse(f"--machine: {name} {error}" if isinstance(error, BadFile) else str(error)) from None
            return prepare_replay(snapshot, self.words, self.options, given)
        return prepare(self.words, self.options, given=given)

    def emit(self, text: str, error: bool = False) -> None:
        """Write to --output, or else to standard output or error."""
        emit(text, self.values.get("output"), error=error, colour=self.format == "table")

    def conclude(self, report: Report) -> Exit:
        """Show a report, and give its exit code."""
        self.emit(report.render(self.format, self.verbose))
        return exit_code(report, self.format)


def command(
    *groups: str, words: bool = True, only: tuple[str, ...] = ()
) -> Callable[[Callable[..., int]], typer.Typer]:
    """Make a command of `function(call, **its own typer options)`, which returns the exit code.

    It takes the settings of `groups` and those named in `only`; with `words`, a launch command too.
    """
    settings = [setting for setting in SETTINGS.values() if setting.group in groups or setting.name in only]

    def decorate(function: Callable[..., int]) -> typer.Typer:
        def entry(**arguments: Any) -> None:
            typed = {
                s.name: _typed(s, value) for s in settings if (value := arguments.pop(s.name)) not in (None, [], ())
            }
            call = _call(tuple(arguments.pop("words", None) or ()), typed, {setting.name for setting in settings})
            raise SystemExit(int(function(call, **arguments)))

        own = list(inspect.signature(function).parameters.values())[1:]
        parameters = [parameter.replace(kind=_KEYWORD) for parameter in own] + [_parameter(s) for s in settings]
        if words:
            argument = typer.Argument(
                metavar="[-- COMMAND]", help="The launch command, as you would type it.", show_default=False
            )
            parameters.append(
                inspect.Parameter("words", _KEYWORD, default=None, annotation=Annotated[list[str] | None, argument])
            )
        entry.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        entry.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        entry.__doc__ = function.__doc__
        app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
        context = {"allow_interspersed_args": not words, "help_option_names": ["-h", "--help"]}
        app.command(function.__module__.rpartition(".")[2], context_settings=context)(entry)
        return app

    return decorate


_KEYWORD = inspect.Parameter.KEYWORD_ONLY


def _parameter(setting: Setting) -> inspect.Parameter:
    kind: Any = list[str] | None if setting.read is names else str | None
    spellings, details = [setting.flag], dict[str, Any](metavar=setting.metavar)
    if setting.read is switch:
        kind, details = bool | None, {}
        spellings = [f"{setting.flag}/--no-{setting.flag[2:]}", *(["-v"] if setting.name == "verbose" else [])]
    elif isinstance(choices := setting.read, tuple):
        details = {"metavar": "|".join(choices), "autocompletion": lambda: list(choices)}
    elif setting.metavar == "IDS":
        details["autocompletion"] = _check_ids
    option = typer.Option(*spellings, help=setting.help, show_default=False, **details)
    return inspect.Parameter(setting.name, _KEYWORD, default=None, annotation=Annotated[kind, option])


def _check_ids() -> list[str]:
    from preflight.catalog import discover

    return discover().ids


def _typed(setting: Setting, value: object) -> Any:
    return parse(setting.name, ",".join(value) if isinstance(value, list | tuple) else value, setting.flag)


def _call(words: tuple[str, ...], typed: dict[str, Any], accepted: set[str]) -> Call:
    stored: dict[str, Any] = {}
    for layer in from_files(working_folder(), complain):
        stored |= layer
    defaults = {name: stored.pop(name) for name in list(stored) if SETTINGS[name].group == JOB}
    values = {name: value for name, value in (stored | from_variables(os.environ) | typed).items() if name in accepted}
    return Call(words, values, typed, options_from(values, defaults))
