"""Whether a save fits in memory, so that a run doesn't die at its very end."""

from collections.abc import Iterator, Sequence

from preflight.core.edits import Fix
from preflight.core.findings import Finding, flagged, passed, unknown
from preflight.core.plugins import check
from preflight.core.text import size
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.host import HostMemory
from preflight.facts.job import Job
from preflight.facts.script import Save, Script
from preflight.facts.training import Training
from preflight.facts.workload import Workload
from preflight.knowledge import versions
from preflight.memory import host
from preflight.memory.estimate import Range, bare_save_need, gpu_need, host_need
from preflight.memory.room import cards, share, total_of
from preflight.memory.setup import setup_of
from preflight.memory.unmodelled import affecting, has_gpu_floor

from .._memory import figures, host_room, needs, not_modelled

GATHER_ON_THE_HOST = """\
Gather on rank 0's host instead, or save sharded state dicts. Before training, on the wrapped model:
  config = FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
  FSDP.set_state_dict_type(model, StateDictType.FULL_STATE_DICT, config)"""
NEWER_TRAINER = "Newer versions gather with offload_to_cpu:\n  pip install -U transformers"
SAVE_SHARDED = "Save sharded state dicts, and join them later with `accelerate merge-weights`"
KEEP_SHARDED = "Keep the checkpoint sharded, and join it on a larger machine with its zero_to_fp32.py:"
SMALLER_FILES = 'Write smaller files:\n  model.save_pretrained(..., max_shard_size="2GB")'


@check("checkpoint-save")
def save_fits_on_gpus(
    job: Job, workload: Workload, memory: HostMemory | None, gpus: Gpus | None, script: Script | None
) -> Iterator[Finding]:
    """What a save gathers must fit in the host's RAM, or on every GPU."""
    if finding := _too_large_for_the_gpus(job, workload, memory, gpus, script):
        yield finding


@check("checkpoint-save")
def save_fits(
    job: Job, workload: Workload, memory: HostMemory, gpus: Gpus | None, script: Script | None
) -> Iterator[Finding]:
    """What rank 0 gathers for a save must fit in the host's RAM."""
    training = workload.training
    if not _may_save(training, script) or _too_large_for_the_gpus(job, workload, memory, gpus, script):
        return
    need, free = host_need(workload), memory.headroom
    if job.node_rank:
        yield passed("saves are gathered on the first node")
    elif gap := not_modelled(workload, "save"):
        yield gap
    elif need.train.expected > free and not affecting(training, "train"):
        yield unknown("training itself doesn't fit in host RAM")
    elif need.save.expected <= free:
        yield passed(f"a save takes {share(need.save.expected, free)} of host RAM", data=figures(need.save, free))
    elif gpus and _cannot_train(workload, cards(job, workload, gpus, memory, None)):
        yield unknown("training itself doesn't fit on the GPUs")
    else:
        yield _too_large_for_the_host(job, workload, memory, need.save)


def _may_save(training: Training, script: Script | None) -> bool:
    if script is None or script.saves or script.unread:
        return True
    return training.uses_trainer or training.strategy != "ddp"


def _too_large_for_the_host(job: Job, workload: Workload, memory: HostMemory, need: Range) -> Finding:
    training = workload.training
    gathered = host.gathered(setup_of(workload))
    action = "copies a whole file of weights from its GPU"
    if gathered.weights:
        action = f"gathers {size(gathered.weights)} of weights"
    if gathered.optimizer:
        action += f" and {size(gathered.optimizer)} of optimizer states"
    surely_saves = training.uses_trainer and training.saves_checkpoints and training.certain("saves_checkpoints")
    surely_too_large = need.low > memory.headroom_with_swap and not affecting(training, "train")
    return flagged(
        f"a save {needs(need, memory.headroom)}; {host_room(memory)}",
        certain=surely_saves and surely_too_large and training.certain("model") and not job.per_task,
        cause=f"Rank 0 {action}. The kernel may kill it (exitcode -9) at the first save.",
        fix=_lighter_save(workload),
        data=figures(need, memory.headroom),
    )


def _lighter_save(workload: Workload) -> Fix:
    strategy = workload.training.strategy
    if strategy == "fsdp" and workload.described:  # no option of ours says how it saves
        return f"{SAVE_SHARDED}."
    from preflight.memory.placement import NO_GATHER_ON_SAVE, SHARDED_STATE_DICT

    if strategy == "fsdp":
        return [f"{SAVE_SHARDED}:", SHARDED_STATE_DICT]
    if strategy == "zero3":
        return [KEEP_SHARDED, NO_GATHER_ON_SAVE]
    return SMALLER_FILES


def _too_large_for_the_gpus(
    job: Job, workload: Workload, memory: HostMemory | None, gpus: Gpus | None, script: Script | None
) -> Finding | None:
    """Report a save that builds the whole model on every GPU, if that is more than they have."""
    training = workload.training
    sharded_by_fsdp_1 = training.strategy == "fsdp" and training.fsdp.version == 1 and workload.world > 1
    if gpus is None or not sharded_by_fsdp_1 or affecting(training, "save"):
        return None
    save = _first_bare_save(script)
    if save:
        caller, fix = f"The call of {save.call}() at {save.where}", GATHER_ON_THE_HOST
    elif training.uses_trainer and not versions.TRAINER_USES_ACCELERATE.holds_for(workload):
        caller, fix = "This version of the Trainer", NEWER_TRAINER
    else:
        return None
    used = cards(job, workload, gpus, memory, None)
    if not used:
        return None
    need, room = bare_save_need(workload), min(map(total_of, used))
    if need.expected <= room or _cannot_train(workload, used):
        return None
    surely_called = save is not None and save.certain
    job_known = training.certain("model") and training.certain("strategy") and not training.unmodelled
    gpus_known = gpus.order_known(job.env) and not gpus.wsl
    return flagged(
        f"a save {needs(need, room)} on each GPU of {size(room)}",
        certain=surely_called and job_known and gpus_known and need.low > room,
        cause=f'{caller} builds the whole model on every GPU, beside its shards. The run would end in "CUDA '
        'out of memory" with nothing saved.',
        fix=fix,
        data=figures(need, room),
    )


def _first_bare_save(script: Script | None) -> Save | None:
    if script is None:
        return None
    return next((save for save in script.saves if save.bare), None)


def _cannot_train(workload: Workload, used: Sequence[Gpu]) -> bool:
    """Tell whether the job is too large even for idle GPUs. gpu-memory reports that, and its fix changes the save."""
    if not used or not has_gpu_floor(workload.training):
        return False
    return gpu_need(workload).free.low > total_of(used[0])
