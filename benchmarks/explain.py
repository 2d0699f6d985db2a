"""Measures `explain` against grep on large logs, and what `run --watch` costs while a job runs.

python benchmarks/explain.py [--mib 1024] [--watch-seconds 30]
"""

import argparse
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

PREFLIGHT = [sys.executable, "-m", "preflight"]
PATTERNS = (
    "CUDA out of memory|Address already in use|No space left on device|Watchdog caught|Duplicate GPU detected|"
    "no socket interface found|exitcode: -9|Too many open files|invalid device ordinal|No module named"
)
CRASH = b"\n[rank3]: torch.OutOfMemoryError: CUDA out of memory.\nfailed (exitcode: 1) local_rank: 3 (pid: 71)\n"


def training() -> Iterator[str]:
    for step in itertools.count(1):
        yield f"\r {step % 100:2}%|#####     | {step}/9000000 [2:02:00<1:18:00, 12.0it/s]"
        yield f"{{'loss': {random.random():.4f}, 'grad_norm': {random.random()}, 'epoch': {step / 1e6}}}\n"
        yield f"node1:71:72 [{step % 8}] NCCL INFO AllReduce: opCount {step:x} sendbuff 0x{step * 4096:x} count 1\n"


def python_source() -> Iterator[str]:
    """Varied text that is full of the words that signatures look for."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return itertools.cycle([file.read_text(errors="replace") for file in files])


def retries() -> Iterator[str]:
    for step in itertools.count(1):
        yield f'Traceback (most recent call last):\n  File "train.py", line 9, in step\nKeyError: {step}\n'
        yield f"{{'loss': {random.random():.4f}}}\n"


def one_line() -> Iterator[str]:
    return itertools.cycle(["[1, 29871, 13, 450] " * 1000])


def write(path: Path, pieces: Iterator[str], mib: int) -> None:
    block = bytearray()
    while len(block) < 8 * 2**20:
        block += next(pieces).encode()
    with open(path, "wb") as file:
        while file.tell() < mib * 2**20:
            file.write(block)
        file.write("".join(itertools.islice(training(), 9)).encode().replace(b"\r", b"\n") + CRASH)


def measure(words: list[str]) -> tuple[float, float, bytes]:
    """CPU seconds, peak MiB and the output."""
    with subprocess.Popen(words, stdout=subprocess.PIPE) as child:
        assert child.stdout
        output = child.stdout.read()
        usage = os.wait4(child.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output


def large_logs(mib: int) -> None:
    print(f"{'log of ' + str(mib) + ' MiB':<16} grep s  explain s  ratio   MiB  cause")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.log")
        for kind in (training, python_source, retries, one_line):
            write(path, kind(), mib)
            grep = measure(["grep", "-cE", PATTERNS, str(path)])[0]
            ours, memory, output = measure([*PREFLIGHT, "explain", str(path), "--format", "json"])
            cause = json.loads(output)["cause"]
            print(f"{kind.__name__:<16}{grep:7.2f}{ours:11.2f}{ours / grep:7.1f}{memory:6.0f}  {cause}", flush=True)


def watcher_share(seconds: float) -> None:
    """A stand-in job of 8 ranks with 4 workers each, which logs 10 lines a second."""
    job = (
        "for rank in 0 1 2 3 4 5 6 7; do LOCAL_RANK=$rank sh -c 'for n in 1 2 3 4; do sleep 9999 & done; wait' & done;"
        "while echo \"{'loss': 1.0}\"; do sleep 0.1; done"
    )
    words = [*PREFLIGHT, "run", "--watch", "--only", "cpu", "--", "sh", "-c", job]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as watcher:
        assert watcher.stdout
        for _ in range(30):
            watcher.stdout.readline()
        process = psutil.Process(watcher.pid)
        before = sum(process.cpu_times()[:2])
        time.sleep(seconds)
        share, memory = (sum(process.cpu_times()[:2]) - before) / seconds, process.memory_info().rss
        os.killpg(watcher.pid, signal.SIGTERM)  # the stand-in ranks hold the pipe too
        watcher.communicate()
    print(f"--watch: {share:.2%} of a core and {memory / 2**20:.0f} MiB, beside {len(psutil.pids())} processes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--watch-seconds", type=float, default=30)
    arguments = parser.parse_args()
    random.seed(0)
    large_logs(arguments.mib)
    watcher_share(arguments.watch_seconds)
