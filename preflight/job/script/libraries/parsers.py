"""Follows argparse, HfArgumentParser and TrlParser from their making to the call that parses the job's flags."""

from typing import Any

from preflight.facts.declarations import Handover
from preflight.facts.training import Setting
from preflight.job import vocabulary
from preflight.job.arguments import file_settings
from preflight.job.script.flow import LibraryCall
from preflight.job.script.interpreter import Interpreter
from preflight.job.script.libraries.accepted_flags import parser_handover, strict_parser
from preflight.job.script.libraries.declared_parser import DeclaredParser, option_name
from preflight.job.script.libraries.parsed_values import ParsedValues
from preflight.job.script.values import (
    ABSENT,
    MORE,
    UNKNOWN,
    Class,
    LibraryObject,
    is_constant,
    same,
)

PARSER_CLASSES = ("argparse.ArgumentParser", "transformers.HfArgumentParser", "trl.TrlParser")
LIBRARY_NAMES = {*vocabulary.TRAINER_DEFAULTS, *vocabulary.TRL_MODEL_DEFAULTS, "optim", "output_dir", "fsdp_config"}


class Parsers:
    """All the parsers of one script."""

    def __init__(self, reader: Interpreter) -> None:
        self.reader = reader
        self.defaults: dict[str, Setting] = {}  # of the options that were not given
        self.handovers: list[Handover] = []
        self._parsers: dict[LibraryObject, DeclaredParser] = {}
        self._parsed: list[tuple[LibraryObject, dict[Any, Any]]] = []  # each result, and what it held at first

    def changed(self) -> frozenset[str]:
        """The options that may no longer hold what the command line gave them."""
        names = set()
        for result, at_first in self._parsed:
            for name, value in at_first.items():
                if isinstance(name, str) and not same(value, result.attrs.get(name)):
                    names.add(name)
        return frozenset(names)

    def handle_call(self, call: LibraryCall) -> Any:
        """The call's result, or ABSENT where it has nothing to do with a parser."""
        if f"{call.library}.{call.name}" in PARSER_CLASSES and "()" not in call.target.name:
            self._create(call)
            return call.result
        parser = self._parser_of(call.target.owner)
        if parser is None:
            return self._hand_to_library(call)
        if call.name.startswith("parse_"):
            return self._parse(parser, call)
        if call.name in ("add_argument_group", "add_mutually_exclusive_group"):
            return call.target.owner
        parser.declare(call)
        return call.result

    def _parser_of(self, value: Any) -> DeclaredParser | None:
        return self._parsers.get(value) if isinstance(value, LibraryObject) else None

    def _create(self, call: LibraryCall) -> None:
        parser = self._parsers[call.result] = DeclaredParser(call)
        parents = call.get("parents") or []
        if not isinstance(parents, list):
            parents = [UNKNOWN]
        for parent in parents:
            parser.inherit(self._parser_of(parent))

    def _hand_to_library(self, call: LibraryCall) -> Any:
        """A library that gets a parser may add options of its own, and usually gives the parser back."""
        given = call.possible_arguments()
        for argument in (*given, *call.exposed):
            if isinstance(argument, LibraryObject):
                for holder in (argument, argument.owner):  # or a method, as in partial(parser.add_argument)
                    if parser := self._parser_of(holder):
                        parser.incomplete = True
        if call.library == "builtins":
            return ABSENT
        return next((argument for argument in given if self._parser_of(argument)), ABSENT)

    def _parse(self, parser: DeclaredParser, call: LibraryCall) -> Any:
        given = self._settings_for(call)
        input_is_known = self._input_is_known(call, given)
        parsed = ParsedValues(self.reader, parser, _expand_prefixes(given, parser), call.where)
        namespace = parsed.namespace()
        instances = [parsed.dataclass(cls) for cls in parser.dataclasses]
        self.defaults |= parsed.defaults
        self.reader.declared |= parser.own_fields() | set(namespace.attrs)

        may_differ = not input_is_known or MORE in parser.defaults or call.get("namespace") is not None
        may_differ |= _runs_own_action(parser, given)
        may_differ |= not call.name.endswith("_file") and self._may_have_added_flags()
        for result in (namespace, *instances):
            result.is_instance = result.parsed = True
            self._parsed.append((result, dict(result.attrs)))
            if may_differ:
                self.reader.mark_unknown(result.attrs)
            self.reader.call_post_init(result, call.where)

        if input_is_known and self.reader.current_argv == self.reader.argv:
            strict = strict_parser(parser, call, self.reader.modules)
            if strict:
                self.reader.strict_parsers.append(strict)
            if not may_differ and not call.name.startswith("parse_known"):
                handover = parser_handover(parser, call, given, self.reader.modules)
                if handover:
                    self.handovers.append(handover)

        if call.name.startswith("parse_known"):
            return namespace, UNKNOWN
        if call.name == "parse_args" and not instances:
            return namespace
        results = list(instances)
        if parser.flags() and not call.name.endswith(("_file", "_dict")):
            results.append(namespace)
        if call.get("return_remaining_strings") not in (None, False):
            results.append(MORE)
        return tuple(results)

    def _may_have_added_flags(self) -> bool:
        """Whether the script may have put words into sys.argv that the command lacks."""
        argv = self.reader.current_argv
        return not isinstance(argv, list) or any(word not in self.reader.argv for word in argv)

    def _settings_for(self, call: LibraryCall) -> dict[str, Setting]:
        """What a method parses: the flags, the config file, or both."""
        arguments = self.reader.arguments
        from_file = call.name.endswith("_file")
        flags = {} if from_file else dict(arguments.flags)
        if from_file or (call.name == "parse_args_and_config" and "config" in flags):
            self.reader.opens_config |= call.reach.certain
            return file_settings(arguments) | flags
        return flags

    def _input_is_known(self, call: LibraryCall, given: dict[str, Setting]) -> bool:
        """Whether the call parses the job's own command line or file, and we could read that."""
        arguments = self.reader.arguments
        source = call.get(("args", "json_file", "yaml_file"), 0)
        if call.name.endswith("_file"):
            return source == arguments.file and arguments.document is not None
        is_command_line = source is None or (is_constant(source) and source == self.reader.current_argv[1:])
        if not is_command_line or call.name == "parse_dict":
            return False
        may_open_config = "config" in given and call.name not in ("parse_args", "parse_args_into_dataclasses")
        return not may_open_config or arguments.document is not None


def _runs_own_action(parser: DeclaredParser, given: dict[str, Setting]) -> bool:
    """Whether a flag that is given has an Action of the script's, which may set any option."""
    with_own_action = [option for option in parser.options if isinstance(option.get("action"), Class)]
    return any(option_name(flag) in given for option in with_own_action for flag in option.args)


def _expand_prefixes(given: dict[str, Setting], parser: DeclaredParser) -> dict[str, Setting]:
    """Give abbreviated flags their full names: argparse takes any prefix that fits one option alone."""
    declared = parser.own_fields() | {option_name(flag) for flag in parser.flags()}
    if parser.dataclasses:
        declared |= LIBRARY_NAMES
    expanded = {}
    for name, setting in given.items():
        if name not in declared and setting.source.kind == "flag":
            matches = [option for option in declared if option.startswith(name)]
            if len(matches) == 1:
                name = matches[0]
        expanded[name] = setting
    return expanded
