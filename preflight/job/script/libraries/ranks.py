"""How a script asks for its rank, and for the number of GPUs."""

from typing import Any

from preflight.job.script.flow import LibraryCall
from preflight.job.script.interpreter import Interpreter
from preflight.job.script.modules import MODELLED
from preflight.job.script.values import (
    ABSENT,
    UNKNOWN,
    LibraryObject,
    fold_constant,
)

RANKS = ("global_rank", "process_index", "get_rank", "RANK")
LOCAL_RANKS = ("local_rank", "local_process_index", "get_local_rank", "LOCAL_RANK")
IS_FIRST = ("is_main_process", "is_world_process_zero", "is_global_zero")
IS_FIRST_ON_NODE = ("is_local_main_process", "is_local_process_zero", "should_save")
GROUP_TESTS = ("torch.distributed.is_initialized", "torch.distributed.is_available")


def handle_call(reader: Interpreter, call: LibraryCall) -> Any:
    if call.target.name == "torch.cuda.device_count":
        return reader.device_count()
    if call.target.name in GROUP_TESTS and reader.rank is not UNKNOWN:
        return True
    return ABSENT


def handle_attribute(reader: Interpreter, owner: LibraryObject, name: str) -> Any:
    if name == "local_rank" and owner.library not in MODELLED:
        return ABSENT  # a flag of that name may stay -1 everywhere
    if name in RANKS:
        return reader.rank
    if name in LOCAL_RANKS:
        return reader.local_rank
    if name in IS_FIRST:
        return fold_constant(lambda rank: rank == 0, reader.rank)
    if name in IS_FIRST_ON_NODE:
        return fold_constant(lambda rank: rank == 0, reader.local_rank)
    return ABSENT
