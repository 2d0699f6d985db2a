"""Answers the calls of `torch.cuda`.

The job's own code is told that it has a GPU for each rank, so that it goes the way that it would on the real node.
Installed libraries are told that there is none, so that they load no kernels.
"""

from __future__ import annotations

import collections
import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ..patching import wrap
from ..plan import PLAN
from .common import answer, is_job_code, stand_in_for

# A likely GPU, for scripts that print theirs or choose a precision by it.
MEMORY = 80 * 2**30
CAPABILITY = (8, 0)
NAME = "stand-in GPU"

DO_NOTHING = (
    *("set_device", "synchronize", "init", "ipc_collect", "set_stream", "set_per_process_memory_fraction"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"),
    *("reset_accumulated_memory_stats", "set_rng_state", "set_rng_state_all"),
)
MEASURES = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved", "utilization")
TENSOR_TYPES = ("Float", "Double", "Long", "Int", "Short", "Byte", "Char", "Bool")


# "Cuda" in these names tells whoever reads an AttributeError that the real class may have had the attribute.
class CudaDeviceProperties(NamedTuple):
    name: str = NAME
    total_memory: int = MEMORY
    major: int = CAPABILITY[0]
    minor: int = CAPABILITY[1]
    multi_processor_count: int = 108


class CudaEvent:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _do_nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    record = wait = synchronize = _do_nothing

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: CudaEvent) -> float:
        return 1.0  # scripts divide by it


class CudaStream(CudaEvent):
    cuda_stream = 0
    wait_stream = wait_event = __enter__ = __exit__ = CudaEvent._do_nothing

    def record_event(self, event: CudaEvent | None = None) -> CudaEvent:
        return event or CudaEvent()


def patch(torch: Any) -> None:
    cuda = torch.cuda
    _answer_by_caller(cuda, "is_available", job=True, library=False)
    _answer_by_caller(cuda, "device_count", job=PLAN.ranks, library=0)
    _answer_by_caller(cuda, "is_bf16_supported", job=True, library=False)
    answers = {
        **dict.fromkeys(DO_NOTHING),
        **dict.fromkeys(MEASURES, 1),  # scripts divide by them
        "get_device_name": NAME,
        "get_device_capability": CAPABILITY,
        "get_device_properties": CudaDeviceProperties(),
        "mem_get_info": (MEMORY, MEMORY),
        "memory_stats": collections.defaultdict(lambda: 1),
        "memory_summary": "",
        "current_stream": CudaStream(),
        "default_stream": CudaStream(),
        "stream": contextlib.nullcontext(),
        "get_rng_state": torch.get_rng_state(),
        "get_rng_state_all": [torch.get_rng_state()],
        "is_current_stream_capturing": False,
    }
    for name, value in answers.items():
        for module in (cuda, cuda.random, cuda.memory):
            answer(module, name, value)
    wrap(cuda, "current_device", lambda original: int(os.environ.get("LOCAL_RANK", "0")))
    wrap(cuda, "_lazy_init", _refuse)
    for name in ("__init__", "__enter__", "__exit__"):
        answer(cuda.device, name, None)
    for name in ("range_push", "range_pop", "mark"):
        answer(cuda.nvtx, name, None)
    answer(cuda.nccl, "version", (2, 27, 0))
    cuda.Event = CudaEvent
    cuda.Stream = CudaStream
    for kind in TENSOR_TYPES:
        setattr(cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))
    cuda.HalfTensor = cuda.BFloat16Tensor = torch.FloatTensor
    if hasattr(torch, "accelerator"):
        for name in ("set_device_index", "set_device_idx", "synchronize"):
            answer(torch.accelerator, name, None)
        _answer_by_caller(torch.accelerator, "is_available", job=True, library=False)
        _answer_by_caller(torch.accelerator, "device_count", job=PLAN.ranks, library=0)
        _answer_by_caller(torch.accelerator, "current_accelerator", job=torch.device("cpu"), library=None)
    answer(torch._C, "_get_accelerator", torch.device("cpu"))


def _answer_by_caller(owner: Any, name: str, job: Any, library: Any) -> None:
    def reply(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not is_job_code(sys._getframe(2)):  # past `wrap`
            return library
        stand_in_for("CUDA")
        return job

    wrap(owner, name, reply)


def _refuse(original: Callable[..., Any]) -> None:
    """Keep the run off any GPU that is here, since another job has it."""
    stand_in_for("CUDA")
    raise RuntimeError("this call needs a CUDA GPU, and the smoke run has no stand-in for it")
