"""A framework's script that builds its own argparse parser. The interpreter of users' scripts reads it."""

import ast
import contextlib
from pathlib import Path

from preflight.core.plugins import Unavailable
from preflight.facts.declarations import Handover
from preflight.job.arguments import read_arguments
from preflight.job.declarations import mistakes, typed
from preflight.job.declarations.choices import Choices, constants
from preflight.job.declarations.classes import Declared
from preflight.job.declarations.routes import Comparison, Surroundings
from preflight.job.script.flow import LibraryCall, LimitReached
from preflight.job.script.modules import Modules
from preflight.job.script.reader import Reader
from preflight.job.script.values import Scope


class ParserReader(Reader):
    """Takes each turn of a loop over words, as in `for role in ("actor", "critic")`, which declares flags for each."""

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While, scope: Scope) -> None:
        is_plain = all(isinstance(statement, ast.Expr) for statement in node.body) and not node.orelse
        if not isinstance(node, ast.For) or not is_plain or not constants(node.iter):
            super()._loop(node, scope)
            return
        for word in ast.literal_eval(node.iter):
            self.assign(node.target, word, scope)
            self.block(node.body, scope)


def compare(handover: Handover, around: Surroundings) -> Comparison | None:
    path = _script(handover, around)
    if path is None:
        return None
    arguments = read_arguments(around.job.program.arguments, around.environ)
    # With no folders and no Python, all that it imports is a library, and is left unread.
    reader = ParserReader(around.job, arguments, Modules([], None), around.environ.cwd, around.until, None)
    with contextlib.suppress(LimitReached, RecursionError, Unavailable):  # the parser may have been seen by then
        reader.run_main(path)
    if len(reader.strict_parsers) != 1:
        return None
    (parser,) = reader.strict_parsers
    if parser.partial or parser.generated or not parser.certain:
        return None

    names = frozenset(flag[2:] for flag in parser.flags if flag.startswith("--"))
    problems = mistakes.unknown_names(handover, Declared(names, {}, ()), None)
    choices = _choices([call for call in reader.calls if call.name == "add_argument"])
    for typed_name, setting in handover.settings.items():
        name = mistakes.completed(typed_name, names)
        if name in choices and isinstance(setting.value, str):
            problems += typed.outside(typed_name, setting, choices[name], handover)
    return Comparison(problems, checked=[handover.receiver])


def _script(handover: Handover, around: Surroundings) -> Path | None:
    if handover.where:
        return around.environ.path(handover.where)
    module = around.installed.module(handover.classes[0])
    return module.path if module else None


def _choices(options: list[LibraryCall]) -> dict[str, Choices]:
    """Return the choices of each flag that takes one word, and compares it as it was typed."""
    found = {}
    for option in options:
        listed, kind = option.get("choices"), option.get("type")
        keeps_text = kind is None or getattr(kind, "name", "") == "builtins.str"
        lists_words = isinstance(listed, list | tuple) and all(isinstance(each, str) for each in listed)
        if not lists_words or not keeps_text:
            continue
        for flag in option.args:
            found[str(flag).removeprefix("--")] = Choices(tuple(listed), enforced=True)
    return found
