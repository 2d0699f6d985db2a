"""The values that a parser gives its options and its dataclasses' fields."""

import ast
from typing import Any

from preflight.core.edits import Spelling
from preflight.facts.training import Setting, Source
from preflight.job import arguments
from preflight.job.script.flow import LibraryCall
from preflight.job.script.interpreter import Interpreter
from preflight.job.script.libraries.declared_parser import DeclaredParser, is_negatable, option_name
from preflight.job.script.values import (
    ABSENT,
    UNKNOWN,
    Class,
    LibraryObject,
    either,
    is_scalar,
    with_origin,
)

MOST_WORDS = 64  # of one flag, that are converted
SWITCH_DEFAULTS = {"store_true": False, "store_false": True}


class ParsedValues:
    """One run of a parser over the settings that it is given."""

    def __init__(self, reader: Interpreter, parser: DeclaredParser, given: dict[str, Setting], where: str) -> None:
        self.reader = reader
        self.parser = parser
        self.given = given
        self.where = where
        self.defaults: dict[str, Setting] = {}  # of the options that were not given

    def namespace(self) -> LibraryObject:
        """What argparse returns."""
        parsed: dict[Any, Any] = {}
        for option in self.parser.options:
            self._parse_option(option, parsed)
        unseen = {}
        if self.parser.incomplete:
            unseen = {name: either(setting.value, UNKNOWN) for name, setting in self.given.items()}
        return LibraryObject("argparse.Namespace()", unseen | self.parser.defaults | parsed)

    def dataclass(self, cls: Any) -> LibraryObject:
        """What HfArgumentParser returns for one class, the script's own or a library's."""
        if not isinstance(cls, Class):
            return self._library_dataclass(cls if isinstance(cls, LibraryObject) else UNKNOWN)
        instance = self._library_dataclass(cls.base) if cls.base else LibraryObject("object()")
        instance.cls = cls
        instance.attrs |= {name: self._field(cls, name) for name in cls.fields}
        return instance

    def _parse_option(self, option: LibraryCall, parsed: dict[Any, Any]) -> None:
        flag = next((flag for flag in option.args if flag.startswith("--")), option.args[0])
        name = option.get("dest")
        if not isinstance(name, str):
            name = option_name(flag)
        typed = [self.given[alias] for alias in map(option_name, option.args) if alias in self.given]
        if not flag.startswith("-"):  # a positional argument
            parsed[name] = either(self.reader.arguments.file or UNKNOWN, UNKNOWN)
        elif name == "local_rank" and self.reader.local_rank_flag is not None:
            parsed[name] = self.reader.local_rank_flag
        elif typed:
            parsed[name] = self._typed_value(option, typed[0])
        elif name not in parsed:
            parsed[name] = self._default(option, flag, name)

    def _typed_value(self, option: LibraryCall, typed: Setting) -> Any:
        action = option.get("action")
        count = option.get("nargs")
        words = self._words_after(typed)
        if action in ("store_true", "store_false") or is_negatable(option):
            return action != "store_false"
        if action == "store_const" or (count == "?" and not words):
            return option.get("const")
        if action not in (None, "store") or not words:
            return UNKNOWN
        items = [self._converted(option, word) for word in words[:MOST_WORDS]]
        if count in (None, "?"):
            return with_origin(items[0], typed)
        return items

    def _default(self, option: LibraryCall, flag: str, name: str) -> Any:
        action = option.get("action")
        if f"no_{name}" in self.given and isinstance(action, LibraryObject):
            return False
        implied = SWITCH_DEFAULTS.get(action) if isinstance(action, str) else None
        default = self.parser.defaults.get(name, option.get("default", default=implied))
        if option.get("required"):
            default = UNKNOWN
        if isinstance(default, str):
            default = self._converted(option, default)
        return self._remember_default(name, default, flag, option.where)

    def _converted(self, option: LibraryCall, word: str) -> Any:
        """A word after the option's `type` has been applied to it."""
        convert = option.get("type")
        if convert is None:
            return word
        return self.reader.call(convert, [word], {}, option.where)

    def _library_dataclass(self, cls: LibraryObject) -> LibraryObject:
        """An instance with every setting that none of the script's own classes declares."""
        own = self.parser.own_fields()
        fields = {name: default for name, default in self.parser.defaults.items() if name not in own}
        fields |= {name: with_origin(each.value, each) for name, each in self.given.items() if name not in own}
        for name in self.given:
            if name.startswith("no_") and name != "no_cuda":
                fields[name.removeprefix("no_")] = False
        fields.pop("local_rank", None)
        return LibraryObject(f"{cls.name}()", fields)

    def _field(self, cls: Class, name: str) -> Any:
        if name == "local_rank" and (self.reader.local_rank_flag is not None or cls.base):
            return self.reader.local_rank
        if name in self.given:
            return self._typed_field(self.given[name], annotation=ast.unparse(cls.fields[name]).lower())
        default = self.parser.defaults.get(name, cls.member(name))
        if f"no_{name}" in self.given:
            default = False
        if default is ABSENT:
            return UNKNOWN
        return self._remember_default(name, default, f"--{name}", self.where)

    def _typed_field(self, typed: Setting, annotation: str) -> Any:
        if typed.source.kind != "flag":
            return with_origin(typed.value, typed)
        words = self._words_after(typed)
        takes_text = "str" in annotation
        if "bool" in annotation and not takes_text:
            return arguments.truth(words[0]) if words else True
        if "list" in annotation:
            return list(words) if takes_text else UNKNOWN
        if words and takes_text:
            return with_origin(words[0], typed)
        return with_origin(typed.value, typed)

    def _words_after(self, flag: Setting) -> tuple[str, ...]:
        return self.reader.arguments.words.get(option_name(flag.source.where), ())

    def _remember_default(self, name: str, default: Any, flag: str, where: str) -> Any:
        """Note a default, and give it back with the flag that would change it."""
        value = default if is_scalar(default) else None
        self.defaults[name] = Setting(value, Source("script", where), Spelling("flag", flag))
        return with_origin(default, self.defaults[name])
