"""Calls that start processes. The function that those run is followed, with the arguments that it gets."""

from typing import Any

from preflight.job.script.expressions import unpacked_keywords
from preflight.job.script.flow import LibraryCall
from preflight.job.script.interpreter import Interpreter
from preflight.job.script.values import (
    ABSENT,
    MORE,
    UNKNOWN,
    Function,
)


def handle_call(reader: Interpreter, call: LibraryCall) -> Any:
    if call.name in ("spawn", "start_processes") and call.target.name.startswith("torch.multiprocessing."):
        function = call.get("fn", 0)
        args = [reader.local_rank, *_items(call.get("args", 1, ()))]
    elif call.name == "notebook_launcher":
        function = call.get("function", 0)
        args = _items(call.get("args", 1, ()))
    elif call.name == "Process" and call.library in ("torch", "multiprocessing", "multiprocess"):
        function = call.get("target", 1)
        args = _items(call.get("args", 3, ()))
    else:
        return ABSENT
    if isinstance(function, Function) and reader.is_inside(function):  # it starts itself, so isn't read again
        function = UNKNOWN
    calls_before = len(reader.calls)
    if call.name == "Process":  # it may never be started
        keywords = unpacked_keywords(call.get("kwargs", 4, {}))
        reader.maybe(lambda: reader.call(function, args, keywords, call.where))
    else:
        reader.call(function, args, {}, call.where)
    reader.workers[call] = reader.calls[calls_before:]
    return UNKNOWN


def _items(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [MORE]
