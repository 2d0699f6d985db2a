"""Whether a save fits in memory, so that a run doesn't die at its very end."""

from collections.abc import Iterator, Sequence

from preflight.core.findings import Finding, flagged, passed, unknown
from preflight.core.plugins import check
from preflight.core.text import size
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.host import HostMemory
from preflight.facts.job import Job
from preflight.facts.script import Script
from preflight.facts.workload import Workload
from preflight.knowledge import versions
from preflight.memory import host
from preflight.memory.estimate import bare_save_need, gpu_need, host_need
from preflight.memory.plan import Plan
from preflight.memory.room import cards, free_of, share
from preflight.memory.setup import setup_of
from preflight.memory.unmodelled import affecting, has_gpu_floor

from .._memory import figures, host_room, needs, not_modelled

GATHER_ON_THE_HOST = """\
Gather on rank 0's host instead, or save sharded state dicts. Before training, on the wrapped model:
  config = FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
  FSDP.set_state_dict_type(model, StateDictType.FULL_STATE_DICT, config)"""


@check("checkpoint-save")
def save_fits_on_gpus(
    job: Job, workload: Workload, memory: HostMemory | None, gpus: Gpus | None, script: Script | None
) -> Iterator[Finding]:
    """What a save gathers must fit in the host's RAM, or on every GPU."""
    if gpus and (finding := _gathered_on_gpus(job, workload, memory, gpus, script)):
        yield finding


@check("checkpoint-save")
def save_fits(
    job: Job, workload: Workload, memory: HostMemory, gpus: Gpus | None, script: Script | None
) -> Iterator[Finding]:
    training = workload.training
    if script and not (script.saves or script.unread or training.uses_trainer or training.strategy != "ddp"):
        return
    if gpus and _gathered_on_gpus(job, workload, memory, gpus, script):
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
        weights, states = host.gathered(setup_of(workload))
        gathers = f"gathers {size(weights)} of weights" if weights else "copies a whole file of weights from its GPU"
        saves = training.uses_trainer and training.saves_checkpoints and training.certain("saves_checkpoints")
        too_large = need.save.low > memory.headroom_with_swap and not affecting(training, "train")
        yield flagged(
            f"a save {needs(need.save, free)}; {host_room(memory)}",
            certain=saves and too_large and training.certain("model") and not job.per_task,
            cause=f"Rank 0 {gathers}{f' and {size(states)} of optimizer states' * bool(states)}. "
            "The kernel may kill it (exitcode -9) at the first save.",
            fix=_lighter_save(job, workload),
            data=figures(need.save, free),
        )


def _gathered_on_gpus(
    job: Job, workload: Workload, memory: HostMemory | None, gpus: Gpus, script: Script | None
) -> Finding | None:
    training = workload.training
    if training.strategy != "fsdp" or training.fsdp.version != 1 or workload.world == 1:
        return None
    if affecting(training, "save"):
        return None
    save = next((save for save in script.saves if save.bare), None) if script else None
    old_trainer = training.uses_trainer and not versions.TRAINER_USES_ACCELERATE.holds_for(workload)
    used = cards(job, workload, gpus, memory, None)
    if not used or not (save or old_trainer):
        return None
    need, room = bare_save_need(workload), min(gpu.total or free_of(gpu) for gpu in used)
    if need.expected <= room or _cannot_train(workload, used):
        return None
    caller = f"The call of {save.call}() at {save.where}" if save else "This version of the Trainer"
    job_known = training.certain("model") and training.certain("strategy") and not training.unmodelled
    gpus_known = gpus.order_known(job.env) and not gpus.wsl
    return flagged(
        f"a save {needs(need, room)} on each GPU of {size(room)}",
        certain=bool(save and save.certain) and job_known and gpus_known and need.low > room,
        cause=f'{caller} builds the whole model on every GPU, beside its shards. The run would end in "CUDA '
        'out of memory" with nothing saved.',
        fix=GATHER_ON_THE_HOST if save else "Newer versions gather with offload_to_cpu:\n  pip install -U transformers",
        data=figures(need, room),
    )


def _cannot_train(workload: Workload, used: Sequence[Gpu]) -> bool:
    """That is gpu-memory's to report, as is what others hold, and its fix changes the save too."""
    if not has_gpu_floor(workload.training):
        return False
    return any(gpu_need(workload).free.low > (gpu.total or free_of(gpu)) for gpu in used[:1])


def _lighter_save(job: Job, workload: Workload) -> str:
    if workload.training.strategy == "fsdp":
        line = "export FSDP_STATE_DICT_TYPE=SHARDED_STATE_DICT"
        if workload.training.arguments.get("fsdp") and versions.TRAINER_USES_FSDP_2.holds_for(workload):
            line = '"state_dict_type": "SHARDED_STATE_DICT"  # in fsdp_config'
        line = Plan(workload, job).accelerate("fsdp_state_dict_type", "SHARDED_STATE_DICT") or line
        return f"Save sharded state dicts, and join them later with `accelerate merge-weights`:\n  {line}"
    if workload.training.strategy == "zero3":
        return (
            "Keep the checkpoint sharded, and join it on a larger machine with its zero_to_fp32.py:\n"
            '  "stage3_gather_16bit_weights_on_model_save": false'
        )
    return 'Write smaller files:\n  model.save_pretrained(..., max_shard_size="2GB")'
