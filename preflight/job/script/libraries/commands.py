"""Libraries that call the script's function with its flags: Fire, and those that decorate the function."""

from typing import Any

from preflight.job.script.flow import LibraryCall
from preflight.job.script.interpreter import Interpreter
from preflight.job.script.values import (
    ABSENT,
    UNKNOWN,
    Function,
    Scope,
    either,
    fold_constant,
    with_origin,
)

# These libraries' decorators fill in a function's parameters themselves.
ENTRY_DECORATORS = ("click.", "hydra.", "typer.", "draccus.", "pyrallis.", "tyro.", "gin.")
# Of those, the ones that pass a flag to the parameter of its name.
PASS_FLAGS_BY_NAME = ("click.", "typer.")


def handle_call(reader: Interpreter, call: LibraryCall) -> Any:
    function = call.get("component", 0)
    if call.target.name != "fire.Fire" or not isinstance(function, Function):
        return ABSENT
    keywords = {}
    for name, flag in reader.arguments.flags.items():
        keywords[name] = with_origin(flag.value, flag)
        if str(flag.value).startswith("["):
            keywords[name] = fold_constant(_parse_list, keywords[name])
    reader.declared |= {arg.arg for arg in function.node.args.args}
    return reader.call(function, [], keywords, call.where)


def flags_for(reader: Interpreter, function: Function) -> dict[str, Any] | None:
    """The keywords that a function's decorator is known to pass. None where no decorator fills in its parameters."""
    if not function.is_decorated_by(ENTRY_DECORATORS):
        return None
    keywords = {}
    if function.is_decorated_by(PASS_FLAGS_BY_NAME):
        for parameter in function.node.args.args:
            if flag := reader.arguments.flags.get(parameter.arg):
                # A callback may change it on the way.
                keywords[parameter.arg] = either(with_origin(flag.value, flag), UNKNOWN)
    return keywords


def follow_registered(reader: Interpreter, main: Scope) -> None:
    """Follow the commands that a decorator registers and that the script never calls itself, as typer's."""
    for function in list(main.names.values()):
        if not isinstance(function, Function) or function.node in reader.followed:
            continue
        if any(decorator.endswith(".command()") for decorator in function.decorators):
            reader.call_back(function)


def _parse_list(text: str) -> list[str]:
    return [item.strip(" '\"") for item in text.strip("[]").split(",")]
