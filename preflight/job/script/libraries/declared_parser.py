"""What a script tells one parser: its options, their defaults and its dataclasses."""

from typing import Any

from preflight.job.script.flow import LibraryCall
from preflight.job.script.values import (
    MORE,
    Class,
    is_scalar,
    short_name,
)

HARMLESS_METHODS = ("error", "print_help", "print_usage", "format_help", "exit")
CHANGE_THE_SYNTAX = {MORE, "prefix_chars", "fromfile_prefix_chars", "argument_default"}


class DeclaredParser:
    def __init__(self, constructor: LibraryCall) -> None:
        self.constructor = constructor
        self.options: list[LibraryCall] = []  # the calls of add_argument
        self.defaults: dict[Any, Any] = {}  # from set_defaults
        self.dataclasses = _dataclasses(constructor)
        is_subclass = constructor.result.cls is not None
        # Whether it may have options that we didn't see.
        self.incomplete = is_subclass or not CHANGE_THE_SYNTAX.isdisjoint(constructor.keywords)

    def inherit(self, parent: "DeclaredParser | None") -> None:
        """Take the options of one of its `parents`; None stands for one that was not seen."""
        if parent:
            self.options += parent.options
        if parent is None or parent.incomplete:
            self.incomplete = True

    def declare(self, call: LibraryCall) -> None:
        """Take note of a call of one of its methods."""
        has_flags = bool(call.args) and all(isinstance(flag, str) for flag in call.args)
        if call.name == "add_argument" and has_flags:
            self.options.append(call)
            count = call.get("nargs")
            if not is_scalar(count) or count == "...":  # argparse.REMAINDER
                self.incomplete = True
        elif call.name == "set_defaults":
            self.defaults |= call.keywords
        elif call.name not in HARMLESS_METHODS:
            self.incomplete = True

    def flags(self) -> set[str]:
        """Those of add_argument, as in "--lr"."""
        flags = set()
        for option in self.options:
            flags |= {flag for flag in option.args if flag.startswith("-")}
        return flags

    def own_classes(self) -> list[Class]:
        """The dataclasses that the script defines."""
        return [cls for cls in self.dataclasses if isinstance(cls, Class)]

    def own_fields(self) -> set[str]:
        return {name for cls in self.own_classes() for name in cls.fields}


def option_name(flag: str) -> str:
    """From "--like-this" to "like_this"."""
    return flag.lstrip("-").replace("-", "_")


def is_negatable(option: LibraryCall) -> bool:
    """Whether argparse adds a --no- form of this option."""
    return short_name(option.get("action")) == "BooleanOptionalAction"


def _dataclasses(constructor: LibraryCall) -> list[Any]:
    given = constructor.get("dataclass_types", 0)
    if constructor.library == "argparse" or given is None:
        return []
    if isinstance(given, list | tuple):
        return list(given)
    return [given]
