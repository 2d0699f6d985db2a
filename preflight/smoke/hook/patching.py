"""Changes a library's functions once the job has imported it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import events

_waiting: dict[str, list[Callable[[Any], None]]] = {}


@contextlib.contextmanager
def guarded(doing: str) -> Iterator[None]:
    """Keep an error of ours from the job, and record it."""
    try:
        yield
    except Exception:
        events.record("hook-error", doing=doing, traceback=traceback.format_exc())


def after_import(name: str, patch: Callable[[Any], None]) -> None:
    """Call `patch(module)` as soon as that module has run, before whoever imports it goes on.

    Name the module that defines a thing (`transformers.trainer`), not a lazy package that offers it.
    """
    if name in sys.modules:
        with guarded(f"patching {name}"):
            patch(sys.modules[name])
        return
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    _waiting.setdefault(name, []).append(patch)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `wrapper(original, ...)`, if this release of the library has that name.

    The owner is a module, a class or an object. For a method or class method, `original` is the plain function, and
    `self` or `cls` is the next argument. The signature stays, since libraries inspect it.
    """
    found = inspect.getattr_static(owner, name, None)
    if found is None:
        return
    is_decorated = inspect.isclass(owner) and isinstance(found, (classmethod, staticmethod))
    original = found.__func__ if is_decorated else getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, type(found)(wrapped) if is_decorated else wrapped)


class _Finder:
    """Finds a module as Python would have, and arranges for its patches to follow its code."""

    def __init__(self) -> None:
        self.finding: set[str] = set()  # another library's finder may ask all the others too

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting or name in self.finding:
            return None
        self.finding.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self.finding.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self.loader
        self.loader.exec_module(module)
        for patch in _waiting.pop(name, []):
            with guarded(f"patching {name}"):
                patch(sys.modules.get(name, module))
