"""What argparse, HfArgumentParser, TrlParser and Fire would make of the job's flags."""

import ast
from typing import Any

from preflight.core.edits import Spelling
from preflight.facts.script import Parser
from preflight.facts.training import Arguments, Setting, Source
from preflight.job import vocabulary
from preflight.job.arguments import file_settings, truth
from preflight.job.script import values
from preflight.job.script.flow import Call
from preflight.job.script.imports import Imports
from preflight.job.script.values import ABSENT, MORE, UNKNOWN, Class, Function, Thing, either, fold, tagged

MAKERS = ("argparse.ArgumentParser", "transformers.HfArgumentParser", "trl.TrlParser")
HYPHENS_SINCE = (4, 46)  # HfArgumentParser takes --like-this too [transformers hf_argparser.py, 4.45.2 and 4.46.0]
LIBRARY_NAMES = {*vocabulary.TRAINER_DEFAULTS, *vocabulary.TRL_MODEL_DEFAULTS, "optim", "output_dir", "fsdp_config"}
HARMLESS_METHODS = ("add_argument", "set_defaults", "error", "print_help", "print_usage", "format_help", "exit")


class Declared:
    """One parser."""

    def __init__(self, made: Call) -> None:
        self.made = made
        self.options: list[Call] = []
        self.defaults: dict[Any, Any] = {}
        self.open = False  # it may have options that we didn't see
        types = made.get("dataclass_types", 0) if made.library != "argparse" else None
        self.types = list(types) if isinstance(types, list | tuple) else [] if types is None else [types]


