"""Finds the probes and the checks: ours, and those of installed plugins."""

import importlib
import pkgutil
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from preflight.core.plugins import Check, Probe
from preflight.entry_points import entry_points

GROUP = "preflight.checks"
_left_out: dict[str, str] = {}


@dataclass
class Catalog:
    probes: dict[type, Probe[..., Any]] = field(default_factory=dict)
    checks: list[Check[...]] = field(default_factory=list)
    broken: dict[str, str] = field(default_factory=dict)  # plugins that didn't load, and why

    @property
    def ids(self) -> list[str]:
        return list(dict.fromkeys([*(check.id for check in self.checks), *self.broken]))

    def add(self, thing: object) -> None:
        """Take a probe, a check, or all those of a module."""
        if isinstance(thing, Probe):
            self.probes.setdefault(thing.fact, thing)
        elif isinstance(thing, Check) and thing not in self.checks:
            self.checks.append(thing)
        elif isinstance(thing, ModuleType):
            for value in list(vars(thing).values()):
                if isinstance(value, Probe | Check):
                    self.add(value)

    def load(self, name: str, target: str) -> None:
        """Take an entry point's target: "module", "module:function", or a package with all its public modules."""
        module_name, _, attribute = target.partition(":")
        self.broken[name] = "did not load in time"
        try:
            module = importlib.import_module(module_name.strip())
            self.add(getattr(module, attribute.strip()) if attribute else module)
        except (Exception, SystemExit) as error:
            self.broken[name] = f"{module_name} did not load: {type(error).__name__}: {error}"
            return
        del self.broken[name]
        for child in () if attribute else _public_modules(module):
            self.load(child.replace("_", "-"), f"{module.__name__}.{child}")


def _public_modules(package: ModuleType) -> Iterator[str]:
    for module in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not module.name.startswith("_"):
            yield module.name


def leave_plugins_out(reason: str) -> bool:
    """From now on, load only our own checks. Returns whether there are others."""
    _left_out.update({name: reason for name in entry_points(GROUP) if name != "builtin"})
    return bool(_left_out)


def discover(patience: float = 3.0, catalog: Catalog | None = None) -> Catalog:
    """Load everything. Other people's plugins load in threads, so that one that hangs can be left behind."""
    catalog = catalog or Catalog()
    catalog.load("probes", "preflight.probes")
    loading = []
    for name, target in sorted(entry_points(GROUP).items()):
        if name == "builtin":
            catalog.load(name, target)
        elif name in _left_out:
            catalog.broken[name] = _left_out[name]
        else:
            own = Catalog(broken={name: "did not load in time"})
            loading.append((own, threading.Thread(target=own.load, args=(name, target), daemon=True)))
    for _, thread in loading:
        thread.start()
    until = time.monotonic() + patience
    for own, thread in loading:
        thread.join(max(until - time.monotonic(), 0))
        for thing in (*list(own.probes.values()), *list(own.checks)):
            catalog.add(thing)
        catalog.broken |= own.broken
    return catalog
