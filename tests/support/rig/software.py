"""The job's Python environment and model files, as stand-ins with the real layout on disk."""

import json
import math
import os
import struct
import sys
import zipfile
from pathlib import Path
from typing import Any

from units import ROOT, compile_library, write

CONFIGS = Path(__file__).resolve().parents[2] / "data/models"
LAUNCHER = f"""\
#!{ROOT}/venv/bin/python
import os, sys
print("LAUNCHED", os.path.basename(sys.argv[0]), *sys.argv[1:])
sys.exit(int(os.environ.get("RIG_JOB_EXIT", 0)))
"""
TORCH = """\
from types import SimpleNamespace as _Space
from . import version
__version__ = version.__version__
_C = _Space(_cuda_getArchFlags=lambda: {arch!r})
cuda = _Space(get_arch_list=lambda: {arch!r}.split(), nccl=_Space(version=lambda: {nccl!r}))
"""
NCCL = """\
const char *banner = "NCCL version {version}+cuda{cuda}";
int ncclGetVersion(int *out) {{ *out = {code}; return 0; }}
"""


def python_environment(stack: dict[str, Any]) -> None:
    venv, python = ROOT / "venv", Path(os.path.realpath(sys.executable))
    site = venv / f"lib/python3.{sys.version_info.minor}/site-packages"
    write(
        venv / "pyvenv.cfg",
        f"home = {python.parent}\ninclude-system-site-packages = false\nversion = {sys.version.split()[0]}\n",
    )
    packages = {
        name: version
        for name, version in stack.items()
        if version and name not in ("nccl", "nccl_pinned", "arch", "torch_cuda")
    }
    for launcher in ("torchrun", *({"deepspeed", "accelerate"} & packages.keys())):
        write(venv / "bin" / launcher, LAUNCHER, 0o755)
    write(venv / "bin/ninja", "#!/bin/sh\necho 1.11.1\n", 0o755)
    for name in ("python", "python3"):
        (venv / "bin" / name).symlink_to(python)
    for name, version in packages.items():
        write(site / name / "__init__.py", f"__version__ = {version!r}\n")
    if "deepspeed" in packages:
        write(
            site / "deepspeed/git_version_info_installed.py",
            f"version={stack['deepspeed']!r}\ninstalled_ops={{'cpu_adam': False, 'fused_adam': False}}\n",
        )
    cuda, nccl = stack["torch_cuda"], tuple(map(int, stack["nccl"].split("."))) if stack["torch_cuda"] else None
    local = f"+cu{cuda.replace('.', '')}" if cuda else "+cpu"
    write(
        site / "torch/version.py",
        f"__version__ = {stack['torch'] + local!r}\ndebug = False\ncuda = {cuda or None!r}\nhip = None\n",
    )
    write(site / "torch/__init__.py", TORCH.format(arch=stack["arch"], nccl=nccl))
    requires = {}
    if nccl:
        wheel = f"nvidia_nccl_cu{cuda.split('.')[0]}"
        packages[wheel] = stack["nccl"]
        requires["torch"] = f"Requires-Dist: {wheel.replace('_', '-')}=={stack.get('nccl_pinned', stack['nccl'])}\n"
        code = nccl[0] * 10000 + nccl[1] * 100 + nccl[2]
        library = site / "nvidia/nccl/lib/libnccl.so.2"
        compile_library(NCCL.format(code=code, version=stack["nccl"], cuda=cuda), library, "-Wl,-soname,libnccl.so.2")
        linking = (
            f"-L{library.parent}",
            "-l:libnccl.so.2",
            "-Wl,--disable-new-dtags,-rpath,$ORIGIN/../../nvidia/nccl/lib",
        )
        compile_library(
            "int ncclGetVersion(int *); int use(int *v) { return ncclGetVersion(v); }",
            site / "torch/lib/libtorch_cuda.so",
            *linking,
        )
        compile_library(f'const char *flags = "{stack["arch"]}";', site / "torch/lib/libtorch_python.so")
    for name, version in packages.items():
        write(
            site / f"{name}-{version}.dist-info/METADATA",
            f"Metadata-Version: 2.1\nName: {name.replace('_', '-')}\nVersion: {version}\n{requires.get(name, '')}",
        )


