"""checkpoint-save: every rank reaches the calls that gather the weights."""

from collections.abc import Iterator

from preflight.core.findings import Finding, flagged, passed, unknown, warned
from preflight.core.plugins import check
from preflight.facts.job import Job
from preflight.facts.script import Save, Script
from preflight.facts.training import Training

OWN_PART = ("state_dict", "save_pretrained")  # collective under FSDP 1; else they give what the rank holds
BY_TRAINER = ("Trainer.save_model", "Trainer.push_to_hub")
ANY_STAGE = ("save_checkpoint", "Accelerator.save_state")  # DeepSpeed writes each rank's state, behind a barrier


@check("checkpoint-save")
def all_ranks_gather(job: Job, training: Training, script: Script | None) -> Iterator[Finding]:
    """A save fits in memory, and no rank gathers the weights alone."""
    by_fsdp = training.strategy == "fsdp" and training.fsdp.sharding != "none"
    weights_are_sharded = by_fsdp or training.strategy == "zero3"
    saves_may_be_collective = job.distributed and (by_fsdp or training.deepspeed)
    runs_users_script = job.program.script and not job.framework
    if not saves_may_be_collective or not runs_users_script:
        return
    if script is None:
        if weights_are_sharded:
            yield unknown("the script was not read, so its saves were not seen")
        return
    lone = [save for save in script.saves if save.guard]
    hanging = [save for save in lone if _is_collective(save, training)]
    partial = [save for save in lone if save.call in OWN_PART and not _is_gathered_later(save, script, training)]
    if hanging:
        yield _hang(max(hanging, key=lambda save: save.certain), job, training, script)
    elif partial and weights_are_sharded:
        yield _partial(partial[0], training, script)
    elif script.unread:
        yield unknown("part of the script was not read, so not all its saves were seen")
    elif script.saves:
        yield passed("no save that was read leaves a rank waiting")
    elif script.trainer:
        yield passed("no save was seen besides the Trainer's own")


def _is_collective(save: Save, training: Training) -> bool:
    """Tell whether every rank must take part in this call."""
    if training.strategy == "zero3":
        return save.call not in OWN_PART
    if training.strategy != "fsdp":
        return save.call in ANY_STAGE
    if save.call in OWN_PART:
        return training.fsdp.version == 1
    if save.call in BY_TRAINER:
        return training.fsdp.state_dict_type == "full"
    return True


def _is_gathered_later(partial: Save, script: Script, training: Training) -> bool:
    """Tell whether all ranks go on to gather the weights, and so to save them whole."""
    later = script.saves[script.saves.index(partial) + 1 :]
    gathers = [save for save in later if _is_collective(save, training) and save.call not in ANY_STAGE]
    return any(not save.guard for save in gathers)


def _hang(save: Save, job: Job, training: Training, script: Script) -> Finding:
    name = save.call.rpartition(".")[2]
    sharding, sharding_known = "DeepSpeed", training.certain("strategy")
    if training.strategy == "fsdp":
        sharding, sharding_known = "FSDP", sharding_known and training.certain("fsdp")
    if save.call in OWN_PART:
        fix = f"Gather on every rank, before the condition at {save.guard}:\n{_gathering_code(training, script)}"
    else:
        fix = f"Move {name}() out of the condition at {save.guard}, so that every rank calls it."
    return flagged(
        f"{save.where}: not every rank reaches {name}()",
        certain=save.certain and sharding_known and job.world_size is not None,
        cause=f"Under {sharding} all ranks must take part in {name}(), but the condition at {save.guard} lets only "
        "some in. They would hang in an all-gather until the timeout, with the weights unsaved.",
        fix=fix,
        data={"call": save.call, "where": save.where, "guard": save.guard},
    )


def _partial(save: Save, training: Training, script: Script) -> Finding:
    held = "that rank's shards" if training.strategy == "fsdp" else "empty placeholders"
    return warned(
        f"{save.where}: one rank saves weights that it lacks",
        cause=f"The model is sharded, so {save.call}() behind the condition at {save.guard} gives {held}, "
        "not the whole weights.",
        fix=f"Gather on every rank, before that condition:\n{_gathering_code(training, script)}",
        data={"call": save.call, "where": save.where, "guard": save.guard},
    )


def _gathering_code(training: Training, script: Script) -> str:
    """Give the code that gathers the weights, with the library that the script uses."""
    if script.trainer:
        return "  trainer.save_model(folder)"
    if script.uses_accelerate:
        return "  weights = accelerator.get_state_dict(model)"
    if training.strategy != "fsdp":
        return "  engine.save_16bit_model(folder)"
    return (
        "  from torch.distributed.checkpoint import state_dict as sd\n"
        "  whole = sd.StateDictOptions(full_state_dict=True, cpu_offload=True)\n"
        "  weights = sd.get_model_state_dict(model, options=whole)"
    )
