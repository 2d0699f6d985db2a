"""A command as typer sees it: for help, completion, usage errors, and options of the command's own."""

import inspect
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from preflight.cli.exits import Exit
from preflight.cli.options import Subcommand
from preflight.settings import Misuse
from preflight.settings.table import OptionSpec

_KEYWORD = inspect.Parameter.KEYWORD_ONLY


def run(app: typer.Typer, arguments: Sequence[str], name: str) -> int:
    """Let typer read the arguments and call the command. Returns the exit code."""
    try:
        code = typer.main.get_command(app).main(list(arguments), prog_name=name, standalone_mode=False)
    except typer.Abort:
        raise KeyboardInterrupt from None
    except Exception as error:
        if hasattr(error, "format_message"):  # click's usage errors, which typer doesn't export
            raise Misuse(error.format_message()) from None
        raise
    if code == Exit.INTERRUPTED:
        raise KeyboardInterrupt
    return int(code or Exit.OK)


def build(command: Subcommand) -> typer.Typer:
    """Make a typer app of one command. Typer reads options from a signature, so one is put together for it."""

    def entry(argv: list[str] | None = None, **own: Any) -> int:
        flags = {}
        for setting in command.settings:
            value = own.pop(setting.name)
            if value not in (None, [], ()):
                flags[setting.name] = value
        return command.call(flags, argv or (), **own)

    parameters = _parameters(command)
    entry.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    entry.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    entry.__doc__ = command.function.__doc__
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    context = {"allow_interspersed_args": not command.takes_a_job, "help_option_names": ["-h", "--help"]}
    app.command(command.name, context_settings=context)(entry)
    return app


def _parameters(command: Subcommand) -> list[inspect.Parameter]:
    """List the command's own options, then the shared ones, then the launch command."""
    _call, *own = inspect.signature(command.function).parameters.values()
    parameters = [parameter.replace(kind=_KEYWORD) for parameter in own]
    for setting in command.settings:
        parameters.append(inspect.Parameter(setting.name, _KEYWORD, default=None, annotation=_annotation(setting)))
    if command.takes_a_job:
        argument = typer.Argument(metavar="-- COMMAND", help="The launch command, as you type it.", show_default=False)
        annotation = Annotated[list[str] | None, argument]
        parameters.append(inspect.Parameter("argv", _KEYWORD, default=None, annotation=annotation))
    return parameters


def _annotation(setting: OptionSpec) -> Any:
    details: dict[str, Any] = {"help": setting.help, "show_default": False}
    if setting.is_switch:
        spellings = [f"{setting.flag}/{setting.spell(False)}"]
        if setting.name == "verbose":
            spellings.append("-v")
        return Annotated[bool | None, typer.Option(*spellings, **details)]

    details["metavar"] = setting.metavar
    choices = setting.read
    if isinstance(choices, tuple):
        details["metavar"] = "|".join(choices)
        details["autocompletion"] = lambda: list(choices)
    elif setting.metavar == "IDS":
        details["autocompletion"] = _check_ids
    option = typer.Option(setting.flag, **details)
    if setting.is_list:
        return Annotated[list[str] | None, option]
    return Annotated[str | None, option]


def _check_ids() -> list[str]:
    from preflight.catalog import discover

    return discover().ids
