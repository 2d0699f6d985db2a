"""Where the reader is in the script: how sure it is to get there, on which ranks, and what it has seen so far."""

import ast
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from preflight.job.script.values import (
    ABSENT,
    MORE,
    UNKNOWN,
    Either,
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
Writes = dict[tuple[int, Any], tuple[dict[Any, Any], Any]]  # (id of a table, key) -> (the table, a value)


class LimitReached(Exception):
    """The limit of steps or time."""


class Guard(NamedTuple):
    """A condition that only some ranks pass."""

    where: str
    first: bool  # whether rank 0 is among them


class Reach(NamedTuple):
    """How a line is reached."""

    certain: bool = True  # on some rank at least
    guard: Guard | None = None
    contexts: tuple[Any, ...] = ()  # of the `with` statements around


class BranchResult(NamedTuple):
    """What one side of a condition did."""

    ending: Exit
    writes: Writes  # what it assigned, which has been undone again
    may_have_returned: bool  # midway


class LibraryCall:
    """A call of something that is not the script's own."""

    def __init__(
        self, target: LibraryObject, args: list[Any], keywords: dict[Any, Any], where: str, reach: Reach
    ) -> None:
        self.target = target
        self.args = args
        self.keywords = keywords
        self.where = where
        self.reach = reach
        self.library = target.library
        self.name = "__call__" if target.is_instance else target.short_name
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

    def as_certain(self) -> "LibraryCall":
        """A copy that counts as surely reached."""
        call = LibraryCall(self.target, self.args, self.keywords, self.where, self.reach._replace(certain=True))
        call.result = self.result
        return call

    def possible_arguments(self) -> list[Any]:
        """All that may be an argument, or an item of one."""
        given = [*self.args, *self.keywords.values()]
        items = list(given)
        for argument in given:
            if isinstance(argument, list | tuple):
                items += argument
            elif isinstance(argument, dict):
                items += argument.values()
        return list(options(Either(items)))


class Flow:
    """Conditions. Every assignment goes through `write`, so that one side's can be undone before the other runs."""

    def __init__(self, until: float) -> None:
        self.reach = Reach()
        self.calls: list[LibraryCall] = []
        self.keyword_nodes: dict[str, list[ast.keyword]] = {}  # of the first call on each line that has any
        self.early_returns = 0  # counts `return`, `break` and `continue` in the function that is being read
        self._until = until
        self._steps = 0
        self._undo: Writes | None = None
        self._optional: set[int] = set()  # the tables where a key that one branch sets may be missed after the other

    def step(self) -> None:
        """Count a step, and raise `LimitReached` after too many or too long."""
        self._steps += 1
        out_of_time = self._steps % 256 == 0 and time.monotonic() > self._until
        if self._steps > STEP_LIMIT or out_of_time:
            raise LimitReached

    def write(self, table: dict[Any, Any], key: Any, value: Any, optional: bool = True) -> None:
        """Set an entry. In an `optional` table, a key that only one side of a condition sets may be absent after."""
        if self._undo is not None:
            self._undo.setdefault((id(table), key), (table, table.get(key, ABSENT)))
        if optional:
            self._optional.add(id(table))
        else:
            self._optional.discard(id(table))
        table[key] = value

    def mark_unknown(self, table: dict[Any, Any]) -> None:
        """Make every entry uncertain, since code that we can't follow may have changed any."""
        for key, value in list(table.items()):
            self.write(table, key, either(value, UNKNOWN))
        self.write(table, MORE, UNKNOWN)

    @contextlib.contextmanager
    def within(self, **changes: Any) -> Iterator[None]:
        """Change fields of `reach` for the length of a block."""
        before, self.reach = self.reach, self.reach._replace(**changes)
        try:
            yield
        finally:
            self.reach = before

    @contextlib.contextmanager
    def permanently(self) -> Iterator[None]:
        """Keep what is written in this block, whichever branch it happens in: a module is read only once."""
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
        known = truth(test)
        if known is None:
            return self._follow_both(test, where, then, otherwise)
        ending = then() if known else otherwise()
        if ending == "raise":  # we may have misjudged it, and what comes next is worth knowing
            self.lose_certainty()
            return None
        return ending

    def lose_certainty(self) -> None:
        """Note that the lines from here on may not be reached."""
        self.reach = self.reach._replace(certain=False)

    def _follow_both(self, test: Any, where: str, then: Callable[[], Exit], otherwise: Callable[[], Exit]) -> Exit:
        reach_if_true = _reach_of_side(self.reach, test, True, where)
        reach_if_false = _reach_of_side(self.reach, test, False, where)
        if_true = self._try_side(then, reach_if_true)
        if_false = self._try_side(otherwise, reach_if_false)
        going_on = [side for side in (if_true, if_false) if side.ending is None]
        self._join([side.writes for side in going_on or [if_true]], test)
        some_return = "return" in (if_true.ending, if_false.ending)
        if not going_on:
            return "return" if some_return else "raise"
        if some_return:  # what follows belongs to the other side
            self.reach = reach_if_true if if_true.ending is None else reach_if_false
        if any(side.may_have_returned for side in going_on):
            self.lose_certainty()
        return None

    def _try_side(self, run: Callable[[], Exit], reach: Reach) -> BranchResult:
        """Run one side of a condition, and undo what it assigned."""
        outer_undo = self._undo
        outer_reach = self.reach
        returns_before = self.early_returns
        undo: Writes = {}
        self._undo = undo
        self.reach = reach
        ending = run()
        self._undo = outer_undo
        self.reach = outer_reach
        writes: Writes = {}
        for (identity, key), (table, old) in undo.items():
            writes[identity, key] = table, table.get(key, ABSENT)
            if old is ABSENT:
                table.pop(key, None)
            else:
                table[key] = old
        return BranchResult(ending, writes, may_have_returned=self.early_returns > returns_before)

    def _join(self, sides: list[Writes], test: Any) -> None:
        """Give each entry that a side assigned the values that it may have after the condition."""
        written: Writes = {}
        for side in sides:
            written |= side
        for place, (table, _) in written.items():
            identity, key = place
            unchanged = table, table.get(key, ABSENT)
            values = [side.get(place, unchanged)[1] for side in sides]
            optional = identity in self._optional
            if not optional:
                values = [value for value in values if value is not ABSENT] or [UNKNOWN]
            merged = choose(test, *values) if len(values) == 2 else values[0]
            self.write(table, key, merged, optional)


def choose(test: Any, if_true: Any, if_false: Any) -> Any:
    """The value of `if_true if test else if_false`."""
    if isinstance(test, Ranked):
        first = choose(on_rank(test, 0), on_rank(if_true, 0), on_rank(if_false, 0))
        other = choose(on_rank(test, 1), on_rank(if_true, 1), on_rank(if_false, 1))
        return ranked(first, other)
    known = truth(test)
    if known is None:
        return either(if_true, if_false)
    return if_true if known else if_false


def _reach_of_side(reach: Reach, test: Any, side: bool, where: str) -> Reach:
    """How the code is reached that runs where `test` equals `side`."""
    on_first = truth(on_rank(test, 0))
    on_other = truth(on_rank(test, 1))
    other_is_barred = on_other is (not side)
    some_rank_is_barred = other_is_barred or on_first is (not side)
    if not some_rank_is_barred:
        return reach._replace(certain=False)
    some_rank_enters = side in (on_first, on_other)
    guard = reach.guard or Guard(where, first=other_is_barred)
    return reach._replace(certain=reach.certain and some_rank_enters, guard=guard)