class Parsers:
    def __init__(self, reader: Imports, arguments: Arguments, local_rank: Any, argv: list[Any]) -> None:
        """`local_rank` is the value of the flag that the launcher adds, if it adds one."""
        self.reader, self.arguments, self.local_rank = reader, arguments, local_rank
        self._argv = argv  # as launched
        self.declared: set[str] = set()
        self.defaults: dict[str, Setting] = {}  # of the options that were not given
        self.strict: list[Parser] = []
        self.opens_config = False
        self._parsers: dict[Thing, Declared] = {}
        self._parsed: list[tuple[Thing, dict[Any, Any]]] = []  # each result, and what it held at first

    def changed(self) -> frozenset[str]:
        """The options that may no longer hold what the command line gave them."""
        return frozenset(
            name
            for result, first in self._parsed
            for name, value in first.items()
            if isinstance(name, str) and not values.same(value, result.attrs.get(name))
        )

    def handle(self, call: Call) -> Any:
        """The call's result, or ABSENT where it is not a parser's."""
        if f"{call.library}.{call.name}" in MAKERS and "()" not in call.target.name:
            made = self._parsers[call.result] = Declared(call)
            parents = call.get("parents") or []
            for parent in parents if isinstance(parents, list) else [UNKNOWN]:
                known = self._parsers.get(parent) if isinstance(parent, Thing) else None
                made.options += known.options if known else []
                made.open |= not known or known.open
            made.open |= bool({MORE, "prefix_chars", "fromfile_prefix_chars", "argument_default"} & set(call.keywords))
            made.open |= call.result.cls is not None
            return call.result
        if isinstance(owner := call.target.owner, Thing) and owner in self._parsers:
            return self._method(self._parsers[owner], call)
        for argument in (*call.handed(), *call.exposed):  # a library may add options of its own
            if isinstance(argument, Thing):
                self._open(argument)
                self._open(argument.owner)  # through a method, as in partial(parser.add_argument)
        if call.library != "builtins":
            for argument in call.handed():
                if isinstance(argument, Thing) and argument in self._parsers:
                    return argument
        return self._fire(call) if call.target.name == "fire.Fire" else ABSENT

    def _open(self, thing: Any) -> None:
        if isinstance(thing, Thing) and thing in self._parsers:
            self._parsers[thing].open = True

    def _method(self, parser: Declared, call: Call) -> Any:
        if call.name.startswith("parse_"):
            return self._parse(parser, call)
        if call.name in ("add_argument_group", "add_mutually_exclusive_group"):
            return call.target.owner
        named = bool(call.args) and all(isinstance(flag, str) for flag in call.args)
        if call.name == "add_argument" and named:
            parser.options.append(call)
            parser.open |= not values.scalar(call.get("nargs")) or call.get("nargs") == "..."  # REMAINDER
        elif call.name == "set_defaults":
            parser.defaults |= call.keywords
        else:
            parser.open |= call.name == "add_argument" or call.name not in HARMLESS_METHODS
        return call.result

    def _parse(self, parser: Declared, call: Call) -> Any:
        from_file = call.name.endswith("_file")
        given = {} if from_file else dict(self.arguments.flags)
        if from_file or (call.name == "parse_args_and_config" and "config" in given):
            self.opens_config |= call.reach.certain
            given = file_settings(self.arguments) | given
        source = call.get("args json_file yaml_file", 0)
        usual = source == self.arguments.file if from_file else source is None or self._is_argv(source)
        unread = (from_file or "config" in given) and call.name != "parse_args" and self.arguments.document is None
        unsure = not usual or call.name == "parse_dict" or (unread and call.name != "parse_args_into_dataclasses")
        own = {name for cls in parser.types if isinstance(cls, Class) for name in cls.fields}
        flags = {flag for option in parser.options for flag in option.args if flag.startswith("-")}
        given = _expanded(given, own | {_name(flag) for flag in flags} | (LIBRARY_NAMES if parser.types else set()))
        space = Thing("argparse.Namespace()", self._options(parser, given))
        results = [self._dataclass(cls, given, own, call.where) for cls in parser.types]
        self.declared |= own | set(space.attrs)
        for result in (space, *results):
            result.made = result.parsed = True
            self._parsed.append((result, dict(result.attrs)))
            if unsure or MORE in parser.defaults or call.get("namespace") is not None:
                self.reader.blur(result.attrs)
            if result.cls and isinstance(result.cls.member("__post_init__"), Function):
                self.reader.call(self.reader.attribute(result, "__post_init__"), [], {}, call.where)
        argv_kept = self.reader.library("sys").attrs["argv"] == self._argv
        patched = bool({"error", "exit"} & parser.made.result.attrs.keys())
        if argv_kept and not (unsure or from_file or parser.open or patched):
            self._note_strict(parser, call, flags, own)
        if call.name.startswith("parse_known"):
            return space, UNKNOWN
        return space if call.name == "parse_args" and not results else (*results, *[space][: bool(flags)], MORE)

    def _is_argv(self, source: Any) -> bool:
        return values.constant(source) and source == self.reader.library("sys").attrs["argv"][1:]

    def _note_strict(self, parser: Declared, call: Call, flags: set[str], own: set[str]) -> None:
        lenient = call.get("return_remaining_strings") is not None or call.get("fail_with_unknown_args") is not None
        lenient |= call.get("args_filename") is not None or call.get("args_file_flag") is not None
        if lenient or call.name not in ("parse_args", "parse_args_into_dataclasses", "parse_args_and_config"):
            return
        libraries = [base for cls in parser.types if (base := cls.base if isinstance(cls, Class) else cls) is not None]
        if any(isinstance(cls, Class) and len(cls.foreign) > 1 for cls in parser.types):
            return
        if not all(isinstance(base, Thing) and base.library in ("transformers", "trl") for base in libraries):
            return
        modules = self.reader.modules
        fields = [modules.trainer_fields(base.last) if base.library == "transformers" else () for base in libraries]
        names = own.union(*fields, ["local_rank"] * any(map(is_arguments, libraries)) if not all(fields) else ())
        for cls in parser.types:  # a field may be declared under an `if`
            if isinstance(cls, Class):
                names |= {name for name, member in cls.members.items() if not isinstance(member, Function)}
        names |= {f"no_{name}" for name in names}
        flags = flags | {f"--{name}" for name in names} | {"-h", "--help"}
        if (modules.version("transformers") or HYPHENS_SINCE) >= HYPHENS_SINCE:
            flags |= {"--" + name.replace("_", "-") for name in names}
        negatable = [o for o in parser.options if getattr(o.get("action"), "last", "") == "BooleanOptionalAction"]
        flags |= {"--no-" + flag[2:] for option in negatable for flag in option.args}
        exact = parser.made.get("allow_abbrev") is False
        partial = not all(fields) or call.name == "parse_args_and_config"
        partial |= bool(parser.types) and any(b"aliases" in source for source in modules.sources)
        self.strict.append(
            Parser(frozenset(flags), call.where, call.reach.certain, not exact, partial, bool(parser.types))
        )

    def _options(self, parser: Declared, given: dict[str, Setting]) -> dict[Any, Any]:
        space: dict[Any, Any] = {}
        for option in parser.options:
            flag = next((flag for flag in option.args if flag.startswith("--")), option.args[0])
            name = option.get("dest") if isinstance(option.get("dest"), str) else _name(flag)
            typed = next((given[_name(each)] for each in option.args if _name(each) in given), None)
            if not flag.startswith("-"):
                space[name] = either(self.arguments.file, UNKNOWN) if self.arguments.file else UNKNOWN
            elif name == "local_rank" and self.local_rank is not None:
                space[name] = self.local_rank
            elif typed:
                space[name] = self._given(option, typed)
            elif name not in space:
                space[name] = self._default(option, flag, name, parser, given)
        unseen = {name: either(each.value, UNKNOWN) for name, each in given.items()} if parser.open else {}
        return unseen | parser.defaults | space

    def _default(self, option: Call, flag: str, name: str, parser: Declared, given: dict[str, Setting]) -> Any:
        action = option.get("action")
        if f"no_{name}" in given and isinstance(action, Thing):
            return False
        switches = {"store_true": False, "store_false": True}
        default = option.get("default", None, switches.get(action) if isinstance(action, str) else None)
        default = UNKNOWN if option.get("required") else parser.defaults.get(name, default)
        if isinstance(default, str) and option.get("type") is not None:
            default = self.reader.call(option.get("type"), [default], {}, option.where)
        return self._kept(name, default, flag, option.where)

    def _kept(self, name: str, default: Any, flag: str, where: str) -> Any:
        origin = Setting(default if values.scalar(default) else None, Source("script", where), Spelling("flag", flag))
        self.defaults[name] = origin
        return tagged(default, origin)

    def _given(self, option: Call, typed: Setting) -> Any:
        action, count = option.get("action"), option.get("nargs")
        words = self.arguments.words.get(_name(typed.source.where), ())
        if action in ("store_true", "store_false") or getattr(action, "last", "") == "BooleanOptionalAction":
            return action != "store_false"
        if action == "store_const" or (count == "?" and not words):
            return option.get("const")
        if action not in (None, "store") or not words:
            return UNKNOWN
        kind = option.get("type")
        items = [word if kind is None else self.reader.call(kind, [word], {}, option.where) for word in words[:64]]
        return tagged(items[0], typed) if count in (None, "?") else items

    def _dataclass(self, cls: Any, given: dict[str, Setting], own: set[str], where: str) -> Thing:
        base = cls.base if isinstance(cls, Class) else cls if isinstance(cls, Thing) else UNKNOWN
        made = Thing(f"{base.name if base else 'object'}()")
        if base:
            made.attrs = {name: tagged(each.value, each) for name, each in given.items() if name not in own}
            made.attrs |= {name[3:]: False for name in given if name.startswith("no_") and name != "no_cuda"}
            made.attrs.pop("local_rank", None)
        if isinstance(cls, Class):
            made.cls = cls
            made.attrs |= {name: self._field(cls, name, given, where) for name in cls.fields}
        return made

    def _field(self, cls: Class, name: str, given: dict[str, Setting], where: str) -> Any:
        if name == "local_rank" and (self.local_rank is not None or cls.base):
            return self.reader.library_attribute(UNKNOWN, "LOCAL_RANK")
        if name not in given:
            default = False if f"no_{name}" in given else cls.member(name)
            return UNKNOWN if default is ABSENT else self._kept(name, default, f"--{name}", where)
        typed, kind = given[name], ast.unparse(cls.fields[name]).lower()
        words = self.arguments.words.get(_name(typed.source.where), ()) if typed.source.kind == "flag" else None
        if words is None:
            return tagged(typed.value, typed)
        if "bool" in kind and "str" not in kind:
            return truth(words[0]) if words else True
        if "list" in kind:
            return list(words) if "str" in kind else UNKNOWN
        return tagged(words[0] if words and "str" in kind else typed.value, typed)

    def _fire(self, call: Call) -> Any:
        function = call.get("component", 0)
        if not isinstance(function, Function):
            return ABSENT
        flags = {name: tagged(each.value, each) for name, each in self.arguments.flags.items()}
        self.declared |= {arg.arg for arg in function.node.args.args}
        lists = {name: fold(_listed, value) for name, value in flags.items() if str(value).startswith("[")}
        return self.reader.call(function, [], flags | lists, call.where)


def is_arguments(thing: Any) -> bool:
    """Whether it is TrainingArguments, or one of TRL's configs built on it."""
    if not isinstance(thing, Thing):
        return False
    if thing.library == "trl" and thing.last.endswith("Config"):
        return thing.last not in ("ModelConfig", "DatasetMixtureConfig")
    return thing.last.endswith("TrainingArguments")


def _expanded(given: dict[str, Setting], declared: set[str]) -> dict[str, Setting]:
    """argparse takes any prefix that fits one option alone."""
    full = {}
    for name, each in given.items():
        fits = [] if name in declared else [option for option in declared if option.startswith(name)]
        full[fits[0] if len(fits) == 1 and each.source.kind == "flag" else name] = each
    return full


def _name(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _listed(text: str) -> list[str]:
    return [item.strip(" '\"") for item in text.strip("[]").split(",")]
