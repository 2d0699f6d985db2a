"""Reads in the installed transformers and flash-attn what no version number tells."""

import re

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
    config = model.config if model and "auto_map" not in model.config else {}  # with it, the model brings its code
    kind = config.get("model_type")
    kind = kind if isinstance(kind, str) and re.fullmatch(r"[\w-]+", kind) else None
    tables = "".join(read_if_possible(folder / name) for name in TYPE_TABLES) if kind else ""
    composite = any(isinstance(value, dict) and "model_type" in value for value in config.values())
    named = [name for name in training.fsdp.layers if name.endswith(("Layer", "Block"))]
    module = (kind or "").replace("-", "_")
    code = (
        read_if_possible(folder / f"models/{module}/modeling_{module}.py") if kind and named and not composite else ""
    )
    adapted = training.tuning != "full" and training.gradient_checkpointing and training.strategy == "ddp"
    base = read_if_possible(folder / "modeling_utils.py") if adapted else ""
    return TransformersCode(
        unknown_type=kind if '"gpt2"' in tables and f'"{kind}"' not in tables else None,
        absent_layers=tuple(name for name in named if code and not re.search(rf"\b{re.escape(name)}\b", code)),
        layers=tuple(re.findall(r"(?m)^class (\w+(?:Layer|Block))\(", code)),
        reentrant="def gradient_checkpointing_enable" in base and '"use_reentrant": False' not in base,
    )


@probe
def flash_attention_build(
    python: PythonEnv, torch: Torch, training: Training, script: Script | None
) -> FlashAttentionBuild:
    package = python.packages.get("flash-attn")
    used = training.attention == "flash" or (script and "flash_attn" in script.imports)
    if not used or not package or not package.metadata or python.may_change:
        raise NotApplicable("the job loads no flash-attn")
    built = next(package.metadata.parent.glob("flash_attn_2_cuda.*so"), None)
    found = (path for pattern in TORCH_LIBRARIES for path in (torch.folder / "lib").glob(pattern) if path.is_file())
    libraries = sorted(found, key=lambda path: path.stat().st_size)  # the large ones are seldom needed
    if not built or not {"libc10.so", "libtorch_cpu.so"} <= {path.name for path in libraries}:
        raise NotApplicable("the compiled libraries were not seen")
    needed = {name for name in elf.symbols(built, "_ZN", defined=False) if name.startswith(C10)}
    for library in libraries:
        needed = needed and elf.unnamed(library, needed)
    return FlashAttentionBuild(unresolved=tuple(sorted(needed)))
