"""Whether a job fits in the memory that it may take."""

from typing import NamedTuple

from preflight.facts.workload import Workload
from preflight.memory.estimate import gpu_need, host_need

LARGEST_BATCH = 4096


class MemoryBudget(NamedTuple):
    """The bytes that the job may take. What is None is not judged."""

    gpu: int | None = None  # on each
    host: int | None = None  # on each node, while it loads and trains
    save: int | None = None  # on the first node, while it saves

    def for_steps(self, workload: Workload) -> "MemoryBudget":
        """Keep the part that a training step draws on."""
        if workload.on_cpu:
            return MemoryBudget(self.gpu, self.host)
        return MemoryBudget(gpu=self.gpu)


def whole_budget(gpu: int | None, ram: int | None) -> MemoryBudget:
    """Make the budget of a job that must load, train and save."""
    return MemoryBudget(gpu=gpu, host=ram, save=ram)


def fits(workload: Workload, budget: MemoryBudget) -> bool:
    """Tell whether the memory checks would pass, with nothing tight."""
    if budget.gpu is not None and gpu_need(workload, with_low=False).free.high > budget.gpu:
        return False
    if budget.host is None and budget.save is None:
        return True
    need = host_need(workload)
    if budget.host is not None and max(need.load.high, need.train.high) > budget.host:
        return False
    return budget.save is None or need.save.expected <= budget.save


def largest_micro_batch(workload: Workload, budget: MemoryBudget) -> int:
    """Find the largest micro batch that fits: 0 where not even one sequence does."""
    budget = budget.for_steps(workload)
    fitting, too_large = 0, LARGEST_BATCH + 1
    while too_large - fitting > 1:
        middle = (fitting + too_large) // 2
        if fits(workload.with_training(micro_batch=middle), budget):
            fitting = middle
        else:
            too_large = middle
    return fitting
