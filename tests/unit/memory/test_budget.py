"""Whether a job fits in a budget."""

from preflight.core.text import GiB
from preflight.memory.budget import MemoryBudget, fits, largest_micro_batch
from tests.support.workloads import workload


def test_the_largest_micro_batch_fits_and_the_next_does_not():
    room, settings = MemoryBudget(gpu=40 * GiB), {"tuning": "lora", "gradient_checkpointing": True}
    largest = largest_micro_batch(workload(**settings), room)
    assert [fits(workload(**settings, micro_batch=largest + more), room) for more in (0, 1)] == [True, False]
