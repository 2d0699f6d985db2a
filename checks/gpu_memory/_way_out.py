"""How a rank that is too large for its GPU might run after all."""

from preflight.core.findings import Status
from preflight.facts.script import Script
from preflight.knowledge import versions
from preflight.memory.room import SPREADING, free_of, possible_file_cache

from .._gpus import DEVICES, may_set
from ._demand import GpuDemand


def way_out(demand: GpuDemand, script: Script | None) -> str:
    """Say how a rank that needs more than its GPU has free might still run. Empty if it can't, or if it fits."""
    if demand.status is not Status.FAIL:
        return ""
    workload, used, memory, need = demand.workload, demand.used, demand.memory, demand.need.free.low
    if demand.gpus.wsl:
        return "Under WSL, Windows may serve the rest from host RAM instead, which is many times slower."
    if not workload.training.certain("model"):
        return f"That is if it trains {workload.model.name}, which the script was not seen to load."
    if all(free_of(gpu) + possible_file_cache(gpu) >= need for gpu in used):
        driver = versions.DRIVER_EVICTS_FILE_CACHE.since
        return f"That may be file cache, which drivers before R{driver} don't always evict."
    unified = any(gpu.unified for gpu in used)
    if unified and memory and need * len(used) <= memory.available:
        return "The machine has that much, if the GPU's share isn't counted against the cgroup."
    return _way_onto_other_gpus(demand, script)


def _way_onto_other_gpus(demand: GpuDemand, script: Script | None) -> str:
    job, workload, gpus, need = demand.job, demand.workload, demand.gpus, demand.need.free.low
    training, visible = workload.training, gpus.visible_to(job)
    roomy = [gpu for gpu in gpus.devices if free_of(gpu) >= need]
    enough_have_room = len(roomy) >= len(demand.used)
    if enough_have_room and not gpus.order_known(job.env):
        return "Among GPUs of several models, CUDA may give it another."
    if enough_have_room and may_set(script, DEVICES):
        return f"The script may set {DEVICES} to other GPUs, which have room."
    own_loop = not (training.uses_trainer or job.framework or workload.described)
    if own_loop and workload.ranks == 1 and any(free_of(gpu) >= need for gpu in visible):
        return "The script may pick another GPU, which has room."
    placement_guessed = "device_map" in training.sources and not training.certain("device_map")
    may_spread = placement_guessed or training.device_map in SPREADING
    if may_spread and sum(map(free_of, visible)) >= need * workload.ranks:
        return "Its device_map may spread the model over the visible GPUs, which together have room."
    return ""
