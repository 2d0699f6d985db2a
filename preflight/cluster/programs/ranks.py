"""Runs this node's ranks of a rehearsal. One line of input starts an attempt, and the next one ends it.

torch is imported once and the ranks are forked, so that a retry costs no import. CUDA starts only in the ranks.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import glob
import json
import os
import resource
import select
import signal
import statistics
import sys
import tempfile
import threading
import time
from datetime import timedelta
from typing import IO, Any

ROUNDS = 5
ELEMENTS = {"nccl": 2**24, "gloo": 2**19}  # of four bytes
MATRIX = {"nccl": 4096, "gloo": 192}
NEVER = timedelta(hours=1)  # preflight keeps the time
SEGMENTS = "/dev/shm/nccl-*"
PR_SET_PDEATHSIG = 1
EVENTS = -1
attempting = threading.Lock()


def say(**event: object) -> None:
    """Tell preflight of an event, in one short write so that the lines of several ranks never mix."""
    os.write(EVENTS, json.dumps(event).encode() + b"\n")


def collectives(plan: dict[str, Any], rank: int, local_rank: int, store_file: IO[bytes]) -> None:
    """Go through the stages as one rank, and verify each result."""
    import torch
    import torch.distributed as dist

    backend = plan["backend"]
    world = plan["world"]
    if plan["store"]:
        address, port, prefix = plan["store"]
        store = dist.PrefixStore(prefix, dist.TCPStore(address, port, timeout=NEVER, wait_for_workers=False))
    else:
        store = dist.FileStore(f"/proc/self/fd/{store_file.fileno()}", world)

    def settle() -> None:
        if backend == "nccl":
            torch.cuda.synchronize()

    def timed(work: Any) -> float:
        settle()
        began = time.perf_counter()
        work()
        settle()
        return time.perf_counter() - began

    def verify(found: Any, expected: Any) -> None:
        wrong = int((found != expected).sum())
        if wrong:
            raise RuntimeError(f"wrong result in {wrong} of {found.numel()} values")

    say(rank=rank, stage="device")
    device = "cpu"
    if backend == "nccl":
        device = f"cuda:{local_rank}"
        torch.cuda.set_device(local_rank)
    # Whole numbers this small add up exactly in fp32, in any order.
    pattern = (torch.arange(ELEMENTS[backend], dtype=torch.int32, device=device) % 251).float()
    total = pattern * world + sum(each % 251 for each in range(world))

    say(rank=rank, stage="process group")
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=NEVER)

    say(rank=rank, stage="all-reduce")
    values = pattern[:1024] + rank % 251
    dist.all_reduce(values)
    verify(values, total[:1024])

    say(rank=rank, stage="all-gather")
    parts = [torch.zeros(1024, device=device) for _ in range(world)]
    dist.all_gather(parts, pattern[:1024] + rank)
    verify(torch.stack(parts), pattern[:1024] + torch.arange(world, device=device)[:, None])

    matrix = torch.ones(MATRIX[backend], MATRIX[backend], device=device)

    def multiply() -> None:
        for _repeat in range(10):
            _ = matrix @ matrix

    work_seconds = []
    reduce_seconds = []
    for _ in range(ROUNDS):
        say(rank=rank, stage="bandwidth")
        work_seconds.append(timed(multiply))
        values = pattern + rank % 251
        dist.all_reduce(torch.zeros(1, device=device))  # so that no rank's wait for another is timed
        reduce_seconds.append(timed(lambda values=values: dist.all_reduce(values)))
        verify(values, total)
    # As nccl-tests defines it [doc/PERFORMANCE.md].
    bandwidth = 4 * ELEMENTS[backend] / statistics.median(reduce_seconds) * 2 * (world - 1) / world
    say(rank=rank, stage="done", work_seconds=min(work_seconds), bus_bandwidth=bandwidth)


def be_rank(plan: dict[str, Any], local_rank: int, log: IO[bytes], store_file: IO[bytes]) -> None:
    """Run one rank, and stay until killed: if it left, the others would fail too, and hide which was first."""
    rank = plan["first"] + local_rank
    try:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        place = {"RANK": rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": plan["world"], "LOCAL_WORLD_SIZE": plan["ranks"]}
        os.environ.update({name: str(value) for name, value in place.items()}, **plan["env"])
        collectives(plan, rank, local_rank, store_file)
    except Exception as error:
        text = describe_error(error)
        could_befall_the_job = isinstance(error, RuntimeError) and "forked subprocess" not in text
        if could_befall_the_job:
            say(rank=rank, error=text[:300])
        else:
            say(rank=rank, stage="start", error=f"{type(error).__name__}: {text[:300]}")
    while True:
        signal.pause()


def describe_error(error: Exception) -> str:
    """Pick the line of an error that says most. NCCL's own words come last, under "Last error:"."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    if "Last error:" in lines[:-1]:
        return lines[-1]
    return lines[0]


