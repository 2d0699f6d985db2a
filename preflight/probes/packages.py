"""What the training packages require of each other, from their metadata."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from preflight.core.plugins import probe
from preflight.core.text import KiB
from preflight.facts.packages import Requirements, Unmet
from preflight.facts.python import PythonEnv
from preflight.knowledge.versions import TRAINER_UNWRAPS_COMPILED_MODELS, UNWRAP_CAN_KEEP_COMPILE, satisfies
from preflight.system.files import read_if_possible, read_kernel

LIBRARIES = ("transformers", "accelerate", "peft", "trl", "deepspeed", "datasets", "bitsandbytes", "torchvision")
# torchaudio, xformers and vLLM each pin the torch that they were built for.
OWNERS = (*LIBRARIES, "torchaudio", "xformers", "vllm", "llamafactory")
TARGETS = (*LIBRARIES, "torch", "tokenizers", "huggingface-hub", "safetensors", "numpy", "pydantic", "pyarrow")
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
    return Requirements(
        unmet=tuple(unmet),
        present=frozenset(present),
        cuda_builds=_cuda_builds(python),
        old_unwrap_model=_has_old_unwrap_model(python),
    )


def _has_old_unwrap_model(python: PythonEnv) -> bool:
    """Read accelerate's unwrap_model, but only where the versions make it suspect."""
    package = python.packages.get("accelerate")
    if package is None or package.metadata is None or UNWRAP_CAN_KEEP_COMPILE.holds_for(python):
        return False
    if not TRAINER_UNWRAPS_COMPILED_MODELS.holds_for(python):
        return False
    code = read_if_possible(package.metadata.parent / "accelerate/accelerator.py")
    return "def unwrap_model(" in code and "keep_torch_compile" not in code


def _cuda_builds(python: PythonEnv) -> dict[str, tuple[int, int]]:
    """Return the CUDA that torch's companions were built for. On PyPI only their version.py tells it."""
    builds = {}
    for name in ("torchvision", "torchaudio"):
        package = python.packages.get(name)
        if package is None or package.metadata is None:
            continue
        versions = package.version + " " + _start(package.metadata.parent / name / "version.py")
        if tag := re.search(r"\+cu(\d\d)(\d)\b", versions):
            builds[name] = (int(tag[1]), int(tag[2]))
    return builds


def _unmet(owner: str, python: PythonEnv) -> Iterator[Unmet]:
    package = python.packages.get(owner)
    if package is None or package.metadata is None:
        return
    enforced = []
    if owner == "transformers":
        enforced = _enforced_by_transformers(package.metadata.parent)
    elif owner == "llamafactory":
        enforced = _enforced_by_llama_factory(package.metadata.parent, python)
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


def _enforced_by_llama_factory(site: Path, python: PythonEnv) -> list[str]:
    """Return what its check_dependencies() demands. It is usually installed as a checkout."""
    from preflight.job.editable import editable_packages

    checkout = editable_packages(python.site_packages).get("llamafactory")
    folders = [checkout] if checkout else [path / "llamafactory" for path in (site, *python.paths)]
    for folder in folders:
        code = _start(folder / "extras/misc.py")
        body = re.search(r"(?m)^def check_dependencies\(.*((?:\n    .*|\n$)*)", code)
        if body:
            return re.findall(r'(?m)^    (?:check|require)_version\(\s*"([^"]+)"', body[1])
    return []


def _start(path: Path) -> str:
    if not os.path.isfile(path):
        return ""
    return read_kernel(path, 128 * KiB) or ""
