"""Writes edits as one job takes them. No other code knows whether a setting is a flag, a key or a keyword.

    lines = lines_for([Edit("strategy", "fsdp"), Edit("offload", "all")], job, training)
    print("\\n".join(texts(lines)))

`job` and `training` are the job as it stands, before any of the edits. Hand over all the edits of one change at
once: the last of one name counts, and some are said together, as nodes and ranks, or sharding and offload.

The names that an `Edit` takes:

- of the launcher: nproc_per_node, nnodes, master_port, devices and the rest of `launchers.edits.SETTINGS`;
- of the scheduler's request: gpus_per_node, memory_per_node and the rest of `schedulers.SETTINGS`;
- strategy ("fsdp" for full sharding with a unit per layer, "zero1" to "zero3"), offload ("none", "optimizer", "all"),
  cpu_ram_efficient_loading (True), and FSDP's state_dict_type ("sharded");
- tuning ("lora", "qlora"), precision and weights_dtype ("bf16"...), device_map ("device", or None to remove it);
- any plain field of `Training`, such as micro_batch, seq_len, attention, optimizer or output_dir.

Where the job has no known way to say one, its line has the form "prose".
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from preflight.core.edits import (
    AccelerateKey,
    AnyEdit,
    DeepSpeedKey,
    Edit,
    Line,
    SpelledEdit,
    TrainerArgument,
    Variable,
    option_name,
    prose,
    texts,
)
from preflight.core.findings import Finding
from preflight.core.text import printable
from preflight.facts.job import Job
from preflight.facts.training import Training
from preflight.job import schedulers
from preflight.job.launchers import edits as launcher_edits
from preflight.job.launchers.descriptors import DESCRIBED
from preflight.job.training import deepspeed_edits, field_edits, fsdp_edits
from preflight.job.training.writer import Writer

LAUNCHER_DESCRIPTIONS = {
    "nproc_per_node": "the number of ranks on each node",
    "nnodes": "the number of nodes",
    "master_port": "the master's port",
    "master_addr": "the master's address",
}
PLACEMENT_SETTINGS = ("strategy", "offload", "cpu_ram_efficient_loading", "state_dict_type")
# What our own options can describe.
OPTIONS = (
    "nnodes",
    "nproc_per_node",
    "micro_batch",
    "seq_len",
    "gradient_checkpointing",
    "fused_loss",
    "attention",
    "strategy",
    "offload",
    "optimizer",
    "tuning",
    "precision",
    "weights_dtype",
)


def write_fix(finding: Finding, job: Job | None, training: Training | None, *, described: bool = False) -> Finding:
    """The finding with its edits written for this job: as text in `fix`, and as records in `lines`."""
    if not finding.steps:
        return finding
    shown: list[str] = []
    choices = []
    for is_prose, steps in groupby(finding.steps, key=lambda step: isinstance(step, str)):
        if is_prose:
            shown += map(str, steps)
            continue
        edits = [step for step in steps if not isinstance(step, str)]
        lines = lines_for(edits, job, training, described=described)
        choices.append(lines)
        shown += [f"  {text}" for text in texts(lines)]
    return replace(finding, fix="\n".join(shown), lines=tuple(choices))


def lines_for(
    edits: Iterable[AnyEdit], job: Job | None, training: Training | None, *, described: bool = False
) -> tuple[Line, ...]:
    """The lines that make one change. A job that is `described` has no command, so gets our own options."""
    latest = list({(type(edit), edit.name, getattr(edit, "spelling", None)): edit for edit in edits}.values())
    settings = {edit.name: edit.value for edit in latest if isinstance(edit, Edit)}
    writer = Writer(job, training or Training())
    lines: list[Line] = []
    by_options = described and any(name in OPTIONS for name in settings)
    for edit in latest:
        if by_options and isinstance(edit, Edit):
            if edit.name in OPTIONS:  # the rest of the change has no bearing on a job that is only described
                lines.append(_as_option(edit))
        else:
            lines += [line for line in _write(edit, settings, writer) if line not in lines]
    return tuple(_without_overruled(lines, job, settings))


def can_say(edits: Sequence[AnyEdit], job: Job | None, training: Training | None) -> bool:
    """Whether this job has a known way to say all of these edits."""
    return all(line.form != "prose" for line in lines_for(edits, job, training))


def _write(edit: AnyEdit, settings: dict[str, Any], writer: Writer) -> list[Line]:
    """The lines of one edit. `settings` holds the whole change, for those that are said together."""
    if isinstance(edit, Variable):
        return [_write_variable(edit, writer.job)]
    if isinstance(edit, SpelledEdit):
        return [edit.spelling.line(edit.value)]
    if isinstance(edit, TrainerArgument):
        return [writer.argument(edit.name, edit.value) or writer.in_prose(edit.name, edit.value)]
    if isinstance(edit, AccelerateKey):
        return [writer.accelerate(edit.name, edit.value) or writer.in_prose(edit.name, edit.value)]
    if isinstance(edit, DeepSpeedKey):
        return [deepspeed_edits.write_key(writer, edit.name, edit.value)]
    if edit.name in schedulers.SETTINGS:
        return _write_request(edit, writer.job)
    if edit.name in launcher_edits.SETTINGS:
        return _write_launch(writer.job, settings)
    if edit.name in PLACEMENT_SETTINGS:
        return _write_placement(writer, settings)
    if edit.name in ("tuning", "quantization_bits"):
        return field_edits.write_tuning(writer, settings.get("tuning", "qlora"))
    return field_edits.write(writer, edit.name, edit.value)


def _write_request(edit: Edit, job: Job | None) -> list[Line]:
    scheduler = schedulers.running_under(job.env if job else {}) or schedulers.SLURM
    return list(scheduler.load().write_edit(edit.name, edit.value, job.allocation if job else None))


def _write_variable(edit: Variable, job: Job | None) -> Line:
    """A launcher's file of variables overrules the environment, so one that is set there is changed there."""
    file = job.sources.get(f"${edit.name}") if job else None
    if file is None or edit.value is None:
        return Line("variable", edit.name, edit.value, where=file or "")
    return Line("variable", edit.name, edit.value, file, shown=printable(f"{edit.name}={edit.value}  # in {file}"))


