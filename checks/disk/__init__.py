"""disk: the output folder can be written, and has room for the checkpoints."""

from collections.abc import Iterator

from preflight.core.edits import Edit, Fix
from preflight.core.findings import Finding, flagged, passed, skipped, unknown
from preflight.core.plugins import check
from preflight.core.text import count, quote, size
from preflight.facts.disk import OutputDisk
from preflight.facts.job import Job
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.facts.workload import Workload
from preflight.knowledge import versions

from ._checkpoints import SaveSizes, peak, sizes_of

FEWEST_INODES = 10  # a checkpoint's folder and files
ANOTHER_FOLDER = Edit("output_dir", "/path/with/room")


@check("disk")
def output_folder(
    disk: OutputDisk, training: Training, job: Job, workload: Workload | None, script: Script | None
) -> Iterator[Finding]:
    """The output folder can be written, and has room for the checkpoints."""
    filesystem = disk.room
    may_move = script is not None and script.changes_folder
    surely_used = training.uses_trainer and training.seen("output_dir") and not may_move
    surely_used_here = surely_used and job.node_rank == 0
    every_node_writes = _every_rank_writes(training) or training.arguments.get("save_on_each_node")
    if filesystem.obstacle:
        yield flagged(
            f"{training.output_dir} can't be written",
            certain=surely_used_here,
            cause=f"The job would stop when it first writes there: {filesystem.obstacle}.",
            fix=["Choose a folder that you may write to:", ANOTHER_FOLDER],
        )
    elif filesystem.inodes is not None and filesystem.inodes < FEWEST_INODES:
        yield flagged(
            f"{filesystem.mount} has {count(filesystem.inodes, 'inode')} left",
            certain=surely_used_here and filesystem.inodes == 0 and filesystem.literal,
            fault="environment",
            cause="No more files can be made there, whatever the room, so a save ends in 'No space left on device'.",
            fix=f"Clear the folder with the most files:\n  du --inodes -x {quote(filesystem.mount)} | sort -n | tail",
            data={"inodes": filesystem.inodes},
        )
    elif filesystem.free is None:
        yield unknown(f"{filesystem.mount} doesn't tell its free room")
    elif workload is None:
        fix = "pass --model" if job.nproc_per_node else "pass --nproc-per-node"
        yield unknown(f"{size(filesystem.free)} free; the size of a checkpoint is not known", fix=fix)
    elif job.node_rank and not every_node_writes:
        yield skipped("the first node writes the checkpoints")
    else:
        surely_saves_here = surely_used and job.nnodes == 1 and _surely_saves(workload, script)
        yield _judge_room(disk, filesystem.free, workload, surely_saves_here)


def _judge_room(disk: OutputDisk, free: int, workload: Workload, surely_saves_here: bool) -> Finding:
    filesystem, training, sizes = disk.room, workload.training, sizes_of(workload)
    if filesystem.local and _every_rank_writes(training):  # each node writes its share to a disk of its own
        sizes = sizes._replace(checkpoint=sizes.checkpoint // workload.nodes)
    needed, why = peak(sizes, training, disk.checkpoints)
    data = {"free": free, "needed": needed, "checkpoint": sizes.checkpoint, "mount": filesystem.mount}
    if needed <= free and training.saves_checkpoints:
        return passed(f"{size(free)} free; a checkpoint takes {size(sizes.checkpoint)}", data=data, notes=(why,))
    if needed <= free:
        return passed(f"{size(free)} free; the model takes {size(sizes.final)}", data=data)
    cause = f"{why} The save that fills {filesystem.mount} would end the run with 'No space left on device'."
    if training.tuning == "full" and not training.certain("tuning"):
        cause += " This assumes full tuning; pass --tuning if it is not."
    room = free + sum(disk.checkpoints)  # once an earlier run's checkpoints are gone
    hopeless = room < sizes.least and filesystem.literal
    size_known = training.certain("tuning") and workload.shape.counted
    return flagged(
        f"saving needs {size(needed)}; {filesystem.mount} has {size(free)} free",
        certain=surely_saves_here and hopeless and size_known,
        fault="environment",
        cause=cause,
        fix=_less_or_elsewhere(sizes, training, room),
        data=data,
    )


def _less_or_elsewhere(sizes: SaveSizes, training: Training, room: int) -> Fix:
    elsewhere = ("Write where there is more room:", ANOTHER_FOLDER)
    if not training.uses_trainer or not training.saves_checkpoints:
        return elsewhere
    limit = room // sizes.checkpoint - 1  # one more is there while it is written
    is_lower = not training.save_total_limit or limit < training.save_total_limit
    if limit >= 1 and is_lower:
        fewer = ("Keep fewer checkpoints:", Edit("save_total_limit", limit))
        return [*fewer, "Or write where there is more room:", ANOTHER_FOLDER]
    may_drop_states = not training.save_only_model and not _saves_fsdp_shards(training)
    if may_drop_states and room >= 2 * sizes.final:
        return [
            *elsewhere,
            "Or leave out the optimizer's state, without which a run can't resume:",
            Edit("save_only_model", True),
            Edit("save_total_limit", 1),
        ]
    return elsewhere


def _every_rank_writes(training: Training) -> bool:
    """Tell whether every rank writes a part of each checkpoint."""
    saves_zero_shards = training.strategy.startswith("zero") and not training.save_only_model
    return saves_zero_shards or _saves_fsdp_shards(training)


def _saves_fsdp_shards(training: Training) -> bool:
    return training.strategy == "fsdp" and training.fsdp.state_dict_type == "sharded"


def _surely_saves(workload: Workload, script: Script | None) -> bool:
    """Tell whether the job surely writes the model's weights at least once."""
    training = workload.training
    if not training.seen("model"):
        return False
    if script and any(save.certain and save.call == "Trainer.save_model" for save in script.saves):
        return not _saves_fsdp_shards(training)
    writes_checkpoints = training.saves_checkpoints and training.certain("saves_checkpoints")
    return writes_checkpoints and versions.TRAINER_SAVES_AT_THE_END.surely_holds_for(workload)
