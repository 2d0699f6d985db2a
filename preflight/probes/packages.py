"""What the training packages require of each other, from their metadata."""

import operator
import os
import re
from collections.abc import Iterator
from pathlib import Path

from preflight.core.plugins import probe
from preflight.core.text import KiB, version_of
from preflight.facts.packages import Requirements, Unmet
from preflight.facts.python import PythonEnv
from preflight.system.files import read_kernel

OWNERS = ("transformers", "accelerate", "peft", "trl", "deepspeed", "datasets", "bitsandbytes", "torchvision")
TARGETS = (*OWNERS, "torch", "tokenizers", "huggingface-hub", "safetensors", "numpy", "pydantic", "pyarrow")
# transformers checks these against its own table when it is imported [dependency_versions_check.py].
ENFORCED = ("tokenizers", "huggingface-hub", "safetensors", "numpy", "accelerate")
ON_PATH = ("deepspeed", "peft", "bitsandbytes", "flash_attn", "liger_kernel", "accelerate", "wandb", "tensorboard")
BOUNDS = {">=": operator.gt, ">": operator.gt, "<": operator.lt, "<=": operator.lt, "!=": operator.ne}


@probe
def requirements(python: PythonEnv) -> Requirements:
    unmet = [each for owner in OWNERS if owner in python.packages for each in _unmet(owner, python)]
    absent = [name for name in ON_PATH if name.replace("_", "-") not in python.packages]
    loose = {name for name in absent for path in python.paths if os.path.isfile(path / name / "__init__.py")}
    return Requirements(
        unmet=tuple(unmet), present=frozenset({*python.packages, *(n.replace("_", "-") for n in loose)})
    )


def _unmet(owner: str, python: PythonEnv) -> Iterator[Unmet]:
    if (metadata := python.packages[owner].metadata) is None:
        return
    header = _start(metadata / "METADATA").partition("\n\n")[0]
    lines = dict.fromkeys(re.findall(r"^Requires-Dist: *([^;@\n]+)$", header, re.MULTILINE), False)
    if owner == "transformers":
        table = re.findall(
            r'^ +"([\w-]+)": "(.+)",', _start(metadata.parent / owner / "dependency_versions_table.py"), re.M
        )
        lines = {line: True for name, line in table if name in ENFORCED} or lines
    for line, enforced in lines.items():
        parts = re.fullmatch(r"([\w.-]+)(?:\[.*\])? *\(?([^()]*)\)? *", line)
        name = re.sub(r"[-_.]+", "-", parts[1]).lower() if parts else ""
        if parts and name in TARGETS:
            installed, wanted = python.packages.get(name), parts[2].replace(" ", "")
            if installed is None or not _satisfies(installed.version, wanted):
                yield Unmet(owner, name, wanted, installed.version if installed else None, enforced)


def _satisfies(version: str, wanted: str) -> bool:
    """Importing `packaging` takes as long as the rest of this probe, so it decides only the close cases."""
    bounds = [re.fullmatch(r"(>=?|<=?|!=)([\d.]+)", bound) for bound in wanted.split(",") if bound]
    if version_of(version) and all(b and BOUNDS[b[1]](version_of(version), version_of(b[2])) for b in bounds):
        return True
    from packaging.specifiers import SpecifierSet
    from packaging.version import Version

    try:  # a release candidate or a vendor's build counts as its release
        return any(SpecifierSet(wanted).contains(each, True) for each in (version, Version(version).base_version))
    except ValueError:
        return True


def _start(path: Path) -> str:
    return (read_kernel(path, 128 * KiB) or "") if os.path.isfile(path) else ""
