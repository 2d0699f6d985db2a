"""Measures the host RAM that from_pretrained really takes, to hold the estimate to.

    python tools/memory_loads.py "" OLD OLDER > tests/data/memory/loads.jsonl

Each argument is a folder to put on PYTHONPATH, made by `pip install --target OLD transformers==4.46.3 accelerate`;
an empty one means the installed version. A Llama of 0.4 billion parameters is saved in fp16 and loaded in a fresh
process, whose anonymous memory this one samples.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = {
    "model_type": "llama",
    "hidden_size": 1536,
    "intermediate_size": 4096,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "vocab_size": 16000,
    "tie_word_embeddings": False,
    "torch_dtype": "float16",
}
SHARDS = 3
CASES = [(None, False), ("fp16", False), ("fp16", True), ("bf16", False), ("fp32", True)]  # dtype, low_cpu_mem_usage
LOADER = """
import sys, torch, transformers
from transformers import LlamaForCausalLM
dtype = {"None": None, "fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}[sys.argv[2]]
options = {"torch_dtype": dtype} if dtype else {}
print(transformers.__version__, flush=True)
input()
model = LlamaForCausalLM.from_pretrained(sys.argv[1], low_cpu_mem_usage=sys.argv[3] == "True", **options)
"""


def save(folder, format):
    """The sizes of the files."""
    import safetensors.torch
    import torch
    import transformers

    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**CONFIG)).state_dict()
    stem = "model" if format == "safetensors" else "pytorch_model"
    files = {name: f"{stem}-{number * SHARDS // len(shapes)}.{format}" for number, name in enumerate(shapes)}
    folder.mkdir()
    for file in set(files.values()):
        tensors = {name: torch.ones(shapes[name].shape, dtype=torch.float16) for name in shapes if files[name] == file}
        if format == "bin":
            torch.save(tensors, folder / file)
        else:
            safetensors.torch.save_file(tensors, folder / file, {"format": "pt"})
    (folder / f"{stem}.{format}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return [(folder / file).stat().st_size for file in sorted(set(files.values()))]


def anonymous(pid):
    found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def measure(path, folder, dtype, lean):
    words = [sys.executable, "-c", LOADER, str(folder), str(dtype), str(lean)]
    env = os.environ | {"PYTHONPATH": path}
    with subprocess.Popen(words, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as loader:
        version = loader.stdout.readline().strip()
        peak = baseline = anonymous(loader.pid)
        print(file=loader.stdin, flush=True)
        while loader.poll() is None:
            peak = max(peak, anonymous(loader.pid))
            time.sleep(0.005)
    if loader.returncode:
        sys.exit(f"transformers {version} could not load {folder}")
    return {"transformers": version, "baseline": baseline, "peak": peak - baseline}


def main():
    with tempfile.TemporaryDirectory() as scratch:
        for format in ("safetensors", "bin"):
            shards = save(Path(scratch, format), format)
            for path in sys.argv[1:] or [""]:
                for dtype, lean in CASES:
                    row = {"format": format, "weights_dtype": dtype, "low_cpu_mem_usage": lean}
                    row |= measure(path, Path(scratch, format), dtype, lean)
                    print(json.dumps(row | {"shards": shards, "config": CONFIG}), flush=True)


if __name__ == "__main__":
    main()
