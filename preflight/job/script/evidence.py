"""Turns the arguments of the calls that the reader saw into settings, each with its source."""

from collections.abc import Callable
from typing import Any

from preflight.core.edits import Spelling
from preflight.facts.training import Setting, Source
from preflight.job import vocabulary
from preflight.job.script import values
from preflight.job.script.flow import LibraryCall
from preflight.job.script.libraries.trainers import is_arguments
from preflight.job.script.reader import Reader
from preflight.job.script.values import options

Read = Callable[[Any], Any] | None


class ScriptEvidence:
    """The calls that the reader recorded, and the settings that have been drawn from them so far."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.calls = reader.calls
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

    def is_probably_off(self, wanted: tuple[str, ...]) -> bool:
        """Whether the script looks at one of these switches, whose value was not seen and is not on by default."""
        read = {name: value for name, value in self.reader.switches.items() if name in wanted}
        if all(values.truth(value) is not None for value in read.values()):
            return False
        candidates = list(read.values())
        for cls in self.reader.classes:
            candidates += [cls.members[name] for name in read if name in cls.members]
        return not any(values.is_scalar(option) and option for option in options(values.Either(candidates)))

    def is_likely(self, call: LibraryCall, field: str) -> bool:
        """Whether the call is reached, taking a switch for this field as off where its value was not seen."""
        return call.reach.certain or not self.is_probably_off(vocabulary.NAMES[field].names)

    def take(
        self, field: str, call: LibraryCall, value: Any, read: Read = None, sure: bool = True, key: str = ""
    ) -> None:
        """Record a field of `Training` from a call's argument; as a guess unless `sure`."""
        self.values[field] = setting(value, call, read, key).guessed(not sure)

    def doubt(self, field: str) -> None:
        """Make a guess of a field that was recorded."""
        self.values[field] = self.values[field].guessed()


def setting(value: Any, call: LibraryCall, read: Read = None, key: str = "") -> Setting:
    """Make a setting of a call's argument.

    One constant is certain where its call is. Of several, the first that is set is a guess. `read` converts the value,
    and `key` is the keyword under which the call takes it, for the fix.
    """
    possible = options(value)
    known = [option for option in possible if values.is_constant(option)]
    chosen = next((option for option in known if option is not None), None)

    source = Source("script", call.where)
    spelling = Spelling("keyword", key, call.where) if key else None
    if isinstance(chosen, values.FlagText | values.FlagNumber):
        source = chosen.origin.source
        spelling = chosen.origin.spelling

    result = values.plain(chosen)
    if read and chosen is not None:
        result = read(result)
    is_one_constant = len(known) == len(possible) == 1
    was_refused = chosen is not None and result is None
    sure = call.reach.certain and is_one_constant and not was_refused
    return Setting(result, source, spelling).guessed(not sure)


def _is_trainer(call: LibraryCall) -> bool:
    if not call.name.endswith("Trainer"):
        return False
    return call.library in ("transformers", "trl") or any(map(is_arguments, options(call.get("args", 1))))
