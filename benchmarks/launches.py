"""Launches a real gloo job on 4 hosts behind `preflight run --peers --live`, many times in a row on one port.

sudo .venv/bin/python -m benchmarks.launches [TIMES]
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.support.hosts import Host, cluster, missing
from tests.system.cluster.test_many_nodes import BIN, STATIC, TRAIN

NODES = 4


def launch(hosts: list[Host], folder: str) -> list[str]:
    """What went wrong."""
    env = {"PATH": f"{BIN}:{os.environ['PATH']}", "HOME": folder, "OMP_NUM_THREADS": "1"}
    wrapper = ("preflight", "run", "--peers", "--live", "--", "torchrun")
    started = [
        host.start(*wrapper, *STATIC.format(nodes=NODES, rank=rank).split(), "train.py", env=env, cwd=folder)
        for rank, host in enumerate(hosts)
    ]
    faults = []
    for host, process in zip(hosts, started, strict=True):
        output, report = process.communicate(timeout=900)
        proved = f"{NODES} nodes met" in report and f"{NODES} gloo ranks on {NODES} nodes" in report
        if process.returncode or not proved or f"trained on {NODES}" not in output:
            faults.append(f"{host.name} exited with {process.returncode}:\n{report}")
        if left := host.processes() + host.sh("ls /dev/shm; ss -Hltn").splitlines():
            faults.append(f"{host.name} was left with {left}")
    return faults


def main() -> int:
    if reason := missing("ss"):
        sys.exit(reason)
    times, seconds = int(sys.argv[1]) if sys.argv[1:] else 20, []
    with cluster(NODES) as hosts, tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(TRAIN)
        for number in range(1, times + 1):
            began = time.monotonic()
            faults = launch(hosts, folder)
            seconds += [] if faults else [time.monotonic() - began]
            print(f"launch {number}:", *faults or [f"passed in {seconds[-1]:.0f} s"], flush=True)
    print(f"{len(seconds)} of {times} passed" + (f", median {statistics.median(seconds):.0f} s" if seconds else ""))
    return len(seconds) != times


if __name__ == "__main__":
    sys.exit(main())
