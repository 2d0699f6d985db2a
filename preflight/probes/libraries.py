"""Reads in the installed transformers and flash-attn what no version number tells."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from preflight.core.plugins import NotApplicable, probe
from preflight.facts.libraries import FlashAttentionBuild, TransformersCode
from preflight.facts.model import Model
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.system import elf
from preflight.system.files import read_if_possible

TYPE_TABLES = ("models/auto/auto_mappings.py", "models/auto/configuration_auto.py")
C10 = ("_ZN3c10", "_ZNK3c10")
TORCH_LIBRARIES = ("libc10*.so", "libtorch*.so")  # each kind of accelerator has its own, such as libc10_hip.so


@probe
def transformers_code(python: PythonEnv, training: Training, model: Model | None) -> TransformersCode:
    package = python.packages.get("transformers")
    if not package or not package.metadata or python.may_change:
        raise NotApplicable("transformers' files were not seen")
    folder = package.metadata.parent / "transformers"
    reentrant = _checkpoints_an_adapter(training) and _is_reentrant_by_default(folder)
    model_type = _stock_type(model)
    if model is None or model_type is None:
        return TransformersCode(reentrant=reentrant)

    named = [name for name in training.fsdp.layers if name.endswith(("Layer", "Block"))]
    code = ""
    if named and not _is_composite(model.config):
        module = model_type.replace("-", "_")
        code = read_if_possible(folder / f"models/{module}/modeling_{module}.py")
    absent = [name for name in named if code and not re.search(rf"\b{re.escape(name)}\b", code)]
    return TransformersCode(
        unknown_type=model_type if _lacks_type(folder, model_type) else None,
        absent_layers=tuple(absent),
        layers=tuple(re.findall(r"(?m)^class (\w+(?:Layer|Block))\(", code)),
        reentrant=reentrant,
    )


def _stock_type(model: Model | None) -> str | None:
    """Return the model's type, unless it brings its own code."""
    if model is None or "auto_map" in model.config:
        return None
    model_type = model.config.get("model_type")
    if isinstance(model_type, str) and re.fullmatch(r"[\w-]+", model_type):
        return model_type
    return None


def _lacks_type(folder: Path, model_type: str) -> bool:
    tables = "".join(read_if_possible(folder / name) for name in TYPE_TABLES)
    were_read = '"gpt2"' in tables
    return were_read and f'"{model_type}"' not in tables


def _is_composite(config: Mapping[str, Any]) -> bool:
    return any(isinstance(value, dict) and "model_type" in value for value in config.values())


def _checkpoints_an_adapter(training: Training) -> bool:
    return training.tuning != "full" and training.gradient_checkpointing and training.strategy == "ddp"


def _is_reentrant_by_default(folder: Path) -> bool:
    code = read_if_possible(folder / "modeling_utils.py")
    return "def gradient_checkpointing_enable" in code and '"use_reentrant": False' not in code


@probe
def flash_attention_build(
    python: PythonEnv, torch: Torch, training: Training, script: Script | None
) -> FlashAttentionBuild:
    package = python.packages.get("flash-attn")
    imported = script is not None and "flash_attn" in script.imports
    used = training.attention == "flash" or imported
    if not used or not package or not package.metadata or python.may_change:
        raise NotApplicable("the job loads no flash-attn")
    built = next(package.metadata.parent.glob("flash_attn_2_cuda.*so"), None)
    libraries = _torch_libraries(torch)
    has_the_main_ones = {"libc10.so", "libtorch_cpu.so"} <= {path.name for path in libraries}
    if not built or not has_the_main_ones:
        raise NotApplicable("the compiled libraries were not seen")
    needed = {name for name in elf.symbols(built, "_ZN", defined=False) if name.startswith(C10)}
    for library in libraries:
        if needed:
            needed = elf.unnamed(library, needed)
    return FlashAttentionBuild(unresolved=tuple(sorted(needed)))


def _torch_libraries(torch: Torch) -> list[Path]:
    """Return torch's libraries, the smallest first, since the large ones are seldom needed."""
    found = []
    for pattern in TORCH_LIBRARIES:
        found += [path for path in (torch.folder / "lib").glob(pattern) if path.is_file()]
    return sorted(found, key=lambda path: path.stat().st_size)
