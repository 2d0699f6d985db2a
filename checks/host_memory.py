"""Whether the node's ranks fit in the RAM that this process may use."""

from collections.abc import Iterator
from dataclasses import replace

from preflight.core.findings import Finding, Status, flagged, passed
from preflight.core.plugins import check
from preflight.core.text import GiB, count, size
from preflight.facts.gpus import Gpus
from preflight.facts.host import Host, HostMemory
from preflight.facts.job import Job
from preflight.facts.workload import Workload
from preflight.memory import host
from preflight.memory.assumptions import assumptions
from preflight.memory.estimate import Range, host_need
from preflight.memory.room import least_free, share
from preflight.memory.setup import loaded_dtype, setup_of
from preflight.memory.suggest import MemoryBudget
from preflight.memory.unfavourable import deciding_guesses, without
from preflight.memory.unmodelled import affecting

from ._memory import figures, host_room, needs, not_modelled, resting_on, settling, smallest_change, undecided


@check("host-memory")
def node_fits(
    job: Job, workload: Workload, memory: HostMemory, gpus: Gpus | None, machine: Host | None
) -> Iterator[Finding]:
    """Loading on every local rank, and offload, must fit in the available RAM and under every cgroup limit."""
    need, free = host_need(workload), memory.headroom
    needed = _modelled_phases(workload)
    gap = not_modelled(workload, "load") or not_modelled(workload, "train")
    if gap and not needed:
        yield gap
        return
    with_swap = memory.headroom_with_swap
    phase = max(needed, key=lambda name: (needed[name].low > with_swap, needed[name].high))
    peak = needed[phase]
    # A task may have a limit of its own, or share one.
    certain = peak.low > with_swap and workload.training.certain("model") and not job.per_task
    if peak.within(free) is Status.PASS:
        summary = f"{phase} takes {share(peak.expected, free)}; {gap.summary}" if gap else share(peak.expected, free)
        finding = _only_if_guessed_right(workload, free) or passed(summary, notable=True)
    elif not certain and (doubt := undecided(workload)):
        finding = doubt
    else:
        gpu = least_free(job, workload, gpus, memory)
        change = smallest_change(workload, job, MemoryBudget(gpu, free), MemoryBudget(host=free))
        ceiling = memory.binding.limit if memory.binding else memory.total
        by_others = peak.high <= ceiling and ceiling - free > peak.high / 4
        outcome = f"The kernel {'would' if certain else 'may'} kill a rank: exitcode -9 (SIGKILL), no traceback."
        swap = ""
        if memory.swap_free and with_swap >= max(peak.low, free + GiB):
            swap = " Swap may carry it through, slowly."
        finding = flagged(
            f"{phase} {needs(peak, free)}; {host_room(memory)}",
            certain=certain,
            cause=f"{_reason(workload, phase)} {outcome}{swap}",
            fix=settling(workload) * (not certain) + f"{change}\n{_more(peak, memory, machine, by_others)}".lstrip(),
            fault="environment" if by_others or (memory.binding and peak.high <= memory.available) else "job",
            transient=by_others,
        )
    data = {**figures(peak, free), "load": need.load.expected, "train": need.train.expected}
    yield replace(finding, data=data, notes=tuple(assumptions(workload)))


@check("host-memory")
def available_memory(job: Job | None, memory: HostMemory) -> Iterator[Finding]:
    """With no job: what is available."""
    if job is None:
        data = {"free": memory.headroom, "total": memory.total}
        yield passed(f"{host_room(memory)}, of {size(memory.total)}", data=data, notable=True)


def _modelled_phases(workload: Workload) -> dict[str, Range]:
    need, training = host_need(workload), workload.training
    phases = {}
    if not affecting(training, "load"):
        phases["loading"] = need.load
    if not affecting(training, "gpu" if workload.on_cpu else "train"):
        phases["training"] = need.train
    return phases


def _only_if_guessed_right(workload: Workload, free: int) -> Finding | None:
    def expected(reading: Workload) -> int:
        return max((need.expected for need in _modelled_phases(reading).values()), default=0)

    fields = deciding_guesses(workload, lambda reading: expected(reading) - free)
    if not fields:
        return None
    summary = share(expected(without(workload, fields)), free)
    return resting_on(workload, fields, summary, "the kernel may kill a rank: exitcode -9 (SIGKILL), no traceback")


def _reason(workload: Workload, phase: str) -> str:
    setup, ranks = setup_of(workload), count(workload.ranks, "rank")
    if phase == "training" and workload.on_cpu:
        return f"{ranks} would train in host RAM."
    if phase == "training" and (offloaded := sum(host.offloaded(setup))):
        return f"Offload keeps {size(offloaded)} in host RAM."
    if phase == "loading" and host.preparing(setup) > host.loading(setup):
        return "Before FSDP shards the weights, accelerate makes an fp32 copy of them on the host."
    if phase == "loading" and host.fills_zeros(workload):
        return "In this transformers, every rank holds a whole model in spite of cpu_ram_efficient_loading."
    if phase == "loading" and (loading := host.loading(setup)):
        loaders = host.loaders(setup)
        each = f"{size(loading / loaders)}{' each' * (loaders > 1)}"
        return f"{count(loaders, 'rank')} would load the model in {loaded_dtype(workload)}, at {each}."
    return f"{ranks} would run, each with its own copy of torch."


def _more(need: Range, memory: HostMemory, machine: Host | None, by_others: bool) -> str:
    """How to get more RAM, from where the user is."""
    limit = memory.binding
    if by_others:
        used = limit.used if limit else memory.total - memory.available
        return f"Other processes hold {size(used)}; to see which:\n  ps -eo rss,pid,user,args --sort=-rss | head"
    if not limit or need.expected > memory.available:
        return f"As it stands, the job needs a machine with about {size(need.high)} available."
    wanted = -(-(need.high + limit.used) // GiB)
    advice = f"The cgroup {limit.path} has a limit of {size(limit.limit)}. Ask for {wanted} GiB"
    if limit.throttles:
        return f"{advice}. That limit is memory.high, which stalls a job rather than kill it."
    if machine and machine.slurm_job:
        return f"{advice}:\n  #SBATCH --mem={wanted}G"
    if machine and machine.container == "kubernetes":
        return f"{advice}:\n  resources: {{limits: {{memory: {wanted}Gi}}}}"
    if machine and machine.container in ("docker", "podman"):
        return f"{advice}:\n  {machine.container} run --memory={wanted}g ..."
    return f"{advice}."