def tensors(config: dict[str, Any]) -> dict[str, list[int]]:
    """Names and shapes for the Llama, Mistral and Qwen2 families."""
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head = config.get("head_dim") or hidden // heads
    query, key = heads * head, config.get("num_key_value_heads", heads) * head
    layer = {
        "self_attn.q_proj.weight": [query, hidden],
        "self_attn.k_proj.weight": [key, hidden],
        "self_attn.v_proj.weight": [key, hidden],
    }
    if config["model_type"] == "qwen2":
        layer |= {name.replace("weight", "bias"): shape[:1] for name, shape in layer.items()}
    layer |= {
        "self_attn.o_proj.weight": [hidden, query],
        "input_layernorm.weight": [hidden],
        "post_attention_layernorm.weight": [hidden],
    }
    layer |= {
        "mlp.gate_proj.weight": [inner, hidden],
        "mlp.up_proj.weight": [inner, hidden],
        "mlp.down_proj.weight": [hidden, inner],
    }
    shapes = {"model.embed_tokens.weight": [config["vocab_size"], hidden]}
    shapes |= {
        f"model.layers.{index}.{name}": shape
        for index in range(config["num_hidden_layers"])
        for name, shape in layer.items()
    }
    shapes["model.norm.weight"] = [hidden]
    return shapes | ({} if config.get("tie_word_embeddings") else {"lm_head.weight": [config["vocab_size"], hidden]})


def write_shard(path: Path, shapes: dict[str, list[int]], dtype: str) -> None:
    """A sparse file of the real length."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    path.write_bytes(b"PK\3\4" if path.suffix == ".bin" else struct.pack("<Q", len(text)) + text)
    os.truncate(path, path.stat().st_size + end)
    if path.suffix == ".bin":
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("pytorch_model/version", "3\n")


def write_model(folder: Path, spec: dict[str, Any]) -> None:
    config = json.loads((CONFIGS / f"{spec['config']}.json").read_text())
    write(folder / "config.json", json.dumps(config, indent=2))
    write(folder / "tokenizer.json", '{"version": "1.0"}')
    write(folder / "tokenizer_config.json", "{}")
    shapes = tensors(config)
    shards: list[dict[str, list[int]]] = [{}]
    filled = 0
    for name, shape in shapes.items():
        if (filled := filled + 2 * math.prod(shape)) > 10e9:
            shards.append({})
            filled = 2 * math.prod(shape)
        shards[-1][name] = shape
    stem, suffix = ("pytorch_model", "bin") if spec.get("format") == "bin" else ("model", "safetensors")
    names = [
        f"{stem}-{n:05}-of-{len(shards):05}.{suffix}" if shards[1:] else f"{stem}.{suffix}"
        for n in range(1, len(shards) + 1)
    ]
    for name, shard in zip(names, shards, strict=True):
        write_shard(
            folder / name, shard, "BF16" if "bfloat16" in (config.get("torch_dtype"), config.get("dtype")) else "F16"
        )
    if shards[1:]:
        index = {
            "metadata": {"total_size": 2 * sum(map(math.prod, shapes.values()))},
            "weight_map": {key: name for name, shard in zip(names, shards, strict=True) for key in shard},
        }
        write(folder / f"{stem}.{suffix}.index.json", json.dumps(index))
    last = folder / names[-1]
    match spec.get("damage"):
        case "truncated":
            os.truncate(last, last.stat().st_size // 2)
        case "missing-shard":
            last.unlink()
        case "lfs-pointer":
            write(
                last,
                f"version https://git-lfs.github.com/spec/v1\noid sha256:{'5e' * 32}\nsize {last.stat().st_size}\n",
            )


def models(specs: dict[str, Any], work: Path, home: Path) -> None:
    for name, spec in specs.items():
        if not spec.get("cached"):
            write_model(work / name, spec)
            continue
        repository = home / ".cache/huggingface/hub" / f"models--{name.replace('/', '--')}"
        snapshot = repository / "snapshots" / write(repository / "refs/main", "c0ffee42" * 5).read_text()
        write_model(snapshot, spec)
        (repository / "blobs").mkdir()
        for index, file in enumerate(sorted(snapshot.iterdir())):
            file.rename(repository / f"blobs/{index:064x}")
            file.symlink_to(f"../../blobs/{index:064x}")
