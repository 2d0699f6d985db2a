"""Keeps the ranks on this machine and its share of the cores, and tells preflight where each of them waits."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from . import events, frames
from .patching import after_import, wrap
from .plan import PLAN

BEAT = 0.5  # seconds between two looks at a rank
BUSY = 0.1  # of a core. A rank that waits for another on the CPU uses next to none
# Where a rank stands while it waits for the others.
WAITING_IN = ("/torch/distributed/", "/torch/nn/parallel/", "/torch/autograd/", "/deepspeed/comm/")
_watched: set[int] = set()


def install() -> None:
    if PLAN.cores:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, PLAN.cores)
    after_import("torch.distributed.launcher.api", lambda module: wrap(module, "launch_agent", _launch_here))
    after_import("torch.distributed.distributed_c10d", _patch_groups)
    after_import("torch.distributed.algorithms.join", lambda module: wrap(module.Join, "__enter__", _allow_uneven))


def _patch_groups(module: Any) -> None:
    wrap(module, "init_process_group", _join)
    wrap(module, "destroy_process_group", _leave)


def _leave(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    events.record("left")
    return original(*args, **kwargs)


def _allow_uneven(original: Callable[..., Any], join: Any) -> Any:
    events.record("uneven")
    return original(join)


def _launch_here(original: Callable[..., Any], config: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make torch's agent the job's only one, whatever a file or a framework has told it of other nodes."""
    config.min_nodes = config.max_nodes = 1
    config.nproc_per_node = min(config.nproc_per_node, PLAN.ranks)
    config.max_restarts = 0
    config.rdzv_backend = "static"
    config.rdzv_endpoint = f"127.0.0.1:{PLAN.port}"
    config.rdzv_configs = {"rank": 0, "timeout": 60}
    config.local_addr = "127.0.0.1"
    return original(config, *args, **kwargs)


def _join(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if os.getpid() not in _watched:
        _watched.add(os.getpid())
        thread = (threading.get_ident(), os.path.realpath("/proc/thread-self"))
        threading.Thread(target=_watch, args=thread, daemon=True).start()
    result = original(*args, **kwargs)
    distributed = sys.modules["torch.distributed"]
    events.record("joined", rank=distributed.get_rank(), ranks=distributed.get_world_size())
    return result


def _watch(thread: int, in_proc: str) -> None:
    """Record each look at which this rank is still waiting for the others, at the same place as before."""
    last_place = None
    last_time = time.process_time()
    looks = 0
    while True:
        time.sleep(BEAT)
        frame = sys._current_frames().get(thread)
        place = [(id(each), each.f_lasti) for each in frames.outward(frame)]
        is_idle = time.process_time() - last_time < BUSY * BEAT and _sleeps(in_proc)
        if place == last_place and _is_waiting(frame, is_idle):
            looks += 1
            events.record("waiting", seconds=looks * BEAT, frames=frames.describe_running(frame))
        elif looks:
            looks = 0
            events.record("moving")
        del frame  # it would keep the job's tensors alive
        last_place, last_time = place, time.process_time()


def _sleeps(in_proc: str) -> bool:
    """Whether a thread sleeps. One that a busy machine starves, or that waits for a disk, doesn't."""
    try:
        with open(f"{in_proc}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2].startswith(b"S")
    except OSError:
        return False


def _is_waiting(frame: Any, is_idle: bool) -> bool:
    paths = [each.f_code.co_filename for each in frames.outward(frame)]
    innermost = next((path for path in paths if frames.owner(path) != "hook"), "")
    if is_idle and any(part in innermost for part in WAITING_IN):
        return True
    return PLAN.device == "cuda" and _gpu_is_held_up()


def _gpu_is_held_up() -> bool:
    """Whether this rank's GPU has work left. NCCL's calls return at once, so a rank waits at a later line."""
    cuda = sys.modules["torch"].cuda
    if not cuda.is_initialized():
        return False
    try:
        return not cuda.default_stream(int(os.environ.get("LOCAL_RANK", events.rank() or 0))).query()
    except (RuntimeError, AssertionError):
        return False
