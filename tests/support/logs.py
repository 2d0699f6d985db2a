"""Lines for written logs, and the command that explains them."""

import subprocess
import sys

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"

TIMEOUT = (
    "[rank1]:[E ProcessGroupNCCL.cpp:616] [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)\n"
)

RESET = "[rank0]: RuntimeError: [pair.cc:525] Read error [10.0.0.1]:71: Connection reset by peer\n"

STEPS = "".join(f"{{'loss': 2.{step}, 'epoch': 0.{step}}}\n" for step in range(5))

FINISHED = "{'train_runtime': 9.0, 'train_loss': 1.2}\n"


def died(code):
    return f"E0101 10:00:06.0 7 api.py:869] failed (exitcode: {code}) local_rank: 2 (pid: 71) of binary: python\n"


def command(*words, **options):
    return subprocess.run(
        [sys.executable, "-m", "preflight", "explain", *map(str, words)], capture_output=True, **options
    )
