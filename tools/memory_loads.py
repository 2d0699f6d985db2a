"""Measures the host RAM that from_pretrained really takes, to hold the estimate to.

    python tools/memory_loads.py "" OLD OLDER > tests/data/memory/loads.jsonl

Each argument is a folder to put on PYTHONPATH, made by `pip install --target OLD transformers==4.46.3 accelerate`;
an empty one means the installed version. A Llama of 0.4 billion parameters is saved in fp16 and loaded in a forked
process, whose anonymous memory this one samples.
"""

import contextlib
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
import json, os, sys, torch, transformers
from transformers import LlamaForCausalLM
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
for folder, dtype, lean in json.loads(sys.argv[1]):
    if not os.fork():
        print(os.getpid(), transformers.__version__, flush=True)
        os.read(0, 1)
        options = {"torch_dtype": DTYPES[dtype]} if dtype else {}
        LlamaForCausalLM.from_pretrained(folder, low_cpu_mem_usage=lean, **options)
        os._exit(0)
    print(os.wait()[1], flush=True)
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
    """0 once the process has ended."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        if found := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024
    return 0


def measure(path, cases):
    """For each case, the version of transformers, the bytes before loading, and the most that it adds."""
    words, env = [sys.executable, "-c", LOADER, json.dumps(cases)], os.environ | {"PYTHONPATH": path}
    with subprocess.Popen(words, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as loader:
        for case in cases:
            pid, version = loader.stdout.readline().split()
            peak = baseline = anonymous(pid)
            print(file=loader.stdin, flush=True)
            while now := anonymous(pid):
                peak = max(peak, now)
                time.sleep(0.005)
            if int(loader.stdout.readline()):
                sys.exit(f"transformers {version} could not load {case}")
            yield {"transformers": version, "baseline": baseline, "peak": peak - baseline}


def main():
    with tempfile.TemporaryDirectory() as scratch:
        shards = {format: save(Path(scratch, format), format) for format in ("safetensors", "bin")}
        cases = [(f"{scratch}/{format}", dtype, lean) for format in shards for dtype, lean in CASES]
        for path in sys.argv[1:] or [""]:
            for (folder, dtype, lean), measured in zip(cases, measure(path, cases), strict=True):
                row = {"format": Path(folder).name, "weights_dtype": dtype, "low_cpu_mem_usage": lean, **measured}
                print(json.dumps(row | {"shards": shards[row["format"]], "config": CONFIG}), flush=True)


if __name__ == "__main__":
    main()
