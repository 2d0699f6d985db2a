"""Says whether a multi-GPU finetuning job can start on this machine, and how to fix it if not.

This module is the public API: `inspect()`, what it returns, and all that a plugin needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

from preflight.version import VERSION as __version__

if TYPE_CHECKING:
    from preflight.core.findings import Finding, Status, failed, passed, skipped, unknown, warned
    from preflight.core.plugins import NotApplicable, Unavailable, check, probe
    from preflight.facts.command import Command
    from preflight.facts.gpus import Gpu, Gpus
    from preflight.facts.host import Host, HostMemory
    from preflight.facts.job import Job
    from preflight.facts.model import Model
    from preflight.facts.network import Interfaces, Port
    from preflight.facts.processes import Processes
    from preflight.facts.python import PythonEnv, Torch
    from preflight.facts.request import Deadline, Environ, Options
    from preflight.facts.training import Training
    from preflight.inspection import inspect
    from preflight.report import Report

__all__ = [
    "Command", "Deadline", "Environ", "Finding", "Gpu", "Gpus", "Host", "HostMemory", "Interfaces", "Job", "Model",
    "NotApplicable", "Options", "Port", "Processes", "PythonEnv", "Report", "Status", "Torch", "Training",
    "Unavailable", "__version__", "check", "failed", "inspect", "passed", "probe", "skipped", "unknown", "warned",
]  # fmt: skip
# The modules that hold the API, the quickest to load first.
_HOMES = (
    "core.findings",
    "core.plugins",
    "facts.command",
    "facts.gpus",
    "facts.host",
    "facts.job",
    "facts.model",
    "facts.network",
    "facts.processes",
    "facts.python",
    "facts.request",
    "facts.training",
    "report",
    "inspection",
)


def __getattr__(name: str) -> Any:
    """Load a name of the API on its first use, so that the command line can start without it."""
    if name in __all__:
        for home in _HOMES:
            module = importlib.import_module(f"preflight.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'preflight' has no attribute {name!r}")
