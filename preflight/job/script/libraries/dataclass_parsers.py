"""Parsers that fill a dataclass or a function from nested flags: draccus, pyrallis, tyro and simple-parsing."""

from typing import Any, NamedTuple

from preflight.core.edits import OPPOSITES, Spelling
from preflight.facts.script import Parser
from preflight.facts.training import Setting, Source
from preflight.job import arguments
from preflight.job.hydra import tree
from preflight.job.script.flow import LibraryCall
from preflight.job.script.interpreter import Interpreter
from preflight.job.script.libraries.fields import Kind, field_kind, kind_of
from preflight.job.script.values import (
    ABSENT,
    MORE,
    UNKNOWN,
    Class,
    Function,
    LibraryObject,
    either,
    is_constant,
    is_scalar,
    plain,
    with_origin,
)

DEEPEST = 6
CONVERTERS = {"int": int, "float": float, "str": str, "bool": arguments.truth, "literal": arguments.number_or_text}


class Syntax(NamedTuple):
    """How one library makes flags of fields."""

    hyphens: bool = False  # it writes --max-length, and takes --max_length too
    flat: bool = False  # a nested field goes by its own name, unless another has it too
    negation: str = ""  # what stands before a switch's name to turn it off
    bare_switches: bool = False  # a switch takes no value
    reads_file: bool = False  # --config_path names a file of values
    rebuilds: bool = False  # a nested dataclass of which anything is given starts from its class's defaults
    plain_keywords: tuple[str, ...] = ()  # those of its call that leave the flags as they are


DRACCUS = Syntax(reads_file=True, rebuilds=True, plain_keywords=("config_class",))
SYNTAXES = {
    "draccus": DRACCUS,
    "pyrallis": DRACCUS,
    "tyro": Syntax(hyphens=True, negation="no_", bare_switches=True, plain_keywords=("description", "prog", "default")),
    "simple_parsing": Syntax(flat=True, negation="no", plain_keywords=("config_class", "default", "description")),
}
PARSE_CALLS = ("draccus.parse", "pyrallis.parse", "tyro.cli", "simple_parsing.parse")


def handle_call(reader: Interpreter, call: LibraryCall) -> Any:
    if call.target.name in PARSE_CALLS:
        target = call.get(("config_class", "f"), 0)
        if isinstance(target, Class) and target.fields:
            return _parse_class(reader, call, target)
        if isinstance(target, Function) and call.library == "tyro":
            return _call_function(reader, call, target)
    elif call.name in ("parse_args", "parse_known_args") and call.target.owner is not None:
        return _parse_added(reader, call)
    return ABSENT


def wrapped_config(reader: Interpreter, decorator: LibraryCall, function: Function) -> Any:
    """What @draccus.wrap() passes: the dataclass that the first parameter is annotated with."""
    parameters = function.node.args.args
    cls = kind_of(reader, parameters[0].annotation, function.scope).cls if parameters else None
    return _parse_class(reader, decorator, cls) if cls else UNKNOWN


def _parse_class(reader: Interpreter, call: LibraryCall, cls: Class) -> Any:
    filler = Filler(reader, call)
    instance = filler.instance(cls, "", call.get("default", default=ABSENT))
    filler.declare_flags()
    return instance


def _call_function(reader: Interpreter, call: LibraryCall, function: Function) -> Any:
    filler = Filler(reader, call)
    keywords = {}
    for parameter in (*function.node.args.args, *function.node.args.kwonlyargs):
        kind = kind_of(reader, parameter.annotation, function.scope)
        keywords[parameter.arg] = filler.field(parameter.arg, kind, function.defaults.get(parameter.arg, ABSENT))
    declared = function.node.args
    if not (declared.posonlyargs or declared.vararg or declared.kwarg):
        filler.declare_flags()
    return reader.call(function, [], {**keywords, MORE: UNKNOWN}, call.where)


