"""Where the reader is in the script: how sure it is to get there, on which ranks, and what it has seen so far."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from preflight.job.script.values import (
    ABSENT,
    MORE,
    UNKNOWN,
    LibraryObject,
    Ranked,
    either,
    on_rank,
    options,
    ranked,
    truth,
)

STEP_LIMIT = 100_000
Exit = Literal["return", "raise"] | None  # how a block ends; `break` and `continue` count as "return"
Writes = dict[tuple[int, Any], tuple[dict[Any, Any], Any]]


class LimitReached(Exception):
    """The limit of steps or time."""


class Guard(NamedTuple):
    """A condition that only some ranks pass."""

    where: str
    first: bool  # whether rank 0 is among them


class Reach(NamedTuple):
    certain: bool = True
    guard: Guard | None = None
    contexts: tuple[Any, ...] = ()  # of the `with` statements around


class LibraryCall:
    """A call of something that is not the script's own."""

    def __init__(
        self, target: LibraryObject, args: list[Any], keywords: dict[Any, Any], where: str, reach: Reach
    ) -> None:
        self.target, self.args, self.keywords, self.where, self.reach = target, args, keywords, where, reach
        self.library, self.name = target.library, target.short_name
        self.result: Any = UNKNOWN
        self.exposed: list[Any] = []  # what it may change, where we don't know what it does

    def get(self, names: str | tuple[str, ...], position: int | None = None, default: Any = None) -> Any:
        """The argument under one of these names, or at this position."""
        if isinstance(names, str):
            names = (names,)
        for name in names:
            if name in self.keywords:
                return self.keywords[name]
        if position is not None and MORE in self.args[: position + 1]:
            return UNKNOWN
        if position is not None and position < len(self.args):
            return self.args[position]
        return either(default, UNKNOWN) if MORE in self.keywords else default

    def possible_arguments(self) -> list[Any]:
        """All that may be an argument, or an item of one."""
        given = [*self.args, *self.keywords.values()]
        items = [item for each in given if isinstance(each, list | tuple) for item in each]
        items += [item for each in given if isinstance(each, dict) for item in each.values()]
        return [option for each in (*given, *items) for option in options(each)]


class Flow:
    def __init__(self, until: float) -> None:
        self.reach = Reach()
        self.calls: list[LibraryCall] = []
        self.early_returns = 0  # counts `return`, `break` and `continue` in the function that is being read
        self._until = until
        self._steps = 0
        self._undo: Writes | None = None
        self._optional: set[int] = set()  # the tables where a key that one branch sets may be missed after the other

    def step(self) -> None:
        self._steps += 1
        if self._steps > STEP_LIMIT or (self._steps % 256 == 0 and time.monotonic() > self._until):
            raise LimitReached

    def write(self, table: dict[Any, Any], key: Any, value: Any, optional: bool = True) -> None:
        if self._undo is not None:
            self._undo.setdefault((id(table), key), (table, table.get(key, ABSENT)))
        (self._optional.add if optional else self._optional.discard)(id(table))
        table[key] = value

    def mark_unknown(self, table: dict[Any, Any]) -> None:
        """Something that we can't follow may have changed any entry."""
        for key, value in list(table.items()):
            self.write(table, key, either(value, UNKNOWN))
        self.write(table, MORE, UNKNOWN)

    @contextlib.contextmanager
    def within(self, **changes: Any) -> Iterator[None]:
        before, self.reach = self.reach, self.reach._replace(**changes)
        try:
            yield
        finally:
            self.reach = before

    @contextlib.contextmanager
    def permanently(self) -> Iterator[None]:
        """What is written here stays, whichever branch it happens in: a module is read only once."""
        before, self._undo = self._undo, None
        with self.within():
            yield
        self._undo = before

    def maybe(self, run: Callable[[], Any]) -> None:
        """Follow code that may or may not run, and that we come back from."""

        def attempt() -> Exit:
            returns = self.early_returns
            run()
            self.early_returns = returns
            return None

        self.branch(UNKNOWN, "", attempt, lambda: None)

    def branch(self, test: Any, where: str, then: Callable[[], Exit], otherwise: Callable[[], Exit]) -> Exit:
        """Follow the side that the test chooses, or both, and then join what they assigned."""
        if (known := truth(test)) is not None:
            ending = then() if known else otherwise()
            if ending == "raise":  # we may have misjudged it, and what comes next is worth knowing
                self.reach = self.reach._replace(certain=False)
            return None if ending == "raise" else ending
        truths = truth(on_rank(test, 0)), truth(on_rank(test, 1))
        outer = self.reach
        sides = [
            self._side(run, _reach_of_side(outer, truths, side, where))
            for run, side in ((then, True), (otherwise, False))
        ]
        self._join([writes for ending, writes, _ in sides if ending is None] or [sides[0][1]], test)
        endings = [ending for ending, _, _ in sides]
        if all(endings):
            return "return" if "return" in endings else "raise"
        if "return" in endings:
            self.reach = _reach_of_side(outer, truths, endings[0] is None, where)
        if any(ending is None and left for ending, _, left in sides):
            self.reach = self.reach._replace(certain=False)
        return None

    def _side(self, run: Callable[[], Exit], reach: Reach) -> tuple[Exit, Writes, bool]:
        """How it ends, what it assigned (undone again), and whether it may have returned midway."""
        before, outer, returns = self._undo, self.reach, self.early_returns
        undo: Writes = {}
        self._undo, self.reach = undo, reach
        ending = run()
        self._undo, self.reach = before, outer
        writes: Writes = {}
        for (identity, key), (table, old) in undo.items():
            writes[identity, key] = table, table.pop(key, ABSENT) if old is ABSENT else table.get(key, ABSENT)
            if old is not ABSENT:
                table[key] = old
        return ending, writes, self.early_returns > returns

    def _join(self, sides: list[Writes], test: Any) -> None:
        for (identity, key), (table, _) in {place: write for side in sides for place, write in side.items()}.items():
            values = [side[identity, key][1] if (identity, key) in side else table.get(key, ABSENT) for side in sides]
            optional = identity in self._optional
            values = values if optional else [value for value in values if value is not ABSENT] or [UNKNOWN]
            self.write(table, key, choose(test, *values) if len(values) == 2 else values[0], optional)


def choose(test: Any, if_true: Any, if_false: Any) -> Any:
    """The value of `if_true if test else if_false`."""
    if isinstance(test, Ranked):
        return ranked(*(choose(on_rank(test, r), on_rank(if_true, r), on_rank(if_false, r)) for r in (0, 1)))
    known = truth(test)
    return either(if_true, if_false) if known is None else if_true if known else if_false


def _reach_of_side(reach: Reach, truths: tuple[bool | None, bool | None], side: bool, where: str) -> Reach:
    """The reach of one side of a test, from its truth on rank 0 and on another rank."""
    barred = [value is (not side) for value in truths]
    guard = reach.guard or (Guard(where, first=barred[1]) if any(barred) else None)
    return reach._replace(certain=reach.certain and side in truths and any(barred), guard=guard)
