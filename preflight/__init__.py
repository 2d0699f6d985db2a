"""Says whether a multi-GPU finetuning job can start on this machine, and how to fix it if not.

This module is the public API: `inspect()`, what it returns, and all that a plugin needs.
"""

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
from preflight.findings import Finding, Status, failed, passed, skipped, unknown, warned
from preflight.inspection import inspect
from preflight.plugins import NotApplicable, Unavailable, check, probe
from preflight.report import Report
from preflight.version import VERSION as __version__

__all__ = [
    "Command", "Deadline", "Environ", "Finding", "Gpu", "Gpus", "Host", "HostMemory", "Interfaces", "Job", "Model",
    "NotApplicable", "Options", "Port", "Processes", "PythonEnv", "Report", "Status", "Torch", "Training",
    "Unavailable", "__version__", "check", "failed", "inspect", "passed", "probe", "skipped", "unknown", "warned",
]  # fmt: skip
