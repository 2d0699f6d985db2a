"""What a job needs, as ranges: its tensors, and what surrounds them."""

from typing import NamedTuple

from preflight.core.findings import Status
from preflight.core.text import GiB
from preflight.facts.workload import Workload
from preflight.memory import gpu, host
from preflight.memory.favourable import favourable, favourable_readings
from preflight.memory.gpu import Parts, total
from preflight.memory.setup import Setup, setup_of
from preflight.memory.states import states_of


class Range(NamedTuple):
    """Bytes. `low` takes every unknown favourably; `high` takes our reading, with unfavourable overheads."""

    low: int
    expected: int
    high: int

    def within(self, room: float) -> Status:
        """Judge this need against what is free."""
        if self.low > room:
            return Status.FAIL
        if self.high > room:
            return Status.WARN
        return Status.PASS


class GpuNeed(NamedTuple):
    """What one rank needs of its GPU."""

    allocated: int  # as torch.cuda.max_memory_allocated() would say
    free: Range  # what the card must have free
    phase: str  # when the peak comes
    parts: dict[str, int]  # of `free.expected`
    phases: dict[str, int]  # what is allocated at the peak of each


class HostNeed(NamedTuple):
    """What one node needs of its RAM, in each phase."""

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
ONE_PASS = ("sft", "classification", "reward")  # objectives that keep one forward pass of each sequence


def is_rough(workload: Workload) -> bool:
    """Tell whether the activations are those of a look-alike."""
    return not workload.shape.modelled or workload.training.objective not in ONE_PASS


def gpu_need(workload: Workload, *, with_low: bool = True) -> GpuNeed:
    """Estimate what a rank needs of its GPU. Leaving out the low end halves the work."""
    phases = gpu.phases(setup_of(workload))
    peak = max(phases, key=lambda name: total(phases[name]))
    parts = {name: int(size) for name, size in phases[peak].items()}
    allocated = sum(parts.values())
    least = _least_allocated(workload) if with_low else 0
    most = max(_most_allocated(workload, each) for each in phases.values())
    free = _with_gpu_overheads(workload, least, allocated, most)
    parts["overhead"] = free.expected - allocated
    totals = {name: int(total(each)) for name, each in phases.items()}
    return GpuNeed(allocated, free, peak, parts, totals)


def bare_save_need(workload: Workload) -> Range:
    """Estimate what each card must have free for FSDP 1's state_dict() without offload_to_cpu."""
    least = total(gpu.bare_save(setup_of(favourable(workload))))
    allocated = total(gpu.bare_save(setup_of(workload)))
    return _with_gpu_overheads(workload, least, allocated, allocated)


def host_need(workload: Workload) -> HostNeed:
    """Estimate what a node needs of its RAM."""
    setup = setup_of(workload)
    least = setup_of(favourable(workload, for_host=True))
    workers = workload.training.loader_workers
    models = 2 if setup.second_model else 1
    load = max(models * host.loading(setup), host.preparing(setup))
    train = _host_training(setup, least)
    save = sum(host.gathered(setup)) or host.written(setup)
    # An adapter may be gathered without the frozen weights, and a script may save no optimizer.
    least_save = host.gathered(least).weights if least.full else 0
    return HostNeed(
        load=_with_processes(workload, host.loading(least), load, load * (1 + FRAGMENTATION), workers=0),
        train=_with_processes(workload, train.low, train.expected, train.high, workers),
        save=_with_processes(workload, train.low + least_save, train.expected + save, train.high + save, workers),
    )


def _range(low: float, expected: float, high: float) -> Range:
    return Range(int(min(low, expected)), int(expected), int(high))


def _least_allocated(workload: Workload) -> float:
    """Count what is surely allocated."""
    return min(_surely_allocated(workload, setup_of(reading)) for reading in favourable_readings(workload))


def _surely_allocated(workload: Workload, setup: Setup) -> float:
    """Count what is surely allocated in one reading of the job."""
    if setup.zero:  # its buckets and temporaries have not been measured on a GPU
        states = states_of(setup)
        return states.weights + states.optimizer + states.held_gradients + setup.trainable * states.gradient
    shares = dict.fromkeys(gpu.PARTS, SURE)
    shares.update(activations=SURE_ACTIVATIONS, logits=SURE_ACTIVATIONS, buffers=SURE_ACTIVATIONS)
    if not _buffers_are_sure(workload):
        shares["buffers"] = 0
    peaks = []
    for parts in gpu.phases(setup).values():
        peaks.append(sum(size * shares[name] for name, size in parts.items()))
    return max(peaks)


def _buffers_are_sure(workload: Workload) -> bool:
    """Tell whether buffers count in the low end: a loop of the user's own may give DDP no buckets of its own."""
    training = workload.training
    wrapper_is_known = workload.described or (training.uses_trainer and training.certain("strategy"))
    return wrapper_is_known and workload.shape.modelled


def _most_allocated(workload: Workload, parts: Parts) -> float:
    """Add up a phase, with a look-alike's activations counted twice."""
    if is_rough(workload):
        return total(parts) + (parts["activations"] + parts["logits"])
    return total(parts)


def _with_gpu_overheads(workload: Workload, least: float, allocated: float, most: float) -> Range:
    """Add the CUDA context, NCCL and fragmentation to the tensors."""
    expected = allocated * (1 + FRAGMENTATION) + CONTEXT.expected
    high = most * (1 + _worst_fragmentation(workload)) + CONTEXT.high
    if workload.world > 1:
        expected += NCCL.expected
        high += NCCL.high
    return _range(least + CONTEXT.low, expected, high)


def _worst_fragmentation(workload: Workload) -> float:
    if workload.expandable_segments:
        return FRAGMENTATION
    if workload.training.strategy in ("fsdp", "zero3"):
        return WORST_WHEN_SHARDED
    return WORST_FRAGMENTATION


def _with_processes(workload: Workload, low: float, expected: float, high: float, workers: int) -> Range:
    """Add what each rank's process and its loader workers take to the tensors."""
    process = CPU_PROCESS if workload.on_cpu else PROCESS
    return _range(
        low + workload.ranks * (process.low + workers * WORKER.low),
        expected + workload.ranks * (process.expected + workers * WORKER.expected),
        high + workload.ranks * (process.high + workers * WORKER.high),
    )


def _host_training(setup: Setup, least: Setup) -> Range:
    """Count the tensors that the host holds during training."""
    workload = setup.workload
    if workload.on_cpu:
        allocated = gpu_need(workload, with_low=False).allocated * workload.ranks
        return _range(_least_allocated(workload) * workload.ranks, allocated, allocated * (1 + WORST_FRAGMENTATION))
    offloaded = sum(host.offloaded(setup))
    return _range(host.offloaded(least).states, offloaded, offloaded * WORST_OFFLOAD)
