"""Real processes and sockets that are already on the machine when preflight runs."""

import os
import signal
import socket
import subprocess
from pathlib import Path
from typing import Any

from units import ROOT, size, write

PYTHON = str(ROOT / "venv/bin/python")
MARKS = {
    "torchrun": {
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "GROUP_RANK": 0,
        "LOCAL_WORLD_SIZE": 8,
    },
    "deepspeed": {"LOCAL_SIZE": 8, "CROSS_RANK": 0, "CROSS_SIZE": 1},
}
WORKER = """\
import os, signal, socket
if port := os.environ.get("RIG_PORT"):
    address = os.environ["RIG_ADDRESS"]
    held = socket.create_server((address, int(port)), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
device = open(os.environ["RIG_DEVICE"])
print(os.getpid(), os.getppid(), flush=True)
signal.pause()
"""
LAUNCHER = """\
import json, os, subprocess, sys
rank = dict(pair.split("=") for pair in os.environ["RIG_RANK"].split())
subprocess.run([sys.executable, "-u", sys.argv[-1]], env=os.environ | rank, start_new_session=True)
"""


def leave_in_time_wait(port: int) -> None:
    with socket.create_server(("", port)) as server, socket.create_connection(("127.0.0.1", port)):
        server.accept()[0].close()


def start(scenario: dict[str, Any], environment: dict[str, str], work: Path) -> list[tuple[int, int, int]]:
    """Returns the GPU, process id and bytes of each process that holds GPU memory."""
    if "time_wait" in scenario:
        leave_in_time_wait(scenario["time_wait"])
    holders = []
    for process in scenario.get("processes", []):
        kind, gpu = process["kind"], process.get("gpu", 0)
        pid = 3587180 + gpu
        if kind != "foreign":
            script = str(write(ROOT / "earlier" / process.get("script", "finetune.py"), WORKER))
            launcher = str(write(ROOT / "earlier/bin/torchrun", LAUNCHER))
            rank = {
                "RANK": gpu,
                "LOCAL_RANK": gpu,
                "WORLD_SIZE": 8,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": process.get("port", 29511),
            }
            rank |= {} if kind == "by-hand" else MARKS["deepspeed" if process.get("deepspeed") else "torchrun"]
            extra = {"RIG_PORT": process.get("port", ""), "RIG_ADDRESS": process.get("address", "0.0.0.0")}
            extra["RIG_DEVICE"] = f"/dev/nvidia{gpu}" if "holds" in process else "/dev/null"
            extra |= {"RIG_RANK": " ".join(f"{key}={value}" for key, value in rank.items())} | (
                rank if kind in ("orphan", "by-hand") else {}
            )
            under_shell = ["bash", "-c", '"$@"; exit', "bash", PYTHON]
            command = {
                "orphan": [PYTHON, "-u", script, *([f"--local_rank={gpu}"] if process.get("deepspeed") else [])],
                "job": [*under_shell, launcher, "--nproc_per_node=1", script],
                "suspended": [*under_shell, launcher, "--nproc_per_node=1", script],
                "other": [*under_shell, script],
                "daemon": [PYTHON, script],
                "by-hand": [PYTHON, script],
            }[kind]
            child = subprocess.Popen(
                command,
                cwd=work,
                env=environment | {key: str(value) for key, value in extra.items()},
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
            pid, parent = map(int, child.stdout.readline().split())
            if kind == "suspended":
                os.kill(parent, signal.SIGSTOP)
            with open(ROOT / "pids", "a") as pids:
                print(kind, pid, file=pids)
        if "holds" in process:
            holders.append((gpu, pid, size(process["holds"])))
    return holders
