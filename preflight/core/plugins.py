"""The decorators that make probes and checks, and how a probe says that it has no fact."""

import itertools
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

from preflight.core.findings import Finding

P = ParamSpec("P")
Fact = TypeVar("Fact")
MOST_FINDINGS = 1000  # of one check, so that an endless one ends


class Unavailable(Exception):
    """A probe can't have its fact, so the checks that need it are `unknown`."""

    def __init__(self, reason: str, fix: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.fix = fix  # the flag that would settle it, as in "pass --model"


class NotApplicable(Unavailable):
    """The fact has no meaning here, so the checks that need it are skipped."""


class Need(NamedTuple):
    """One parameter of a probe or a check."""

    name: str
    fact: type
    optional: bool


def needs_of(function: Callable[..., Any]) -> tuple[Need, ...]:
    """Read which facts a function needs from the types of its parameters."""
    return _needs_by_hints(function, typing.get_type_hints(function))


def _needs_by_hints(function: Callable[..., Any], hints: dict[str, Any]) -> tuple[Need, ...]:
    code = function.__code__
    needs = []
    for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        if name not in hints:
            raise TypeError(f"parameter {name} of {function.__name__} needs a fact as its type")
        needs.append(_need(name, hints[name]))
    return tuple(needs)


def _need(name: str, hint: Any) -> Need:
    if typing.get_origin(hint) not in (types.UnionType, typing.Union):
        return Need(name, hint, optional=False)
    members = typing.get_args(hint)
    facts = [member for member in members if member is not types.NoneType]
    return Need(name, facts[0], optional=types.NoneType in members)


class Probe(Generic[P, Fact]):
    """A function that reads one fact, named by its return type."""

    def __init__(self, function: Callable[P, Fact], portable: bool, essential: bool) -> None:
        self.function = function
        self.portable = portable
        self.essential = essential
        hints = typing.get_type_hints(function)
        self.needs = _needs_by_hints(function, hints)
        self.facts_needed = {need.fact for need in self.needs}
        self.fact: type = hints["return"]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Fact:
        return self.function(*args, **kwargs)


class Check(Generic[P]):
    """A function that turns facts into findings. Several may share one id."""

    def __init__(self, function: Callable[P, Iterable[Finding]], id: str, needs: tuple[Need, ...] = ()) -> None:
        self.function = function
        self.id = id
        self.needs = needs or needs_of(function)  # they are given for a function that takes its facts as **keywords
        self.facts_needed = {need.fact for need in self.needs}
        self.description = (function.__doc__ or "").strip().partition("\n")[0]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> list[Finding]:
        return list(itertools.islice(self.function(*args, **kwargs) or (), MOST_FINDINGS))


@overload
def probe(function: Callable[P, Fact], /) -> Probe[P, Fact]: ...
@overload
def probe(*, portable: bool = False, essential: bool = False) -> Callable[[Callable[P, Fact]], Probe[P, Fact]]: ...
def probe(
    function: Callable[P, Fact] | None = None, /, *, portable: bool = False, essential: bool = False
) -> Probe[P, Fact] | Callable[[Callable[P, Fact]], Probe[P, Fact]]:
    """Make a probe. Its parameters are the facts that it needs.

    `portable`: the fact is about the job, not this machine, so it is read even when the job runs elsewhere.
    `essential`: a parameter typed `Fact | None` is None only when the probe raises `NotApplicable`. Any other
    trouble makes the asker unknown, so that a job which we failed to read is never taken for a spot check.
    """
    if function is not None:
        return Probe(function, portable, essential)
    return lambda function: Probe(function, portable, essential)


def check(id: str) -> Callable[[Callable[P, Iterable[Finding]]], Check[P]]:
    """Make a check. Its parameters are the facts that it needs; one typed `Fact | None` is optional."""
    return lambda function: Check(function, id)
