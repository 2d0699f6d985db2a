"""The checkpoint to resume from is there, is whole, and fits this job."""

from collections.abc import Iterator
from typing import NamedTuple

from preflight.core.edits import Fix, TrainerArgument
from preflight.core.findings import Finding, flagged, passed, skipped
from preflight.core.plugins import check
from preflight.core.text import count, listing, quote
from preflight.facts.inputs import Checkpoint, Checkpoints, Resume
from preflight.facts.job import Job
from preflight.facts.model import Damage, Model
from preflight.facts.python import PythonEnv
from preflight.facts.request import Environ
from preflight.facts.training import Training
from preflight.knowledge import versions

ARGUMENT = "resume_from_checkpoint"
STOPS = "Each rank would stop once the model and the data are loaded."


class Obstacle(NamedTuple):
    """Why a job can't go on from a checkpoint."""

    detail: str  # completes "CHECKPOINT ..."
    cause: str = STOPS
    certain: bool = True
    advice: str = ""  # how the job could change to fit; empty where the checkpoint is at fault


@check("resume")
def resume(
    resume: Resume,
    found: Checkpoints,
    job: Job,
    training: Training,
    environ: Environ,
    model: Model | None,
    python: PythonEnv | None,
) -> Iterator[Finding]:
    """The checkpoint to resume from is there, is whole, and fits this job."""
    chosen = found.chosen
    if chosen is None and resume.optional:
        yield skipped("there is no checkpoint, so the job starts afresh")
        return
    if chosen is None:
        cause = 'The Trainer would stop with "No valid checkpoint found in output directory".'
        fix = "For a first run, leave resume_from_checkpoint out. Else correct output_dir."
        yield flagged(f"{resume.path} holds no checkpoint to resume from", certain=resume.certain, cause=cause, fix=fix)
        return

    if not resume.sets_rank:
        chosen = chosen._replace(lora_rank=None)
    name = environ.shown(chosen.path)

    def obstacles_of(checkpoint: Checkpoint) -> list[Obstacle]:
        if resume.by_accelerate:
            return list(_obstacles_to_load_state(checkpoint, job, training, python))
        return list(_obstacles(checkpoint, job, training, model, python))

    obstacle = max(obstacles_of(chosen), key=lambda each: each.certain, default=None)
    if obstacle is None:
        verdict = "has no damaged file" if resume.by_accelerate else "is whole, and fits the job"
        yield passed(f"{name} {verdict}", data={"checkpoint": str(chosen.path)})
        return
    fitting = (each for each in found.others if not obstacles_of(each))
    other = next((environ.shown(each.path) for each in fitting), None)
    yield flagged(
        f"{name} {obstacle.detail}",
        certain=resume.certain and obstacle.certain,
        cause=obstacle.cause,
        fix=_fix(resume, name, obstacle, other),
        data={"checkpoint": str(chosen.path), "newest_whole": other},
    )


def _fix(resume: Resume, name: str, obstacle: Obstacle, other: str | None) -> Fix:
    if obstacle.advice and not other:
        return obstacle.advice
    if resume.by_accelerate and other:
        return f"Give load_state the newest whole one:\n  {quote(other)}"
    if resume.by_accelerate:
        return "No whole checkpoint is near it. Correct the path, or start afresh."
    if obstacle.advice and not resume.newest:
        return [obstacle.advice, "Or resume from the newest one that fits:", TrainerArgument(ARGUMENT, other)]
    if resume.newest:
        then = f"so that the job takes an older one; {other} is whole" if other else "since no whole one is there"
        return f"Move it aside, {then}:\n  mv {quote(name)} {quote(name + '.unused')}"
    if other:
        return ["Resume from the newest whole one:", TrainerArgument(ARGUMENT, other)]
    return ["No whole checkpoint is near it. Correct the path, or start afresh:", TrainerArgument(ARGUMENT, None)]


