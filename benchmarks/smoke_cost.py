"""Times `check --smoke` of a 70B job beside the same script launched by hand on a tiny model, taking turns.

    python -m benchmarks.smoke_cost [--rounds N]

`python` and `torchrun` on PATH must be a job's, with transformers, accelerate and datasets.
"""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

CONFIG = Path(__file__).resolve().parent.parent / "tests/data/models/meta-llama--Llama-3.1-70B.json"
BUILD = """
import tokenizers, transformers as hf
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(49152)}, unk_token="w0"))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w1", eos_token="w2")
shape = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=49152, **shape)).save_pretrained("tiny")
tokenizer.save_pretrained("tiny")
tokenizer.save_pretrained("70b")
"""
SCRIPT = """
import sys, datasets, transformers as hf
name, rows, *flags = sys.argv[1:]
arguments, = hf.HfArgumentParser(hf.TrainingArguments).parse_args_into_dataclasses(flags)
tokenizer = hf.AutoTokenizer.from_pretrained(name)
model = hf.AutoModelForCausalLM.from_pretrained(name)
data = datasets.load_dataset("json", data_files=rows)["train"]
data = data.map(lambda row: tokenizer(row["text"], return_token_type_ids=False), remove_columns=["text"])
collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
trainer = hf.Trainer(model=model, args=arguments, train_dataset=data, data_collator=collator)
trainer.train()
trainer.save_model()
"""
FLAGS = "--output_dir out --per_device_train_batch_size 4 --report_to none"
SMOKE = f"{sys.executable} -m preflight check --smoke --only smoke --offline --timeout 600 --format json --"
LARGE = f"{FLAGS} --bf16 --max_steps 100000 --save_steps 5000"
BASELINE = "by hand, tiny, 4 steps"
COMMANDS = {
    BASELINE: f"torchrun --standalone --nproc_per_node 2 train.py tiny 1000.jsonl {FLAGS} --use_cpu --max_steps 4",
    "--smoke, 70B, 1,000 rows": f"{SMOKE} torchrun --nproc_per_node 8 train.py 70b 1000.jsonl {LARGE}",
    "--smoke, 70B, 1,000,000 rows": f"{SMOKE} torchrun --nproc_per_node 8 train.py 70b 1000000.jsonl {LARGE}",
}


def build(folder: Path) -> None:
    subprocess.run(["python", "-c", BUILD], cwd=folder, check=True, capture_output=True)
    shutil.copy(CONFIG, folder / "70b/config.json")
    (folder / "train.py").write_text(SCRIPT)
    texts = [" ".join(f"w{3 + word}" for word in range(length)) for length in range(16, 64)]
    rows = [json.dumps({"text": text}) + "\n" for text in texts]
    for count in (1000, 1_000_000):
        with open(folder / f"{count}.jsonl", "w") as file:
            file.writelines(rows[row % len(rows)] for row in range(count))


def once(line: str, folder: Path) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds of all its processes, and the peak GiB of the largest. No data is cached beforehand."""
    cpu: dict[int, float] = {}
    peak = 0
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as output:
        environment = os.environ | {"HF_HOME": cache, "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
        start = time.perf_counter()
        job = psutil.Popen(shlex.split(line), cwd=folder, env=environment, stdout=output, stderr=subprocess.DEVNULL)
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):
                for process in [job, *job.children(recursive=True)]:
                    cpu[process.pid] = sum(process.cpu_times()[:2])
                    peak = max(peak, process.memory_info().rss)
            time.sleep(0.2)
        seconds = time.perf_counter() - start
        output.seek(0)
        report = output.read()
    if job.returncode or (line.startswith(SMOKE) and not json.loads(report)["ready"]):
        sys.exit(f"{line} did not end well:\n{report}")
    return seconds, sum(cpu.values()), peak / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in COMMANDS}
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder))
        for _ in range(rounds):
            for name, line in COMMANDS.items():
                results[name].append(once(line, Path(folder)))
    medians = {
        name: [statistics.median(column) for column in zip(*runs, strict=True)] for name, runs in results.items()
    }
    print(f"{'':30} {'wall s':>7} {'x hand':>7} {'CPU s':>7} {'x hand':>7} {'GiB':>5}   load {os.getloadavg()[1]:.1f}")
    for name, (wall, cpu, peak) in medians.items():
        wall_ratio, cpu_ratio = wall / medians[BASELINE][0], cpu / medians[BASELINE][1]
        print(f"{name:30} {wall:7.1f} {wall_ratio:7.2f} {cpu:7.1f} {cpu_ratio:7.2f} {peak:5.2f}")


if __name__ == "__main__":
    main()
