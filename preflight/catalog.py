"""Finds the probes and the checks: ours, and those of installed plugins."""

import importlib
import pkgutil
import threading
import time
from collections.abc import Container, Iterator
from types import ModuleType
from typing import Any

from preflight.core.plugins import Check, Probe
from preflight.system.installed import entry_points

GROUP = "preflight.checks"
BUILTIN = "builtin"  # the name of our own entry point
LATE = "did not load in time"
# Few runs need these, so they load when a fact is missed.
RARE_PROBES = ("peers", "rehearsal", "transport")

_left_out: dict[str, str] = {}


class Catalog:
    """The probes and checks of one inspection."""

    def __init__(self) -> None:
        self.probes: dict[type, Probe[..., Any]] = {}
        self.checks: list[Check[...]] = []
        self.broken: dict[str, str] = {}  # plugins that didn't load, and why
        self.unloaded: list[str] = []  # ids of our checks that this run has no use for
        self.deferred: list[str] = []  # modules of probes that are not loaded yet

    @property
    def ids(self) -> list[str]:
        loaded = [check.id for check in self.checks]
        return list(dict.fromkeys([*loaded, *self.unloaded, *self.broken]))

    def probe_of(self, fact: type) -> Probe[..., Any] | None:
        """Find the probe that gives a fact, among the deferred ones too."""
        while fact not in self.probes and self.deferred:
            module = self.deferred.pop(0)
            self.load(module.rpartition(".")[2], module)
        return self.probes.get(fact)

    def facts_behind(self, check: Check[...]) -> set[type]:
        """Collect the facts that a check needs, itself or through probes."""
        facts: set[type] = set()
        needs = list(check.needs)
        while needs:
            fact = needs.pop().fact
            if fact in facts:
                continue
            facts.add(fact)
            if probe := self.probe_of(fact):
                needs += probe.needs
        return facts

    def add(self, member: object) -> None:
        """Take a probe, a check, or all those of a module."""
        if isinstance(member, Probe):
            self.probes.setdefault(member.fact, member)
        elif isinstance(member, Check) and member not in self.checks:
            self.checks.append(member)
        elif isinstance(member, ModuleType):
            for value in list(vars(member).values()):
                if isinstance(value, (Probe, Check)):
                    self.add(value)

    def load(self, name: str, target: str, without: Container[str] = ()) -> list[str]:
        """Take an entry point's target: "module", "module:function", or a package with its public modules.

        Returns the names of the package's modules that `without` left out.
        """
        module_name, _, attribute = target.partition(":")
        self.broken[name] = LATE
        try:
            module = importlib.import_module(module_name)
            self.add(getattr(module, attribute) if attribute else module)
        except (Exception, SystemExit) as error:
            self.broken[name] = f"{module_name} did not load: {type(error).__name__}: {error}"
            return []
        del self.broken[name]
        if attribute:
            return []

        left_out = []
        for child in _public_modules(module):
            child_name = child.replace("_", "-")
            if child_name in without:
                left_out.append(child_name)
            else:
                self.load(child_name, f"{module.__name__}.{child}")
        return left_out


def _public_modules(package: ModuleType) -> Iterator[str]:
    for module in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not module.name.startswith("_"):
            yield module.name


def leave_plugins_out(reason: str) -> bool:
    """From now on, load only our own checks. Returns whether there are others."""
    for name in entry_points(GROUP):
        if name != BUILTIN:
            _left_out[name] = reason
    return bool(_left_out)


def discover(timeout: float = 3.0, catalog: Catalog | None = None, without: Container[str] = ()) -> Catalog:
    """Load the probes and the checks, but for our own checks whose ids are in `without`."""
    catalog = catalog or Catalog()
    rare = catalog.load("probes", "preflight.probes", without=RARE_PROBES)
    catalog.deferred += [f"preflight.probes.{name}" for name in rare]
    plugins = {}
    for name, target in sorted(entry_points(GROUP).items()):
        if name == BUILTIN:
            catalog.unloaded += catalog.load(name, target, without)
        elif name in _left_out:
            catalog.broken[name] = _left_out[name]
        else:
            plugins[name] = target
    _load_plugins(plugins, catalog, timeout)
    return catalog


def _load_plugins(plugins: dict[str, str], catalog: Catalog, timeout: float) -> None:
    """Load each in a thread and a catalog of its own, so that one that hangs can be left behind."""
    until = time.monotonic() + timeout
    loading = []
    for name, target in plugins.items():
        own = Catalog()
        own.broken[name] = LATE
        thread = threading.Thread(target=own.load, args=(name, target), daemon=True)
        thread.start()
        loading.append((own, thread))
    for own, thread in loading:
        thread.join(max(until - time.monotonic(), 0))
        for member in [*own.probes.values(), *own.checks]:
            catalog.add(member)
        catalog.broken |= own.broken