def _obstacles(
    checkpoint: Checkpoint, job: Job, training: Training, model: Model | None, python: PythonEnv | None
) -> Iterator[Obstacle]:
    """Yield what stands in the way, the most basic first."""
    if checkpoint.is_export:
        yield _export(checkpoint, training, python)
        return
    uses_deepspeed = training.deepspeed is not None
    if damage := _damage_met(checkpoint, job, training):
        yield _damaged(checkpoint, damage, job, training, python)
    if not (checkpoint.weights or checkpoint.fsdp or checkpoint.deepspeed):
        yield Obstacle("holds no weights", certain=not training.unmodelled)
    # A job whose sharding is only a guess may well be the one that wrote the checkpoint.
    sharding_is_seen = training.seen("strategy") and not training.unmodelled
    if uses_deepspeed and sharding_is_seen:
        yield from _against_deepspeed(checkpoint, job, training)
    elif training.strategy == "fsdp" and sharding_is_seen:
        yield from _against_fsdp(checkpoint, training)
    elif sharding_is_seen:
        yield from _against_plain(checkpoint, training)
    yield from _against_model(checkpoint, training, model)
    keeps_optimizer = not training.save_only_model and not training.unmodelled
    if keeps_optimizer and not checkpoint.has_optimizer and not checkpoint.deepspeed:
        cause = "The Trainer would go on from its step, in silence, with a fresh optimizer and schedule."
        yield Obstacle("lacks optimizer.pt or scheduler.pt", cause, certain=False)


def _obstacles_to_load_state(
    checkpoint: Checkpoint, job: Job, training: Training, python: PythonEnv | None
) -> Iterator[Obstacle]:
    """Yield what stands in the way of accelerate's load_state."""
    uses_zero = training.strategy.startswith("zero") and training.seen("strategy") and not training.unmodelled
    if damage := [*checkpoint.damage, *checkpoint.deepspeed_damage]:
        yield _damaged(checkpoint, damage, job, training, python)
    elif checkpoint.deepspeed and uses_zero:
        yield from _against_deepspeed(checkpoint, job, training)
    elif not checkpoint.deepspeed and not checkpoint.has_optimizer:
        cause = "Its save was interrupted, or was not save_state's. load_state stops if an optimizer was prepared."
        yield Obstacle("holds no optimizer.bin", cause, certain=False)


def _export(checkpoint: Checkpoint, training: Training, python: PythonEnv | None) -> Obstacle:
    """Explain that what save_pretrained wrote is something to start from, not to resume."""
    if checkpoint.weights == "model":
        how = "name it as the model"
    elif training.dialect.framework:
        how = "name it as the adapter to load"
    else:
        how = "load it with PeftModel.from_pretrained(model, FOLDER, is_trainable=True)"
    return Obstacle(
        f"is a saved {checkpoint.weights}, not a checkpoint",
        f"It has weights, but no trainer_state.json and no optimizer to go on from. {STOPS}",
        certain=versions.RESUMING_NEEDS_THE_STATE.holds_for(python),
        advice=f"To train it further from step 0, {how}, and leave {ARGUMENT} out.",
    )


def _damage_met(checkpoint: Checkpoint, job: Job, training: Training) -> list[Damage]:
    """List the damage to those files that this job loads."""
    damage = list(checkpoint.damage)
    if training.deepspeed is None:
        damage += checkpoint.fsdp_damage if checkpoint.fsdp else checkpoint.plain_damage
    elif not _converts(training):
        damage += checkpoint.deepspeed_damage
        leaves_it_to_the_trainer = not training.deepspeed.get("optimizer") and not training.deepspeed.get("scheduler")
        if checkpoint.deepspeed and leaves_it_to_the_trainer and training.seen("deepspeed"):
            damage += checkpoint.scheduler_damage
    random_states = {f"rng_state_{rank}.pth" for rank in range(job.world_size or 1)}
    if job.world_size == 1:
        random_states = {"rng_state.pth"}
    return damage + [each for each in checkpoint.rng_damage if each.path.name in random_states]