def _without_overruled(lines: list[Line], job: Job | None, settings: dict[str, Any]) -> list[Line]:
    """Drop a launcher's flag that came with a framework's preset, where the change itself sets that flag."""
    wanted = _write_launch(job, settings)
    names = {line.name for line in wanted}
    return [line for line in lines if line in wanted or line.form != "launcher flag" or line.name not in names]


def _as_option(edit: Edit) -> Line:
    return Line("option", option_name(edit.name), edit.value)


def _write_launch(job: Job | None, settings: dict[str, Any]) -> list[Line]:
    """The lines of those of the settings that are the launcher's."""
    job = job or Job(launcher=DESCRIBED)
    wanted = {name: value for name, value in settings.items() if name in launcher_edits.SETTINGS}
    lines = [_launcher_line(argument) for argument in launcher_edits.spell(job, wanted)]
    for name, value in wanted.items():
        if name not in job.launcher.options:
            lines.append(prose(printable(f"set {LAUNCHER_DESCRIPTIONS.get(name, name)} to {value}")))
    return lines


def _launcher_line(argument: launcher_edits.LauncherArgument) -> Line:
    if argument.is_variable:
        return Line("variable", argument.name, argument.value, shown=argument.line)
    if argument.option.is_override:
        return Line("override", argument.name, argument.value)
    value = True if argument.option.switch else argument.value
    return Line("launcher flag", argument.name, value, shown=argument.line)


def _write_placement(writer: Writer, settings: dict[str, Any]) -> list[Line]:
    strategy = settings.get("strategy", writer.training.strategy)
    if strategy != "fsdp":
        return deepspeed_edits.write(writer, settings.get("strategy"), settings.get("offload"))
    return fsdp_edits.write(writer, settings)
