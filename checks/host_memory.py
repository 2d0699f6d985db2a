"""host-memory: the node's ranks fit in the RAM that this process may use."""

import math
from collections.abc import Iterator
from dataclasses import replace

from preflight.core.edits import Edit
from preflight.core.findings import Fault, Finding, Status, flagged, passed
from preflight.core.plugins import check
from preflight.core.text import GiB, count, size
from preflight.facts.batch import Submission
from preflight.facts.gpus import Gpus
from preflight.facts.host import Host, HostMemory
from preflight.facts.job import Job
from preflight.facts.workload import Workload
from preflight.memory import host
from preflight.memory.assumptions import assumptions
from preflight.memory.estimate import Range, host_need
from preflight.memory.room import least_free, share
from preflight.memory.setup import loaded_dtype, setup_of
from preflight.memory.unfavourable import deciding_guesses, without
from preflight.memory.unmodelled import affecting

from ._memory import FixSteps, figures, host_room, needs, not_modelled, offer, resting_on, settling, undecided
from ._request import request_findings

KILL = "kill a rank: exitcode -9 (SIGKILL), no traceback"


@check("host-memory")
def node_fits(
    job: Job, workload: Workload, memory: HostMemory, gpus: Gpus | None, machine: Host | None
) -> Iterator[Finding]:
    """Loading on every local rank, and offload, must fit in the available RAM and under every cgroup limit."""
    phases = _modelled_phases(workload)
    gap = not_modelled(workload, "load") or not_modelled(workload, "train")
    if gap and not phases:
        yield gap
        return
    free, with_swap = memory.headroom, memory.headroom_with_swap
    phase = max(phases, key=lambda name: (phases[name].low > with_swap, phases[name].high))
    peak = phases[phase]
    # A task may have a limit of its own, or share one.
    certain = peak.low > with_swap and workload.training.certain("model") and not job.per_task
    doubt = undecided(workload)
    if peak.within(free) is Status.PASS:
        summary = share(peak.expected, free)
        if gap:
            summary = f"{phase} takes {summary}; {gap.summary}"
        finding = _only_if_guessed_right(workload, free) or passed(summary, notable=True)
    elif doubt and not certain:
        finding = doubt
    else:
        fix = [*_smallest_change(job, workload, memory, gpus), *_more_ram(peak, memory, machine, job)]
        finding = _shortage(workload, memory, phase, peak, fix, certain)
        if job.allocation and memory.binding:
            given = f"{job.allocation.memory_source} gives {size(free)}"
            finding = replace(finding, summary=f"{phase} {needs(peak, free)}; {given}", fault="job")
    need = host_need(workload)
    data = {**figures(peak, free), "load": need.load.expected, "train": need.train.expected}
    yield replace(finding, data=data, notes=tuple(assumptions(workload)))


@check("host-memory")
def available_memory(job: Job | None, memory: HostMemory) -> Iterator[Finding]:
    """With no job: what is available."""
    if job is None:
        data = {"free": memory.headroom, "total": memory.total}
        yield passed(f"{host_room(memory)}, of {size(memory.total)}", data=data, notable=True)


@check("host-memory")
def request_fits_a_node(submission: Submission | None) -> Iterator[Finding]:
    yield from request_findings(submission, "host-memory")


def _modelled_phases(workload: Workload) -> dict[str, Range]:
    """Give the need of each phase whose estimate holds for this job."""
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
    return resting_on(workload, fields, summary, f"the kernel may {KILL}")


def _shortage(workload: Workload, memory: HostMemory, phase: str, peak: Range, fix: FixSteps, certain: bool) -> Finding:
    cause = f"{_reason(workload, phase)} The kernel {'would' if certain else 'may'} {KILL}."
    if memory.swap_free and memory.headroom_with_swap >= max(peak.low, memory.headroom + GiB):
        cause += " Swap may carry it through, slowly."
    if not certain:
        fix = settling(workload) + fix
    held_by_others = _is_held_by_others(peak, memory)
    only_the_cgroup_is_short = memory.binding is not None and peak.high <= memory.available
    fault: Fault = "environment" if held_by_others or only_the_cgroup_is_short else "job"
    return flagged(
        f"{phase} {needs(peak, memory.headroom)}; {host_room(memory)}",
        certain=certain,
        cause=cause,
        fix=fix,
        fault=fault,
        transient=held_by_others,
    )


def _is_held_by_others(need: Range, memory: HostMemory) -> bool:
    """Tell whether the job would fit but for other processes, which hold a good part of what it needs."""
    ceiling = memory.binding.limit if memory.binding else memory.total
    return need.high <= ceiling and ceiling - memory.headroom > need.high / 4


def _reason(workload: Workload, phase: str) -> str:
    """Say what takes the RAM in this phase."""
    setup, ranks = setup_of(workload), count(workload.ranks, "rank")
    offloaded, loading = sum(host.offloaded(setup)), host.loading(setup)
    if phase == "training" and workload.on_cpu:
        return f"{ranks} would train in host RAM."
    if phase == "training" and offloaded:
        return f"Offload keeps {size(offloaded)} in host RAM."
    if phase == "loading" and host.preparing(setup) > loading:
        return "Before FSDP shards the weights, accelerate makes an fp32 copy of them on the host."
    if phase == "loading" and host.fills_zeros(workload):
        return "In this transformers, every rank holds a whole model in spite of cpu_ram_efficient_loading."
    if phase == "loading" and loading:
        loaders = host.loaders(setup)
        amount = size(loading / loaders)
        if loaders > 1:
            amount += " each"
        return f"{count(loaders, 'rank')} would load the model in {loaded_dtype(workload)}, at {amount}."
    return f"{ranks} would run, each with its own copy of torch."


def _smallest_change(job: Job, workload: Workload, memory: HostMemory, gpus: Gpus | None) -> FixSteps:
    """Offer what makes the whole job fit or, failing that, what lets it load and train in this RAM."""
    from preflight.memory.budget import MemoryBudget, whole_budget
    from preflight.memory.suggest import suggestions

    whole = whole_budget(least_free(job, workload, gpus, memory), memory.headroom)
    for budget in (whole, MemoryBudget(host=memory.headroom)):
        for suggestion in suggestions(workload, job, budget):
            if not suggestion.more_gpus:  # more ranks only take more of the host's RAM
                return offer(suggestion, suggestion.host)
    return []


def _more_ram(need: Range, memory: HostMemory, machine: Host | None, job: Job) -> FixSteps:
    """Say how to get more RAM, from where the user is."""
    if job.allocation and memory.binding and need.expected <= memory.available:
        wanted = min(math.ceil(need.high / GiB), memory.total // GiB)
        return [f"Ask for {wanted} GiB on each node:", Edit("memory_per_node", wanted)]
    return [_more_ram_here(need, memory, machine)]


def _more_ram_here(need: Range, memory: HostMemory, machine: Host | None) -> str:
    limit = memory.binding
    if _is_held_by_others(need, memory):
        used = limit.used if limit else memory.total - memory.available
        return f"Other processes hold {size(used)}; to see which:\n  ps -eo rss,pid,user,args --sort=-rss | head"
    if not limit or need.expected > memory.available:
        return f"As it stands, the job needs a machine with about {size(need.high)} available."
    wanted = math.ceil((need.high + limit.used) / GiB)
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
