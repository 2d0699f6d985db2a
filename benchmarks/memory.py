"""The memory estimate's accuracy, beside two other estimators, and the cost of `fit` beside `check`.

    python -m benchmarks.memory [--peer PATH/TO/torch-preflight]

Neither peer needs a network here, so run it under `unshare -n`. `accelerate estimate-memory` itself can't start without
the Hub, so the function that makes its figure is called with the same parameter count.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from preflight.core.text import GiB, MiB
from preflight.memory import host
from preflight.memory.estimate import gpu_need
from preflight.memory.setup import setup_of
from tests.support.workloads import CONFIGS, lightning, loaded, rows, traced, traced_zero, workload

PREFLIGHT = str(Path(sys.executable).with_name("preflight"))


def say(name, pairs):
    errors = [abs(estimate / measured - 1) for estimate, measured in pairs]
    print(f"{name:<52}{len(errors):>4} rows  median {statistics.median(errors):>6.1%}  worst {max(errors):>7.1%}")


def ask(*words):
    return json.loads(subprocess.run([*words, "--format", "json"], capture_output=True, text=True).stdout)


def flag(row, name):
    return row["flags"][row["flags"].index(name) + 1]


def by_preflight(folder, row):
    return ask(PREFLIGHT, "fit", "--model", folder / f"{row['model']}.json", *row["flags"])["gpu"]["allocated"]


def by_accelerate(row):
    from accelerate.commands.estimate import estimate_training_usage

    return max(estimate_training_usage(4 * workload(row["model"]).shape.parameters, "float16").values())


def by_peer(program, row):
    """Its tensors, without its context and fragmentation. It has no options for LoRA, and doesn't know Mixtral."""
    parameters = str(workload(row["model"]).shape.parameters)
    answer = ask(
        *(program, "estimate", "--gpu-memory", "80GiB", "--optimizer", "adamw", "--checkpointing", "--flash"),
        *(("--params", parameters) if row["model"] == "mixtral-8x7b" else ("--model", row["model"])),
        *("--batch-size", flag(row, "--micro-batch"), "--seq-len", flag(row, "--seq-len")),
        *("--dtype", "pure-bf16" if "--pure" in row["flags"] else "amp", "--world-size", flag(row, "--gpus")[0]),
        *("--sharding", "zero-3" if flag(row, "--strategy") == "fsdp" else "none"),
    )
    return sum(size for part, size in answer["breakdown"].items() if part not in ("CUDA_context", "fragmentation"))


def published(folder, peer):
    runs = [row for row in rows("published") if row["allocated_gib"]]
    estimators = {
        "preflight": lambda row: by_preflight(folder, row),
        "accelerate": by_accelerate,
        **({"torch-preflight": lambda row: by_peer(peer, row)} if peer else {}),
    }
    for name, estimate in estimators.items():
        pairs = [(estimate(row), row["allocated_gib"] * GiB) for row in runs]
        say(f"published, {name}", pairs)
        full = [pair for pair, row in zip(pairs, runs, strict=True) if flag(row, "--tuning") == "full"]
        say(f"published, {name}, full finetunes", full)


def others():
    traces = [(row["seed"], gpu_need(traced(row)).allocated, row["peak"]) for row in rows("traces")]
    say("traces", [pair for _, *pair in traces])
    say("traces that were drawn after the estimate was done", [pair for seed, *pair in traces if seed >= 88])
    say("classifiers", [(gpu_need(traced(row)).allocated, row["peak"]) for row in rows("classifiers")])
    say("DeepSpeed on two CPU ranks", [(gpu_need(traced_zero(row)).allocated, row["peak"]) for row in rows("zero")])
    for row in rows("lightning"):
        say(f"GPT-2 XL, {row['strategy']}", [(gpu_need(lightning(row)).allocated, row["allocated_mib"] * MiB)])
    loads = [(host.one_load(setup_of(loaded(row))), row) for row in rows("loads")]
    say("loads that copy", [(estimate, row["peak"]) for estimate, row in loads if estimate])
    mapped = [row["peak"] / sum(row["shards"]) for estimate, row in loads if not estimate]
    print(f"loads that only map: {len(mapped)} rows, at most {max(mapped):.1%} of the weights")


def cpu_seconds(*words):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(words, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def cost(folder):
    """Of a job that is far too large, so that every suggestion is searched for."""
    job = "--model", folder / "llama-2-70b.json", "--tuning", "full", "--micro-batch", "64", "--nproc-per-node", "8"
    commands = {"check": ("check", *job), "fit": ("fit", *job, "--gpus", "8xH100", "--ram", "512GiB")}
    rounds = [[cpu_seconds(PREFLIGHT, *words) for words in commands.values()] for _ in range(9)]
    check, fit = map(statistics.median, zip(*rounds, strict=True))
    print(f"CPU time: check {check:.3f} s, fit {fit:.3f} s, {fit / check:.2f} times")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", help="the torch-preflight program")
    peer = parser.parse_args().peer
    with tempfile.TemporaryDirectory() as scratch:
        for name, config in CONFIGS.items():
            Path(scratch, f"{name}.json").write_text(json.dumps(config))
        published(Path(scratch), peer)
        others()
        cost(Path(scratch))


if __name__ == "__main__":
    main()
