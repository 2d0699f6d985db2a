"""Measures how a whole check's CPU time grows with the processes, sockets and packages of the machine.

    python -m benchmarks.scaling

It needs root: the crowds are made on a simulated machine, and end with it.
"""

import contextlib
import os
import resource
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

JOB = "preflight check --timeout 600 -- torchrun --nproc_per_node=8 train.py $JOB --bf16 True --fsdp full_shard"
PORT = 29500
ROUNDS = 5
SOCKETS_EACH = 500  # in one process


@contextlib.contextmanager
def sleepers() -> Iterator[list["subprocess.Popen[bytes]"]]:
    started: list[subprocess.Popen[bytes]] = []
    try:
        yield started
    finally:
        for each in started:
            each.kill()
        for each in started:
            each.wait()


@contextlib.contextmanager
def processes(count: int) -> Iterator[None]:
    with sleepers() as started:
        started += (subprocess.Popen(["sleep", "1d"]) for _ in range(count))
        yield


@contextlib.contextmanager
def sockets(count: int) -> Iterator[None]:
    """Both ends of connections on loopback, held by other processes."""
    with sleepers() as started:
        for _ in range(count // SOCKETS_EACH):
            with socket.create_server(("127.0.0.1", 0)) as server, contextlib.ExitStack() as ours:
                ends = []
                for _ in range(SOCKETS_EACH // 2):
                    near = socket.create_connection(server.getsockname())
                    ends += map(ours.enter_context, (near, server.accept()[0]))
                started.append(subprocess.Popen(["sleep", "1d"], pass_fds=[end.fileno() for end in ends]))
        yield


@contextlib.contextmanager
def packages(count: int) -> Iterator[None]:
    """On PYTHONPATH, so that both the job's Python and the search for plugins meet them."""
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            Path(folder, f"package{number}").mkdir()
            (metadata := Path(folder, f"package{number}-1.0.dist-info")).mkdir()
            (metadata / "METADATA").write_text(f"Name: package{number}\nVersion: 1.0\n")
            if number % 4 == 0:
                (metadata / "entry_points.txt").write_text(f"[console_scripts]\nrun{number} = package{number}:main\n")
        os.environ["PYTHONPATH"] = folder
        yield
        del os.environ["PYTHONPATH"]


def cost(port_busy: bool = False) -> float:
    """The least CPU time of several checks, their children included."""
    times = []
    with socket.create_server(("", PORT)) if port_busy else contextlib.nullcontext():
        for _ in range(ROUNDS):
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            report = subprocess.run(shlex.split(os.path.expandvars(JOB)), capture_output=True, text=True).stdout
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
            assert "passed" in report and (f"held by pid {os.getpid()}" in report) == port_busy, report
            times.append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
    return min(times)


def measure() -> None:
    print(f"{'CPU seconds':20}{'port free':>10}{'port busy':>10}")
    crowds = [(processes, 0), (processes, 500), (processes, 5000), (sockets, 5000), (sockets, 50_000)]
    for crowd, count in [*crowds, (packages, 300), (packages, 3000)]:
        with crowd(count):
            name = f"{count:,} {crowd.__name__}" if count else "an empty machine"
            print(f"{name:20}{cost():10.3f}{cost(port_busy=True):10.3f}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["--inside"]:
        sys.exit(measure())
    from tests.support import rig

    line = shlex.join([sys.executable, os.path.abspath(__file__), "--inside"])
    sys.exit(rig.obstacle() or rig.enter(rig.resolve({"like": "a100-node"}), line).returncode)
