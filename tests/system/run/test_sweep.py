"""Several `run --fix` at once, with a launcher that binds its port only when all of them have been checked."""

import subprocess
import sys

import pytest

from tests.support.running import PREFLIGHT, environment, free_port

LAUNCHER = f"""#!{sys.executable}
import socket, sys
port = int(sys.argv[1].partition("=")[2])
print(port, flush=True)
sys.stdin.read()
socket.create_server(("127.0.0.1", port))
"""


def sweep(folder, port, jobs, *options):
    """The port that each job was given."""
    (folder / "torchrun").write_text(LAUNCHER)
    (folder / "torchrun").chmod(0o755)
    (folder / "train.py").touch()
    ours = [PREFLIGHT, "run", "--fix", "--only=port", "--timeout=60", *options, "--"]
    argv = [*ours, "./torchrun", f"--master_port={port}", "train.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    running = [subprocess.Popen(argv, cwd=folder, env=environment(), **pipes) for _ in range(jobs)]
    ports = [int(job.stdout.readline()) for job in running]
    for job in running:
        job.communicate(timeout=60)
        assert job.returncode == 0
    return ports


@pytest.mark.parametrize("options", [(), ("--watch",)])
def test_each_gets_a_port_and_one_keeps_its_own(tmp_path, options):
    port = free_port()
    ports = sweep(tmp_path, port, 4, *options)
    assert len(set(ports)) == 4
    assert port in ports


def test_a_claim_ends_with_its_job(tmp_path):
    port = free_port()
    assert sweep(tmp_path, port, 1) + sweep(tmp_path, port, 1) == [port, port]