def _damaged(
    checkpoint: Checkpoint, damage: list[Damage], job: Job, training: Training, python: PythonEnv | None
) -> Obstacle:
    if damage[0].path == checkpoint.path and checkpoint.path.name.lower() == "true":
        return Obstacle(damage[0].detail, f"The flag --{ARGUMENT} takes a path, so its word is taken for one. {STOPS}")
    if damage[0].path == checkpoint.path:
        return Obstacle(damage[0].detail)
    faults = [f"{each.path.relative_to(checkpoint.path)} {each.detail}" for each in damage]
    missing = [each.path for each in damage if each.kind == "missing"]
    dispensable = []
    if not versions.RESUMING_NEEDS_THE_STATE.holds_for(python):
        dispensable += [path for path in missing if path.name in ("trainer_state.json", "scheduler.pt")]
    if job.nnodes > 1:  # another node may have them on a disk of its own
        dispensable += [path for path in missing if path.suffix == ".distcp"]
    if training.fsdp.version == 1:  # for which accelerate 1.16 reads only some of the optimizer's files
        dispensable += [each.path for each in damage if each.path.match("optimizer_0/*.distcp")]
    certain = any(each.path not in dispensable for each in damage)
    effect = STOPS if certain else "The job may stop there, or go on without that."
    return Obstacle("is no whole checkpoint", f"{listing(faults, 3)}. {effect}", certain)


def _converts(training: Training) -> bool:
    """Whether DeepSpeed loads a universal checkpoint, which fits any number of ranks."""
    return bool(training.deepspeed and training.deepspeed.get("checkpoint.load_universal"))


def _against_deepspeed(checkpoint: Checkpoint, job: Job, training: Training) -> Iterator[Obstacle]:
    if not checkpoint.deepspeed:
        cause = "DeepSpeed resumes only from its global_step folder, which it doesn't write under save_only_model."
        yield Obstacle("holds no state of DeepSpeed's", cause, advice=_as_before("without DeepSpeed"))
        return
    if _converts(training):
        return
    if not training.strategy.startswith("zero"):
        yield from _against_stage_0(checkpoint, training)
        return
    if not checkpoint.zero_ranks:
        cause = f"It was written without ZeRO, or its *_optim_states.pt files were removed. {STOPS}"
        yield Obstacle("holds no state of ZeRO's", cause, advice=_as_before("without ZeRO"))
        return
    if checkpoint.zero3 != (training.strategy == "zero3"):
        stage = "ZeRO-3" if checkpoint.zero3 else "ZeRO-1 or 2"
        yield Obstacle(
            f"is of {stage}, and the job of ZeRO-{training.strategy[-1]}", advice=_as_before(f"with {stage}")
        )
    on_each_node = job.nnodes > 1 and checkpoint.zero_ranks == job.nproc_per_node  # with a disk of its own
    if not job.world_size or on_each_node or job.world_size == checkpoint.zero_overwritten:
        return
    is_other_number = job.world_size != checkpoint.zero_ranks
    if checkpoint.zero_gaps and (is_other_number or checkpoint.zero_gaps[0] < job.world_size):
        cause = f"ZeRO's state of rank {listing(map(str, checkpoint.zero_gaps), 3)} is missing. {STOPS}"
        yield Obstacle("is no whole checkpoint", cause, certain=job.min_nodes == job.nnodes)
    elif is_other_number:
        ranks = count(checkpoint.zero_ranks, "rank")
        yield Obstacle(
            f"holds the state of {ranks}, and the job has {job.world_size}",
            "ZeRO can't share its state out anew. If the number is unchanged, some ranks never wrote theirs.",
            certain=job.min_nodes == job.nnodes,
            advice=f"Launch {ranks}, or convert it with ds_to_universal.py and set checkpoint.load_universal.",
        )


