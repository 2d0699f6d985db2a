"""A command as typer sees it: for help, completion, usage errors, and options of the command's own."""

import inspect
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from preflight.cli.exits import Exit
from preflight.cli.options import Subcommand
from preflight.settings import Misuse
from preflight.settings.table import Setting, names, switch

_KEYWORD = inspect.Parameter.KEYWORD_ONLY


def run(app: typer.Typer, arguments: Sequence[str], name: str) -> int:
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
    def entry(words: list[str] | None = None, **own: Any) -> int:
        given = {setting.name: own.pop(setting.name) for setting in command.settings}
        return command.call({name: v for name, v in given.items() if v not in (None, [], ())}, words or (), **own)

    own = list(inspect.signature(command.function).parameters.values())[1:]
    parameters = [*(parameter.replace(kind=_KEYWORD) for parameter in own), *map(_parameter, command.settings)]
    if command.takes_words:
        words = typer.Argument(metavar="-- COMMAND", help="The launch command, as you type it.", show_default=False)
        annotation = Annotated[list[str] | None, words]
        parameters.append(inspect.Parameter("words", _KEYWORD, default=None, annotation=annotation))
    entry.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    entry.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    entry.__doc__ = command.function.__doc__
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    context = {"allow_interspersed_args": not command.takes_words, "help_option_names": ["-h", "--help"]}
    app.command(command.name, context_settings=context)(entry)
    return app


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
