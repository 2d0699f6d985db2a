"""Real torchrun jobs that crash. Each runs once under `run --watch`; `explain` then reads the job's own output."""

import json
import os
import re
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PREFLIGHT = [sys.executable, "-m", "preflight"]
TORCHRUN = str(Path(sys.executable).with_name("torchrun"))
GROUP = """
import datetime, os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
"""
CRASHES = {
    "shm": """
        import torch
        next(iter(torch.utils.data.DataLoader([torch.zeros(2**20)], num_workers=1, timeout=5)))
        """,
    "port-in-use": "",
    "host-oom": GROUP + textwrap.dedent("""
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), 9)
        dist.all_reduce(torch.ones(1))
        """),
    "collective-timeout": GROUP + textwrap.dedent("""
        dist.barrier()
        group = dist.new_group(timeout=datetime.timedelta(seconds=3))
        dist.all_reduce(torch.ones(1), group=group) if rank == 0 else time.sleep(100)
        """),
    "disk-full": """
        import torch
        torch.save(torch.zeros(2**20), "disk/model.pt")
        """,
    "hub": """
        import socket, struct, threading, urllib.request
        server = socket.create_server(("127.0.0.1", 0))

        def reset():
            peer, _ = server.accept()
            peer.recv(4096)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            peer.close()

        threading.Thread(target=reset).start()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"http://127.0.0.1:{server.getsockname()[1]}/config.json")
        """,
    "hangup": """
        import os, signal, time
        os.kill(os.getppid(), signal.SIGHUP)
        time.sleep(100)
        """,
    "script-error": """
        import os, time
        {}["labels"] if os.environ["RANK"] == "1" else time.sleep(100)
        """,
}  # fmt: skip
SMALL_MOUNT = {"shm": "/dev/shm", "disk-full": "disk"}
FIRST_RANK = {"host-oom": 1, "collective-timeout": 0, "script-error": 1}


def small_tmpfs(folder, cwd):
    words = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs -o size=1m none {folder} && exec "$@"',
        "sh",
    ]
    if subprocess.run([*words, "true"], cwd=cwd).returncode:
        pytest.skip("a private tmpfs needs root or user namespaces")
    return words


@pytest.mark.parametrize("cause", CRASHES)
def test_watch_and_explain_name_the_cause(cause, tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(CRASHES[cause]))
    (tmp_path / "disk").mkdir()
    around = small_tmpfs(SMALL_MOUNT[cause], tmp_path) if cause in SMALL_MOUNT else []
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        if cause != "port-in-use":
            holder.close()
        ranks = 2 if cause in FIRST_RANK else 1
        job = [TORCHRUN, f"--nproc-per-node={ranks}", f"--master-port={port}", "--log-dir=logs", "--tee=3", "train.py"]
        watched = subprocess.run(
            [*around, *PREFLIGHT, "run", "--watch", "--only", "cpu", "--", *job], cwd=tmp_path, text=True, timeout=300,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        )  # fmt: skip
    output, _, account = watched.stdout.partition("\npreflight: the job ")
    assert watched.returncode == 1
    assert re.search(rf"(?m)^{cause}: ", account), watched.stdout
    assert "peak  job's RAM" in account

    (tmp_path / "all.log").write_text(output)
    for name in ["all.log"] + ["logs"] * (
        cause not in ("port-in-use", "host-oom", "hangup")
    ):  # only the launcher tells these
        words = [*PREFLIGHT, "explain", name, "--format", "json"]
        answer = json.loads(subprocess.run(words, cwd=tmp_path, capture_output=True).stdout)
        assert answer["cause"] == cause, output
        assert answer["rank"] == FIRST_RANK.get(cause, answer["rank"])