def _against_stage_0(checkpoint: Checkpoint, training: Training) -> Iterator[Obstacle]:
    stage = training.deepspeed.get("zero_optimization.stage") if training.deepspeed else None
    if stage not in (0, None) or not training.seen("deepspeed"):
        return
    is_partitioned_anyway = training.precision == "bf16" or not training.seen("precision")  # by DeepSpeed's optimizer
    if checkpoint.zero3 or (checkpoint.zero_ranks and not is_partitioned_anyway):
        yield Obstacle("is of ZeRO, and the job has none", certain=checkpoint.zero3, advice=_as_before("with ZeRO"))


def _against_fsdp(checkpoint: Checkpoint, training: Training) -> Iterator[Obstacle]:
    if training.arguments.get("use_cpu"):  # where the Trainer doesn't engage FSDP
        return
    if not checkpoint.fsdp:
        # An adapter, or a model in shards, takes another way, which may get through if no optimizer is loaded.
        must_stop = checkpoint.in_one_file or checkpoint.has_optimizer or not checkpoint.weights
        if must_stop or not training.save_only_model:
            yield Obstacle(
                "holds no state of FSDP's",
                "Under FSDP the Trainer loads pytorch_model_fsdp, which only FSDP writes, unless save_only_model.",
                certain=must_stop and not training.dialect.framework,
                advice=_as_before("without FSDP"),
            )
    elif checkpoint.fsdp != training.fsdp.state_dict_type and training.seen("fsdp"):
        kind = f"{checkpoint.fsdp.upper()}_STATE_DICT"
        cause = f"The job would look for the files of a {training.fsdp.state_dict_type} state dict."
        yield Obstacle(f"is a {kind}", cause, certain=False, advice=f"Set FSDP's state_dict_type to {kind}.")


def _against_plain(checkpoint: Checkpoint, training: Training) -> Iterator[Obstacle]:
    if checkpoint.fsdp:
        cause = "The Trainer refuses such a checkpoint in a job without FSDP."
        yield Obstacle("was written under FSDP", cause, advice=_as_before("under FSDP"))
    elif checkpoint.deepspeed and not checkpoint.weights:
        yield Obstacle("holds its weights only in DeepSpeed's form", advice="Resume with DeepSpeed, as before.")
    elif checkpoint.deepspeed:
        cause = "Without DeepSpeed the Trainer would go on, in silence, with a fresh optimizer and schedule."
        yield Obstacle("was written by DeepSpeed", cause, certain=False, advice=_as_before("with DeepSpeed"))


def _against_model(checkpoint: Checkpoint, training: Training, model: Model | None) -> Iterator[Obstacle]:
    if checkpoint.weights == "adapter" and training.seen("tuning"):
        if training.tuning == "full":
            yield Obstacle(
                "holds an adapter, and the job trains the whole model", advice="Resume with LoRA, as before."
            )
        elif checkpoint.lora_rank not in (None, training.lora_rank) and training.seen("lora_rank"):
            detail = f"has LoRA's rank {checkpoint.lora_rank}, and the job {training.lora_rank}"
            yield Obstacle(detail, certain=False, advice=f"Set the rank to {checkpoint.lora_rank}, or start afresh.")
    if checkpoint.lacks_adapter and training.seen("tuning") and training.tuning != "full":
        cause = "The Trainer would stop at its optimizer's state, or else go on in silence without its weights."
        advice = _as_before("without LoRA")
        yield Obstacle("holds a whole model, and the job trains an adapter", cause, certain=False, advice=advice)
    width = model.config.get("hidden_size") if model and training.seen("model") else None
    if checkpoint.weights == "model" and checkpoint.hidden_size and width and width != checkpoint.hidden_size:
        cause = f"Its hidden_size is {checkpoint.hidden_size}, and that of {training.model} is {width}. {STOPS}"
        yield Obstacle("is of another model", cause, certain=False, advice="Name the model that it was trained from.")


def _as_before(how: str) -> str:
    return f"Resume {how}, if it was written so. Or start a new run with its weights as the model, and no {ARGUMENT}."
