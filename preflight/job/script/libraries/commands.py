"""Libraries that call the script's function with its settings, or parse them into a config or a dataclass.

Their readers are imported only for a script that uses them.
"""

from typing import Any

from preflight.job.script.flow import LibraryCall
from preflight.job.script.interpreter import Interpreter
from preflight.job.script.values import (
    ABSENT,
    MORE,
    UNKNOWN,
    Decorator,
    Function,
    LibraryObject,
    Scope,
    fold_constant,
    with_origin,
)

# These libraries' decorators fill in a function's parameters themselves.
ENTRY_DECORATORS = ("click.", "hydra.", "typer.", "draccus.", "pyrallis.", "tyro.", "gin.")
DATACLASS_PARSERS = ("draccus", "pyrallis", "tyro", "simple_parsing")


def handle_call(reader: Interpreter, call: LibraryCall) -> Any:
    first = call.get(("component", "function"), 0)
    if call.target.name == "fire.Fire" and isinstance(first, Function):
        return _fire(reader, call, first)
    if call.library == "typer":
        return _typer(reader, call, first)
    if call.target.name == "hydra.main()" and isinstance(first, Function):  # applied by hand
        first.decorate(Decorator(call.target, first.scope.file))
        return first
    if call.library == "hydra":
        from preflight.job.script.libraries import hydra_app

        return hydra_app.handle_call(reader, call)
    if call.library == "omegaconf":
        from preflight.job.script.libraries import omega

        return omega.handle_call(reader, call)
    if call.library in DATACLASS_PARSERS:
        from preflight.job.script.libraries import dataclass_parsers

        return dataclass_parsers.handle_call(reader, call)
    return ABSENT


def _fire(reader: Interpreter, call: LibraryCall, function: Function) -> Any:
    keywords = {}
    for name, flag in reader.arguments.flags.items():
        keywords[name] = with_origin(flag.value, flag)
        if str(flag.value).startswith("["):
            keywords[name] = fold_constant(_parse_list, keywords[name])
    reader.declared |= {arg.arg for arg in function.node.args.args}
    return reader.call(function, [], keywords, call.where)


def _typer(reader: Interpreter, call: LibraryCall, first: Any) -> Any:
    """Follow `typer.run(main)`, and `app()` to the command that the line names."""
    from preflight.job.script.libraries.click_commands import typer_keywords

    function = first if call.target.name == "typer.run" else None
    if call.target.name == "typer.Typer()" and not call.args and not call.keywords:
        function = _chosen_command(reader, call.target)
    if not isinstance(function, Function):
        return ABSENT
    return reader.call(function, [], {**typer_keywords(reader, function), MORE: UNKNOWN}, call.where)


def _chosen_command(reader: Interpreter, app: LibraryObject) -> Function | None:
    commands = {}
    for function in reader.decorated:
        for call in _decorator_calls(reader, function):
            if call.target.owner is app and call.name == "command":
                name = call.get("name", 0) or getattr(function.node, "name", "").replace("_", "-")
                commands[str(name)] = function
    has_groups = any(call.target.owner is app and call.name != "command" for call in reader.calls)
    if len(commands) == 1 and not has_groups:
        return commands.popitem()[1]
    return commands.get(reader.argv[1]) if reader.argv[1:] else None


def _decorator_calls(reader: Interpreter, function: Function) -> list[LibraryCall]:
    """The calls that made a function's decorators, from the innermost."""
    made = {id(call.result): call for call in reader.calls}
    return [made[id(each.value)] for each in function.applied if id(each.value) in made]


def arguments_for(
    reader: Interpreter, function: Function, args: list[Any], keywords: dict[Any, Any]
) -> tuple[list[Any], dict[Any, Any]]:
    """The arguments that a function gets through its decorators, when the script calls it with these."""
    if not function.is_decorated_by(ENTRY_DECORATORS):
        return args, keywords
    calls = _decorator_calls(reader, function)
    is_bare_call = not args and keywords.keys() <= {MORE}
    if not is_bare_call:
        return args, {**keywords, MORE: UNKNOWN}
    for call in calls:
        if call.target.name == "hydra.main":
            from preflight.job.script.libraries.hydra_app import main_config

            file = next(each.file for each in function.applied if each.value is call.result)
            return [main_config(reader, call, file.parent)], {}
        if call.target.name in ("draccus.wrap", "pyrallis.wrap"):
            from preflight.job.script.libraries.dataclass_parsers import wrapped_config

            return [wrapped_config(reader, call, function)], {}
    passed = {}
    if function.is_decorated_by(("click.", "typer.")):
        from preflight.job.script.libraries.click_commands import click_keywords, typer_keywords

        if function.is_decorated_by(("click.",)):
            passed = click_keywords(reader, calls)
        else:
            passed = typer_keywords(reader, function)
    return args, {**passed, **keywords, MORE: UNKNOWN}


def follow_registered(reader: Interpreter, main: Scope) -> None:
    """Follow the commands that a decorator registers and that the script was not seen to call.

    Where one was seen to be called, the others are not part of this job.
    """
    commands = [each for each in main.names.values() if isinstance(each, Function) and _is_command(each)]
    if not any(function.node in reader.followed for function in commands):
        for function in commands:
            reader.call_back(function)


def _is_command(function: Function) -> bool:
    return any(decorator.endswith(".command()") for decorator in function.decorators)


def _parse_list(text: str) -> list[str]:
    return [item.strip(" '\"") for item in text.strip("[]").split(",")]
