"""Turns the arguments of the calls that the reader saw into settings, each with its source."""

from collections.abc import Callable
from typing import Any

from preflight.core.edits import Spelling
from preflight.facts.training import Setting, Source
from preflight.job.script import values
from preflight.job.script.flow import LibraryCall
from preflight.job.script.libraries.trainers import is_arguments
from preflight.job.script.reader import Reader
from preflight.job.script.values import options

Read = Callable[[Any], Any] | None


class ScriptEvidence:
    def __init__(self, reader: Reader) -> None:
        self.reader, self.calls = reader, reader.calls
        self.trainers = [call for call in self.calls if _is_trainer(call)]
        self.trainer = max(self.trainers, key=lambda call: call.reach.certain, default=None)
        self.values: dict[str, Setting] = {}  # this and the next four are as in `Script`
        self.arguments: dict[str, Setting] = {}
        self.complete = False
        self.spelling: Spelling | None = None
        self.model_changer: str | None = None

    def named(self, *names: str) -> list[LibraryCall]:
        """The calls of any of these functions, methods or classes."""
        return [call for call in self.calls if call.name in names]

    def is_probably_off(self, names: str) -> bool:
        """Whether the script looks at one of these switches, whose value was not seen and is not on by default."""
        read = {name: value for name, value in self.reader.switches.items() if name in names.split()}
        defaults = [cls.members[name] for cls in self.reader.classes for name in read if name in cls.members]
        known = [
            option for value in (*read.values(), *defaults) for option in options(value) if values.is_scalar(option)
        ]
        return any(values.truth(value) is None for value in read.values()) and not any(known)

    def take(
        self, field: str, call: LibraryCall, value: Any, read: Read = None, sure: bool = True, key: str = ""
    ) -> None:
        self.values[field] = setting(value, call, read, key).guessed(not sure)


def setting(value: Any, call: LibraryCall, read: Read = None, key: str = "") -> Setting:
    """One constant is certain where its call is. Of several, the first that is set is a guess.

    `key` is the keyword under which the call takes it, for the fix.
    """
    known = [option for option in options(value) if values.is_constant(option)]
    chosen = next((option for option in known if option is not None), None)
    origin = getattr(chosen, "origin", None)
    source = origin.source if origin else Source("script", call.where)
    spelling = origin.spelling if origin else Spelling("keyword", key, call.where) if key else None
    result = values.plain(chosen) if chosen is None or read is None else read(values.plain(chosen))
    sure = call.reach.certain and len(known) == len(options(value)) == 1 and (result is None) == (chosen is None)
    return Setting(result, source, spelling).guessed(not sure)


def _is_trainer(call: LibraryCall) -> bool:
    if not call.name.endswith("Trainer"):
        return False
    return call.library in ("transformers", "trl") or any(map(is_arguments, options(call.get("args", 1))))