def _parse_added(reader: Interpreter, call: LibraryCall) -> Any:
    """The namespace of simple-parsing's ArgumentParser, which holds each dataclass under its `dest`."""
    parser = call.target.owner
    constructor = next((each for each in reader.calls if each.result is parser), None)
    if constructor is None or call.args or call.keywords:
        return ABSENT
    filler = Filler(reader, constructor)
    namespace = LibraryObject("argparse.Namespace()", {MORE: UNKNOWN})
    for each in reader.calls:
        cls, name = each.get("dataclass", 0), each.get("dest", 1)
        is_added = each.target.owner is parser and each.name == "add_arguments"
        if is_added and isinstance(cls, Class) and isinstance(name, str):
            filler.is_exact &= "prefix" not in each.keywords
            namespace.attrs[name] = filler.instance(cls, f"{name}.", each.get("default", default=ABSENT))
    return namespace if call.name == "parse_args" else (namespace, UNKNOWN)


class Filler:
    """One run of such a parser."""

    def __init__(self, reader: Interpreter, call: LibraryCall) -> None:
        self.reader = reader
        self.call = call
        self.syntax = SYNTAXES[call.library]
        self.flags = {"-h", "--help"}
        self.all_flags_seen = not self.syntax.flat  # that one's prefixes and aliases are not worked out
        has_plain_call = len(call.args) <= 1 and set(call.keywords) <= set(self.syntax.plain_keywords)
        # Whether the values come from the job's own line, in the usual way.
        self.is_exact = has_plain_call and reader.current_argv == reader.argv
        self.in_file: dict[str, Setting] = {}
        if self.syntax.reads_file:
            self.flags.add("--config_path")
            self._read_file()

    def _read_file(self) -> None:
        given = self.reader.arguments
        if "config_path" not in given.flags:
            return
        if given.document is None or given.file != given.flags["config_path"].value:
            self.is_exact = False
            return
        self.reader.opens_config |= self.call.reach.certain
        self.in_file = tree.flatten(tree.build(dict(given.document), Source("file", str(given.file))))

    def instance(self, cls: Class, prefix: str, default: Any) -> LibraryObject:
        """Fill one dataclass. `default` is an instance whose values replace the class's own."""
        instance = LibraryObject(f"{cls.base.name if cls.base else 'object'}()")
        instance.cls = cls
        instance.is_instance = instance.parsed = True
        if cls.library_bases:  # they may bring fields, or choose a subclass by `--name.type`
            self.all_flags_seen = False
            instance.attrs[MORE] = UNKNOWN
        for name in cls.fields:
            value = cls.member(name)
            if isinstance(default, LibraryObject) and default is not ABSENT:
                value = default.attrs.get(name, UNKNOWN)
            instance.attrs[name] = self.field(prefix + name, field_kind(self.reader, cls, name), value)
        if not self.is_exact or self._typed(f"{prefix}type") or f"{prefix}type" in self.in_file:
            self.reader.mark_unknown(instance.attrs)
        self.reader.call_post_init(instance, self.call.where)
        return instance

    def field(self, key: str, kind: Kind, default: Any) -> Any:
        """The value of the field with this dotted key."""
        self._accept(key)
        if kind.cls and not kind.optional and key.count(".") < DEEPEST:
            if self._typed(key):  # a file of its own
                self.is_exact = False
            if self.syntax.rebuilds and self._is_mentioned(f"{key}."):
                default = ABSENT
            return self.instance(kind.cls, f"{key}.", default)
        if key == "local_rank" and self.reader.local_rank_flag is not None:
            return self.reader.local_rank_flag
        if self._may_be_abbreviated(key):
            return UNKNOWN
        spelling = self._spelling(key, kind, default)
        if kind.name not in (*CONVERTERS, "sequence"):
            self.all_flags_seen = False
            return self._unread_field(key, default)
        setting = self._given(key, kind, spelling)
        if setting is None:
            if not is_scalar(default):
                return UNKNOWN if default is ABSENT else default
            setting = Setting(plain(default), Source("script", self.call.where), spelling)
        self.reader.parsed_settings[key] = setting.guessed(not self.is_exact)
        return with_origin(setting.value, setting) if setting.certain else UNKNOWN

    def _unread_field(self, key: str, default: Any) -> Any:
        """A field of a type that we don't convert keeps its default, unless anything is said of it."""
        if typed := self._typed(key):
            return either(with_origin(typed.value, typed), UNKNOWN)
        if default is ABSENT or not is_constant(default) or self._is_mentioned(key):
            return UNKNOWN
        return default

    def _may_be_abbreviated(self, key: str) -> bool:
        """Whether a flag that names no field begins this key, as argparse allows."""
        for typed in self.reader.arguments.flags:
            if key.startswith(typed) and key != typed and not self._classes_with(typed.rpartition(".")[2]):
                return True
        return False

    def _classes_with(self, name: str) -> int:
        return sum(name in cls.fields for cls in self.reader.classes)

    def _is_mentioned(self, start: str) -> bool:
        return any(key.startswith(start) for key in (*self.reader.arguments.flags, *self.in_file))

    def _typed(self, key: str) -> Setting | None:
        """The flag for a key. simple-parsing takes the shortest end of the key that no other field has."""
        parts = key.split(".")
        starts = range(len(parts)) if self.syntax.flat else (0,)
        flags = self.reader.arguments.flags
        return next((flags[name] for start in starts if (name := ".".join(parts[start:])) in flags), None)

    def _negated(self, key: str) -> str:
        section, dot, name = key.rpartition(".")
        return f"{section}{dot}{self.syntax.negation}{name}"

    def _given(self, key: str, kind: Kind, spelling: Spelling) -> Setting | None:
        """What the command line or the file says of a field."""
        negated = self._typed(self._negated(key))
        if negated and self.syntax.negation and kind.name == "bool":
            return Setting(False, negated.source, spelling)
        typed = self._typed(key)
        if typed is None:
            in_file = self.in_file.get(key)
            return in_file._replace(spelling=spelling) if in_file else None
        if spelling.form == "flag":
            spelling = Spelling("flag", typed.source.where)
        words = self.reader.arguments.words[arguments.key_of(typed.source.where)]
        return convert(words, kind, typed.source)._replace(spelling=spelling)

    def _spelling(self, key: str, kind: Kind, default: Any) -> Spelling:
        is_switch = self.syntax.bare_switches and kind == Kind("bool") and default is not ABSENT
        if not is_switch:
            return Spelling("flag", self._flag(key))
        if default is True:
            return Spelling("switch", self._flag(self._negated(key)), words=OPPOSITES)
        return Spelling("switch", self._flag(key))

    def _flag(self, key: str) -> str:
        if self.syntax.flat:
            parts = key.split(".")
            key = parts[-1] if self._classes_with(parts[-1]) <= 1 else ".".join(parts[-2:])
        if self.syntax.hyphens:
            key = key.replace("_", "-")
        return f"--{key}"

    def _accept(self, key: str) -> None:
        self.flags |= {self._flag(key), self._flag(self._negated(key))}

    def declare_flags(self) -> None:
        """Tell `launch` which flags the parser takes, if all of them were seen."""
        renames = self.reader.modules.mention(b"tyro.conf", b"import conf", b"alias", b"register_subclass")
        if not self.all_flags_seen or not self.is_exact or renames:
            return
        flags = set(self.flags)
        if self.syntax.hyphens:
            typed = [each.source.where for each in self.reader.arguments.flags.values()] + ["--local_rank"]
            flags |= {flag for flag in typed if flag.replace("_", "-") in flags}
        self.reader.strict_parsers.append(Parser(frozenset(flags), self.call.where, self.call.reach.certain))


def convert(words: tuple[str, ...], kind: Kind, source: Source) -> Setting:
    """The value of a flag's words, for a field of this kind. A guess of None where it is not known."""
    unseen = Setting(None, source).guessed()
    if kind.name == "bool" and not words:
        return Setting(True, source)
    if kind.name not in CONVERTERS or len(words) != 1:
        return unseen
    if kind.optional and words[0] in ("None", "null"):
        return unseen
    try:
        value = CONVERTERS[kind.name](words[0])  # type: ignore[operator]
    except ValueError:
        return unseen
    if value is None:
        return unseen
    return Setting(value, source)
