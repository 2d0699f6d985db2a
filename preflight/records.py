"""`dataclass`, without its cost at start-up.

The standard decorator compiles six methods for each frozen class, over a millisecond each time, and a run loads some
eighty such classes. This one makes real dataclasses, but they all share the methods below.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

__all__ = ["dataclass"]


def _init(self: Any, /, *positional: Any, **named: Any) -> None:
    cls, fields = type(self), self.__dataclass_fields__
    given = dict(zip(cls.__match_args__, positional, strict=False), **named)
    if len(given) < len(positional) + len(named) or not given.keys() <= fields.keys():
        raise TypeError(f"{cls.__name__}() takes {', '.join(fields)}; got {len(positional)} values and {[*named]}")
    for name, field in fields.items():
        value = given.get(name, field.default)
        if value is dataclasses.MISSING:
            if field.default_factory is dataclasses.MISSING:
                raise TypeError(f"{cls.__name__}() needs {name}")
            value = field.default_factory()
        self.__dict__[name] = value


def _values(self: Any) -> tuple[Any, ...]:
    return tuple(map(self.__dict__.get, self.__dataclass_fields__))


def _eq(self: Any, other: Any) -> Any:
    return _values(self) == _values(other) if type(other) is type(self) else NotImplemented


def _repr(self: Any) -> str:
    shown = (f"{field.name}={getattr(self, field.name)!r}" for field in dataclasses.fields(self) if field.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _refuse(self: Any, name: str, value: object = None) -> None:
    raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")


def _dataclass(*, frozen: bool, kw_only: bool = False) -> Callable[[type], type]:
    assert frozen, "for a mutable class, use the standard decorator"

    def decorate(cls: type) -> type:
        cls.__doc__ = cls.__doc__ or cls.__name__  # else one is made from the signature, slowly
        dataclasses.dataclass(init=False, repr=False, eq=False, kw_only=kw_only)(cls)
        for name, method in _METHODS.items():
            if name not in vars(cls):
                setattr(cls, name, method)
        cls.__dataclass_params__.frozen = True  # type: ignore[attr-defined]
        return cls

    return decorate


_METHODS = {
    "__init__": _init,
    "__eq__": _eq,
    "__hash__": lambda self: hash(_values(self)),
    "__repr__": _repr,
    "__setattr__": _refuse,
    "__delattr__": _refuse,
}

if TYPE_CHECKING:
    from dataclasses import dataclass
else:
    dataclass = _dataclass
