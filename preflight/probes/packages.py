"""What the training packages require of each other, from their metadata."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from preflight.core.plugins import probe
from preflight.core.text import KiB
from preflight.facts.packages import Requirements, Unmet
from preflight.facts.python import PythonEnv
from preflight.knowledge.versions import satisfies
from preflight.system.files import read_kernel

OWNERS = ("transformers", "accelerate", "peft", "trl", "deepspeed", "datasets", "bitsandbytes", "torchvision")
TARGETS = (*OWNERS, "torch", "tokenizers", "huggingface-hub", "safetensors", "numpy", "pydantic", "pyarrow")
# transformers checks these against its own table when it is imported [dependency_versions_check.py].
ENFORCED = ("tokenizers", "huggingface-hub", "safetensors", "numpy", "accelerate")
ON_PATH = ("deepspeed", "peft", "bitsandbytes", "flash_attn", "liger_kernel", "accelerate", "wandb", "tensorboard")


@probe
def requirements(python: PythonEnv) -> Requirements:
    unmet: list[Unmet] = []
    for owner in OWNERS:
        unmet += _unmet(owner, python)
    present = set(python.packages)
    for module in ON_PATH:
        name = module.replace("_", "-")
        if name not in present and any(os.path.isfile(path / module / "__init__.py") for path in python.paths):
            present.add(name)
    return Requirements(unmet=tuple(unmet), present=frozenset(present))


def _unmet(owner: str, python: PythonEnv) -> Iterator[Unmet]:
    package = python.packages.get(owner)
    if package is None or package.metadata is None:
        return
    enforced = []
    if owner == "transformers":
        enforced = _enforced_by_transformers(package.metadata.parent)
    for line in dict.fromkeys(enforced or _declared(package.metadata)):
        parts = re.fullmatch(r"([\w.-]+)(?:\[.*\])? *\(?([^()]*)\)? *", line)
        if parts is None:
            continue
        name = re.sub(r"[-_.]+", "-", parts[1]).lower()
        if name not in TARGETS:
            continue
        wanted = parts[2].replace(" ", "")
        installed = python.packages.get(name)
        if installed is None:
            yield Unmet(owner, name, wanted, None, bool(enforced))
        elif not satisfies(installed.version, wanted):
            yield Unmet(owner, name, wanted, installed.version, bool(enforced))


def _declared(metadata: Path) -> list[str]:
    """Return a distribution's requirements, but for those with a marker or an address."""
    header = _start(metadata / "METADATA").partition("\n\n")[0]
    return re.findall(r"(?m)^Requires-Dist: *([^;@\n]+)$", header)


def _enforced_by_transformers(site: Path) -> list[str]:
    table = _start(site / "transformers/dependency_versions_table.py")
    rows = re.findall(r'(?m)^ +"([\w-]+)": "(.+)",', table)
    return [requirement for name, requirement in rows if name in ENFORCED]


def _start(path: Path) -> str:
    if not os.path.isfile(path):
        return ""
    return read_kernel(path, 128 * KiB) or ""
