"""What a job needs, as ranges: its tensors, and what surrounds them."""

from typing import NamedTuple

from preflight.core.findings import Status
from preflight.core.text import GiB
from preflight.facts.workload import Workload
from preflight.memory import gpu, host
from preflight.memory.favourable import favourable
from preflight.memory.gpu import Parts, total
from preflight.memory.setup import Setup, setup_of
from preflight.memory.states import states_of


class Range(NamedTuple):
    """Bytes. `low` takes every unknown favourably; `high` takes our reading, with unfavourable overheads."""

    low: int
    expected: int
    high: int

    def within(self, room: float) -> Status:
        return Status.FAIL if self.low > room else Status.WARN if self.high > room else Status.PASS


class GpuNeed(NamedTuple):
    """For one rank."""

    allocated: int  # as torch.cuda.max_memory_allocated() would say
    free: Range  # what the card must have free
    phase: str  # when the peak comes
    parts: dict[str, int]  # of `free.expected`
    phases: dict[str, int]  # what is allocated at the peak of each


class HostNeed(NamedTuple):
    """For one node."""

    load: Range
    train: Range
    save: Range


# Allowances for what no tensor shows. docs/memory.md gives their grounds.
CONTEXT = Range(GiB // 4, GiB // 2, GiB)
NCCL = Range(0, GiB // 2, GiB)
PROCESS = Range(GiB // 5, GiB, 2 * GiB)
CPU_PROCESS = Range(GiB // 5, GiB // 2, GiB)
WORKER = Range(0, GiB // 10, GiB // 4)
FRAGMENTATION = 0.05
WORST_FRAGMENTATION, WORST_WHEN_SHARDED = 0.15, 0.25
WORST_OFFLOAD = 1.5
SURE, SURE_ACTIVATIONS = 0.98, 0.85  # the shares that `low` counts, for the errors seen in traces


def _range(low: float, expected: float, high: float) -> Range:
    return Range(int(min(low, expected)), int(expected), int(high))


def is_rough(workload: Workload) -> bool:
    """Whether the activations are those of a look-alike."""
    return not workload.shape.modelled or workload.training.objective != "sft"


def _least(workload: Workload) -> float:
    """What is surely allocated."""
    setup = setup_of(favourable(workload))
    if setup.zero:  # its buckets and temporaries have not been measured on a GPU
        states = states_of(setup)
        return states.weights + states.optimizer + states.held_gradients + setup.trainable * states.gradient
    # A loop of the user's own may give DDP no buckets apart from the gradients.
    seen = workload.described or (workload.training.uses_trainer and workload.training.certain("strategy"))
    share = dict.fromkeys(("activations", "logits", "buffers"), SURE_ACTIVATIONS)
    share["buffers"] *= seen and workload.shape.modelled
    phases = gpu.phases(setup).values()
    return max(sum(size * share.get(name, SURE) for name, size in parts.items()) for parts in phases)


def _overheads(workload: Workload, least: float, allocated: float, most: float) -> Range:
    sharded = workload.training.strategy in ("fsdp", "zero3")
    slack = WORST_WHEN_SHARDED if sharded else WORST_FRAGMENTATION
    slack = FRAGMENTATION if workload.expandable_segments else slack
    talks = workload.world > 1
    return _range(
        least + CONTEXT.low,
        allocated * (1 + FRAGMENTATION) + CONTEXT.expected + NCCL.expected * talks,
        most * (1 + slack) + CONTEXT.high + NCCL.high * talks,
    )


def _widened(workload: Workload, parts: Parts) -> float:
    return total(parts) + (parts["activations"] + parts["logits"]) * is_rough(workload)


def gpu_need(workload: Workload, *, with_low: bool = True) -> GpuNeed:
    phases = gpu.phases(setup_of(workload))
    phase = max(phases, key=lambda name: total(phases[name]))
    parts = {name: int(size) for name, size in phases[phase].items()}
    allocated = sum(parts.values())
    most = max(_widened(workload, each) for each in phases.values())
    free = _overheads(workload, _least(workload) if with_low else 0, allocated, most)
    parts["overhead"] = free.expected - allocated
    return GpuNeed(allocated, free, phase, parts, {name: int(total(each)) for name, each in phases.items()})


def bare_save_need(workload: Workload) -> Range:
    """What each card must have free for FSDP 1's state_dict() without offload_to_cpu."""
    least, allocated = (total(gpu.bare_save(setup_of(each))) for each in (favourable(workload), workload))
    return _overheads(workload, least, allocated, allocated)


def host_need(workload: Workload) -> HostNeed:
    setup, least = setup_of(workload), setup_of(favourable(workload, for_host=True))
    process = CPU_PROCESS if workload.on_cpu else PROCESS

    def among_processes(low: float, expected: float, high: float, workers: int = 0) -> Range:
        sizes = zip((low, expected, high), process, WORKER, strict=True)
        return _range(*(size + workload.ranks * (own + workers * each) for size, own, each in sizes))

    load = max(host.loading(setup) * (1 + setup.second_model), host.preparing(setup))
    train, workers = _training(setup, least), workload.training.loader_workers
    save = sum(host.gathered(setup)) or host.written(setup)
    # An adapter may be gathered without the frozen weights, and a script may save no optimizer.
    least_save = host.gathered(least)[0] * least.full
    return HostNeed(
        load=among_processes(host.loading(least), load, load * (1 + FRAGMENTATION)),
        train=among_processes(*train, workers),
        save=among_processes(train.low + least_save, train.expected + save, train.high + save, workers),
    )


def _training(setup: Setup, least: Setup) -> Range:
    workload = setup.workload
    if workload.on_cpu:
        allocated = gpu_need(workload, with_low=False).allocated * workload.ranks
        return _range(_least(workload) * workload.ranks, allocated, allocated * (1 + WORST_FRAGMENTATION))
    offloaded = sum(host.offloaded(setup))
    return _range(host.offloaded(least)[0], offloaded, offloaded * WORST_OFFLOAD)