def describe_end(status: int, log: IO[bytes]) -> str:
    """Say how a rank's process ended, with NCCL's last warning."""
    if os.WIFSIGNALED(status):
        end = f"killed by {signal.Signals(os.WTERMSIG(status)).name}"
    else:
        end = f"exit code {os.WEXITSTATUS(status)}"
    length = log.seek(0, os.SEEK_END)
    log.seek(max(length - 4096, 0))
    lines = log.read().decode(errors="replace").splitlines()
    warnings = [line.partition("NCCL WARN ")[2] for line in lines if "NCCL WARN " in line]
    if warnings:
        return f"{end} after: {warnings[-1][:300]}"
    return end


def remove_if_unused(path: str) -> None:
    """Remove a file of ours that no process, in any container, has open or mapped. Only then is a lease granted."""
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)) as file:
        if os.fstat(file.fileno()).st_uid == os.getuid():
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            os.unlink(path)


def remove_openmp_mark(pid: int) -> None:
    """Remove the file that the OpenMP of conda's torch leaves unless its process exits normally, as ours don't."""
    with contextlib.suppress(OSError):
        os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")


def attempt(plan: dict[str, Any]) -> None:
    """Fork the ranks and report those that die. At the next line of input, kill the rest and clean up."""
    segments = set(glob.glob(SEGMENTS))
    alive: dict[int, tuple[int, IO[bytes]]] = {}
    with contextlib.ExitStack() as files:
        store_file = files.enter_context(tempfile.TemporaryFile())
        try:
            for local_rank in range(plan["ranks"]):
                log: IO[bytes] = files.enter_context(tempfile.TemporaryFile())
                pid = os.fork()
                if pid == 0:
                    try:
                        be_rank(plan, local_rank, log, store_file)
                    finally:
                        os._exit(1)
                alive[pid] = plan["first"] + local_rank, log
            while not select.select([0], [], [], 0.05)[0]:
                for pid in list(alive):
                    ended, status = os.waitpid(pid, os.WNOHANG)
                    if ended:
                        rank, log = alive.pop(pid)
                        remove_openmp_mark(pid)
                        say(rank=rank, error=describe_end(status, log))
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            for pid in alive:
                os.kill(pid, signal.SIGKILL)
            for pid in alive:
                os.waitpid(pid, 0)
                remove_openmp_mark(pid)
            for path in set(glob.glob(SEGMENTS)) - segments:
                remove_if_unused(path)


def end_with_preflight() -> None:
    """Exit once our input closes, as it does however preflight ends. The main thread may be stuck in an import."""
    hangup = select.poll()
    hangup.register(0, 0)
    hangup.poll()
    with attempting:
        remove_openmp_mark(os.getpid())
        os._exit(0)


def main() -> None:
    global EVENTS
    EVENTS = os.dup(1)
    os.dup2(2, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGIO, signal.SIG_IGN)  # a broken lease sends it
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    threading.Thread(target=end_with_preflight, daemon=True).start()
    import torch.distributed  # noqa: F401

    remove_openmp_mark(os.getpid())
    orders = os.fdopen(0, "rb", buffering=0)  # a line in a buffer would not wake select
    while True:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        say(ready=True)
        line = orders.readline()
        if not line:
            os._exit(0)
        with attempting:
            attempt(json.loads(line))
        orders.readline()


if __name__ == "__main__":
    main()
