"""The output folder can be written, and has room for the checkpoints."""

from collections.abc import Iterator

from preflight.core.edits import Edit
from preflight.core.findings import Finding, flagged, passed, skipped, unknown
from preflight.core.plugins import check
from preflight.core.text import count, quote, size
from preflight.facts.disk import OutputDisk
from preflight.facts.job import Job
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.facts.workload import Workload
from preflight.job.edits import lines_for
from preflight.knowledge import versions

from ._checkpoints import Sizes, number_written, sizes_of

FEWEST_INODES = 10  # a checkpoint's folder and files
ENDLESS = 3  # with no limit and a run of unknown length, room for fewer checkpoints than this is a risk
HIGHEST_REACHED = 5  # a higher save_total_limit is a safeguard, which a run of unknown length may never reach


@check("disk")
def output_folder(
    disk: OutputDisk, training: Training, job: Job, workload: Workload | None, script: Script | None
) -> Iterator[Finding]:
    """The output folder can be written, and has room for the checkpoints."""
    room = disk.room
    used = training.uses_trainer and training.seen("output_dir") and not (script and script.changes_folder)
    if room.obstacle:
        yield flagged(
            f"{training.output_dir} can't be written",
            certain=used and job.node_rank == 0,
            cause=f"The job would stop when it first writes there: {room.obstacle}.",
            fix=f"Choose a folder that you may write to:\n  {_spell(training, 'output_dir', '/path/with/room')}",
        )
    elif room.inodes is not None and room.inodes < FEWEST_INODES:
        yield flagged(
            f"{room.mount} has {count(room.inodes, 'inode')} left",
            certain=used and job.node_rank == 0 and not room.inodes and room.literal,
            fault="environment",
            cause="No more files can be made there, whatever the room, so a save ends in 'No space left on device'.",
            fix=f"Clear the folder with the most files:\n  du --inodes -x {quote(room.mount)} | sort -n | tail",
            data={"inodes": room.inodes},
        )
    elif room.free is None:
        yield unknown(f"{room.mount} doesn't tell its free room")
    elif workload is None:
        fix = "pass --model" if job.nproc_per_node else "pass --nproc-per-node"
        yield unknown(f"{size(room.free)} free; the size of a checkpoint is not known", fix=fix)
    elif job.node_rank and not (_sharded(training) or training.arguments.get("save_on_each_node")):
        yield skipped("the first node writes the checkpoints")
    else:
        yield _room(disk, room.free, workload, certain=used and job.nnodes == 1 and _surely_saves(workload, script))


def _room(disk: OutputDisk, free: int, workload: Workload, *, certain: bool) -> Finding:
    training, sizes = workload.training, sizes_of(workload)
    if disk.room.local and _sharded(training):  # each node writes its share to a disk of its own
        sizes = sizes._replace(checkpoint=sizes.checkpoint // workload.nodes)
    needed, why = _peak(sizes, training, disk.checkpoints)
    data = {"free": free, "needed": needed, "checkpoint": sizes.checkpoint, "mount": disk.room.mount}
    if needed <= free and training.saves_checkpoints:
        return passed(f"{size(free)} free; a checkpoint takes {size(sizes.checkpoint)}", data=data, notes=(why,))
    if needed <= free:
        return passed(f"{size(free)} free; the model takes {size(sizes.final)}", data=data)
    cause = f"{why} The save that fills {disk.room.mount} would end the run with 'No space left on device'."
    if training.tuning == "full" and not training.certain("tuning"):
        cause += " This assumes full tuning; pass --tuning if it is not."
    hopeless = free + sum(disk.checkpoints) < sizes.least and disk.room.literal
    return flagged(
        f"saving needs {size(needed)}; {disk.room.mount} has {size(free)} free",
        certain=certain and hopeless and training.certain("tuning") and workload.shape.counted,
        fault="environment",
        cause=cause,
        fix=_fix(sizes, training, free + sum(disk.checkpoints)),
        data=data,
    )


def _peak(sizes: Sizes, training: Training, earlier: tuple[int, ...]) -> tuple[int, str]:
    """The most that the run adds to the folder at any moment, and why."""
    each, limit, written = sizes.checkpoint, training.save_total_limit, number_written(training)
    takes = f"A checkpoint takes about {size(each)}"
    if written == 0:
        return sizes.final, f"The model takes about {size(sizes.final)}."
    if limit and written is None and limit > HIGHEST_REACHED:
        return ENDLESS * each, f"{takes}, and up to {limit} are kept; how many the run writes is not known."
    if limit and (written is None or written > limit):
        kept = max(limit, 2) if training.arguments.get("load_best_model_at_end") is True else limit
        at_once = min(kept + 1, written or kept + 1)
        why = f"{takes}, and {at_once} are there at once: the oldest goes only after a new one is written."
        return max(at_once * each - sum(earlier), each), why  # those of an earlier run are deleted in their turn
    if written:
        return written * each + sizes.final, f"{takes}, and the run writes {written} and the final model."
    if not training.uses_trainer and "saves_checkpoints" not in training.sources:
        return sizes.final, f"The model alone takes about {size(sizes.final)}; how often the script saves is not seen."
    return ENDLESS * each, f"{takes}, and none is ever deleted; how many the run writes is not known."


def _fix(sizes: Sizes, training: Training, room: int) -> str:
    fix = f"Write where there is more room:\n  {_spell(training, 'output_dir', '/path/with/room')}"
    if not (training.uses_trainer and training.saves_checkpoints):
        return fix
    if 1 <= (limit := room // sizes.checkpoint - 1) < (training.save_total_limit or limit + 1):
        return f"Keep fewer checkpoints:\n  {_spell(training, 'save_total_limit', limit)}\nOr w{fix[1:]}"
    if room >= 2 * sizes.final and not training.save_only_model and not _sharded_fsdp(training):
        settings = f"  {_spell(training, 'save_only_model', True)}\n  {_spell(training, 'save_total_limit', 1)}"
        return f"{fix}\nOr leave out the optimizer's state, without which a run can't resume:\n{settings}"
    return fix


def _spell(training: Training, field: str, value: object) -> str:
    return lines_for([Edit(field, value)], None, training)[0].text


def _sharded(training: Training) -> bool:
    """Whether every rank writes a part of each checkpoint."""
    return _sharded_fsdp(training) or (training.strategy.startswith("zero") and not training.save_only_model)


def _sharded_fsdp(training: Training) -> bool:
    return training.strategy == "fsdp" and training.fsdp.state_dict_type == "sharded"


def _surely_saves(workload: Workload, script: Script | None) -> bool:
    training = workload.training
    if not training.seen("model"):
        return False
    if script and any(save.certain and save.call == "Trainer.save_model" for save in script.saves):
        return not _sharded_fsdp(training)
    at_the_end = versions.TRAINER_SAVES_AT_THE_END.surely_holds_for(workload)
    return at_the_end and training.saves_checkpoints and training.certain("saves_checkpoints")
