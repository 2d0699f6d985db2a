"""Joins the interpreter to what is known of libraries: records each call of one, and finds the handler for it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from preflight.facts.job import Job
from preflight.facts.training import Arguments
from preflight.job import vocabulary
from preflight.job.script.expressions import lookup
from preflight.job.script.flow import LibraryCall
from preflight.job.script.interpreter import Interpreter
from preflight.job.script.libraries import builtin, commands, models, processes, ranks, standard, trainers, unfamiliar
from preflight.job.script.libraries.parsers import Parsers
from preflight.job.script.modules import Modules
from preflight.job.script.values import (
    ABSENT,
    ATTRIBUTES,
    UNKNOWN,
    ConfigNode,
    Function,
    LibraryObject,
    Method,
    either,
    options,
    truth,
)

# Each gives the result of a call that it knows, and ABSENT for any other. The first result counts.
CALL_HANDLERS: tuple[Callable[[Interpreter, LibraryCall], Any], ...] = (
    commands.handle_call,
    trainers.handle_call,  # before `models`, for which train() only sets a mode
    models.handle_call,
    processes.handle_call,
    ranks.handle_call,
    standard.handle_call,
)
# The same for an attribute that the script has not set.
ATTRIBUTE_HANDLERS: tuple[Callable[[Interpreter, LibraryObject, str], Any], ...] = (
    ranks.handle_attribute,
    standard.handle_attribute,
    models.handle_attribute,
    trainers.handle_attribute,
)
LONGEST_NAME = 200  # a chain of attributes may have any length


class Reader(Interpreter):
    def __init__(
        self, job: Job, arguments: Arguments, modules: Modules, cwd: Path, until: float, gpus: int | None
    ) -> None:
        super().__init__(job, arguments, modules, cwd, until, gpus)
        self.parsers = Parsers(self)
        self.reassigned: set[str] = set()  # the attributes that it sets over an earlier value
        self.switches: dict[str, Any] = {}  # the options of vocabulary.SAVING_SWITCHES that it looks at
        self.sets_checkpointing: str | None = None  # where it turns that on by an attribute of a module

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, ConfigNode) and not hasattr(dict, name):
            found = self._config_entry(owner, name)
        else:
            found = super().attribute(owner, name)
        if name in vocabulary.SAVING_SWITCHES:
            self.switches[name] = found
        return found

    def store(self, owner: Any, key: Any, value: Any) -> None:
        if isinstance(owner, LibraryObject) and owner.name == ATTRIBUTES:
            owner = owner.owner
        self.assigned |= {option.name for option in options(owner) if isinstance(option, LibraryObject)}
        if isinstance(key, str) and any(_has_attribute(option, key) for option in options(owner)):
            self.reassigned.add(key)
        has_trained = self.calls_before_training is not None
        if has_trained and trainers.is_arguments(owner) and isinstance(key, str):  # training had the former value
            value = either(self.attribute(owner, key), value)
        super().store(owner, key, value)
        for option in options(owner):
            if isinstance(option, ConfigNode):
                self._doubt_references(option, str(key))

    def _config_entry(self, node: ConfigNode, name: str) -> Any:
        if name.startswith("merge_with"):
            self.doubt_config(node)
        return lookup(node, name, UNKNOWN)

    def _doubt_references(self, changed: ConfigNode, key: str) -> None:
        """OmegaConf expands a reference when it is read, so one to a key that has changed is no longer known."""
        for node in changed.family:
            for name in [name for name, text in node.references.items() if key in text]:
                if node.references.pop(name, None):
                    self.store(node, name, UNKNOWN)

    def note_attribute(self, owner: Any, name: str, value: Any, where: str) -> None:
        if name != "gradient_checkpointing" or truth(value) is False:
            return
        if not any(unfamiliar.is_settings(option) for option in options(owner)):
            self.sets_checkpointing = where

    def arguments_for(
        self, function: Function, args: list[Any], keywords: dict[Any, Any]
    ) -> tuple[list[Any], dict[Any, Any]]:
        return commands.arguments_for(self, function, args, keywords)

    def library_attribute(self, owner: LibraryObject, name: str) -> Any:
        for handle in ATTRIBUTE_HANDLERS:
            value = handle(self, owner, name)
            if value is not ABSENT:
                return value
        return LibraryObject(f"{owner.name[:LONGEST_NAME]}.{name}", owner=owner)

    def call_library(self, target: LibraryObject, args: list[Any], keywords: dict[Any, Any], where: str) -> Any:
        result = builtin.evaluate(self, target, args, keywords)
        if result is not ABSENT:
            return result
        call = self._record(target, args, keywords, where)
        unfamiliar.expose_arguments(self, call)
        result = self._handle(call)
        if result is not ABSENT:
            call.result = result
            return result
        for argument in (*args, *keywords.values()):  # a library may call the functions that it is given
            if isinstance(argument, Function | Method):
                self.call_back(argument)
        return call.result

    def _record(self, target: LibraryObject, args: list[Any], keywords: dict[Any, Any], where: str) -> LibraryCall:
        """Add a call to the list, with an object that stands for its result."""
        # The constructor of a base class counts as a call of that class.
        owner = target.owner
        is_constructor = target.short_name == "__init__" and isinstance(owner, LibraryObject)
        if is_constructor and owner.name.endswith("()"):  # as in super().__init__()
            result = owner
            target = LibraryObject(owner.name.removesuffix("()"))
        elif is_constructor and args and isinstance(args[0], LibraryObject) and args[0].cls:  # Base.__init__(self)
            result, *args = args
            target = owner
        else:
            result = LibraryObject(f"{target.name}()", owner=target.owner)
        call = LibraryCall(target, args, keywords, where, self.reach)
        result.attrs |= keywords
        if call.name[:1].isupper() or call.name == "from_pretrained":
            result.is_instance = True
        call.result = result
        self.calls.append(call)
        return call

    def _handle(self, call: LibraryCall) -> Any:
        result = self.parsers.handle_call(call)  # it keeps state, and must see every call that gets hold of a parser
        for handle in CALL_HANDLERS:
            if result is ABSENT:
                result = handle(self, call)
        return result


def _has_attribute(owner: Any, name: str) -> bool:
    """Whether an object has a value of this name already. The Trainer's arguments have a default for each."""
    if not isinstance(owner, LibraryObject):
        return False
    in_its_class = owner.cls is not None and owner.cls.member(name) is not ABSENT
    return name in owner.attrs or in_its_class or trainers.is_arguments(owner)
