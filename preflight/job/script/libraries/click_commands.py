"""The keywords that click and typer pass to a command's function."""

import ast
from typing import Any

from preflight.core.edits import OPPOSITES, Spelling
from preflight.facts.script import Parser
from preflight.facts.training import Setting, Source
from preflight.job.arguments import key_of
from preflight.job.script.flow import LibraryCall
from preflight.job.script.interpreter import Interpreter
from preflight.job.script.libraries.dataclass_parsers import convert
from preflight.job.script.libraries.fields import Kind, kind_of
from preflight.job.script.values import (
    ABSENT,
    MORE,
    UNKNOWN,
    Function,
    LibraryObject,
    either,
    is_scalar,
    plain,
    short_name,
    with_origin,
)

# An option with any other keyword, such as a callback, may give another value than the one typed.
PLAIN_KEYWORDS = {"default", "type", "help", "required", "is_flag", "show_default", "metavar", "hidden", "min", "max"}
CLICK_TYPES = {
    **dict.fromkeys(("int", "INT", "IntRange"), "int"),
    **dict.fromkeys(("float", "FLOAT", "FloatRange"), "float"),
    **dict.fromkeys(("str", "STRING", "Path", "Choice"), "str"),
    **dict.fromkeys(("bool", "BOOL"), "bool"),
}
CHANGE_THE_VALUES = (b"default_map", b"auto_envvar_prefix", b"token_normalize_func")


class Option:
    """One option of a command."""

    def __init__(self, name: str, declarations: list[str], kind: Kind, default: Any, where: str) -> None:
        self.name = name  # of the parameter
        halves = [declaration.partition("/") for declaration in declarations]
        self.flags = [on.strip() for on, _, _ in halves if on.strip()]
        self.negations = [off.strip() for _, _, off in halves if off.strip()]
        self.kind = kind
        self.default = default
        self.where = where
        self.is_switch = bool(self.negations)
        self.is_plain = True

    def spelling(self) -> Spelling:
        flag = max(self.flags, key=len)
        if not self.is_switch:
            return Spelling("flag", flag)
        if self.default is True and self.negations:
            return Spelling("switch", self.negations[0], words=OPPOSITES)
        return Spelling("switch", flag)


def click_keywords(reader: Interpreter, decorators: list[LibraryCall]) -> dict[str, Any]:
    declared = [_click_option(call) for call in decorators if call.target.name == "click.option"]
    options = [option for option in declared if option]
    is_lone_command = any(call.target.name == "click.command" and not call.keywords for call in decorators)
    all_were_read = all(call.name in ("command", "option", "argument") for call in decorators) and all(declared)
    has_no_other = not reader.modules.mention(b"add_command", b"_options", b".params", b"ignore_unknown")
    if is_lone_command and all_were_read and has_no_other and reader.current_argv == reader.argv:
        flags = {"--help", *(flag for option in options for flag in (*option.flags, *option.negations))}
        where = decorators[-1].where
        reader.strict_parsers.append(Parser(frozenset(flags), where, reader.reach.certain, abbreviations=False))
    return _keywords(reader, options)


def _click_option(call: LibraryCall) -> Option | None:
    if MORE in call.keywords or not all(isinstance(each, str) for each in call.args):
        return None
    declarations = [each for each in call.args if not each.isidentifier()]
    long_flags = [each.partition("/")[0].strip() for each in declarations if each.startswith("--")]
    names = [each for each in call.args if each.isidentifier()]
    names += [key_of(flag).lower() for flag in (*long_flags, *declarations)]
    if not declarations or not declarations[0].startswith("-"):
        return None
    is_switch = call.get("is_flag") is True or any("/" in each for each in declarations)
    default = call.get("default", default=False if is_switch else None)
    kind = CLICK_TYPES.get(short_name(call.get("type")), "other")
    if call.get("type") is None:
        kind = "str" if default is None else CLICK_TYPES.get(type(plain(default)).__name__, "other")
    option = Option(names[0], declarations, Kind(kind), default, call.where)
    option.is_switch = is_switch
    turns_default_off = is_switch and default is not False and not option.negations
    option.is_plain = call.keywords.keys() <= PLAIN_KEYWORDS and not turns_default_off
    return option


def typer_keywords(reader: Interpreter, function: Function) -> dict[str, Any]:
    options = []
    positional = {}
    for parameter in (*function.node.args.args, *function.node.args.kwonlyargs):
        if option := _typer_option(reader, function, parameter):
            options.append(option)
        else:
            positional[parameter.arg] = UNKNOWN
    return positional | _keywords(reader, options)


def _typer_option(reader: Interpreter, function: Function, parameter: ast.arg) -> Option | None:
    """None for a positional argument."""
    annotation = parameter.annotation
    default = marker = function.defaults.get(parameter.arg, ABSENT)
    is_annotated = False
    match annotation:
        case ast.Subscript(outer, ast.Tuple([inner, extra, *_])) if ast.unparse(outer).endswith("Annotated"):
            annotation, marker, is_annotated = inner, reader.value(extra, function.scope), True
    call = next((each for each in reader.calls if each.result is marker and each.library == "typer"), None)
    if (call and call.name != "Option") or (call is None and isinstance(default, LibraryObject)):
        return None
    declarations = []
    if call:
        declarations = call.args if is_annotated else call.args[1:]
        if not is_annotated:
            default = call.get("default", 0, UNKNOWN)
    if not all(isinstance(each, str) and each.startswith("-") for each in declarations):
        return None
    kind = kind_of(reader, annotation, function.scope)
    flag = parameter.arg.replace("_", "-")
    if not declarations:
        declarations = [f"--{flag}/--no-{flag}" if kind.name == "bool" else f"--{flag}"]
    option = Option(parameter.arg, declarations, kind, default, function.scope.where(parameter))
    option.is_switch = kind.name == "bool"
    option.is_plain = call is None or call.keywords.keys() <= PLAIN_KEYWORDS
    return option


def _keywords(reader: Interpreter, options: list[Option]) -> dict[str, Any]:
    is_exact = reader.current_argv == reader.argv and not reader.modules.mention(*CHANGE_THE_VALUES)
    keywords = {}
    for option in options:
        if option.name == "local_rank" and reader.local_rank_flag is not None:
            keywords[option.name] = reader.local_rank_flag if option.kind.name == "int" else UNKNOWN
            continue
        setting = _setting(reader, option)
        value = with_origin(setting.value, setting) if setting.certain else UNKNOWN
        is_sure = is_exact and option.is_plain and option.name not in keywords
        keywords[option.name] = value if is_sure else either(value, UNKNOWN)
        reader.parsed_settings[option.name] = setting.guessed(not is_sure)
    return keywords


def _setting(reader: Interpreter, option: Option) -> Setting:
    given = reader.arguments
    spelling = option.spelling()
    for flag in (*option.negations, *option.flags):
        if typed := given.flags.get(key_of(flag)):
            if option.is_switch:
                return Setting(flag in option.flags, typed.source, spelling)
            words = given.words[key_of(flag)][:1]  # any others are positional
            return convert(words, option.kind, typed.source)._replace(spelling=Spelling("flag", flag))
    source = Source("script", option.where)
    if not is_scalar(option.default):
        return Setting(None, source, spelling).guessed()
    if isinstance(option.default, str):
        return convert((option.default,), option.kind, source)._replace(spelling=spelling)
    return Setting(plain(option.default), source, spelling)
