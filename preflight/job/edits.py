"""Writes edits as one job takes them. No other code knows whether a setting is a flag, a key or a keyword.

    lines = lines_for([Edit("strategy", "fsdp"), Edit("offload", "all")], job, training)
    print("\\n".join(texts(lines)))

`job` and `training` are the job as it stands, before any of the edits. Hand over all the edits of one change at
once: the last of one name counts, and some are said together, as nodes and ranks, or sharding and offload.

The names that an `Edit` takes:

- of the launcher: nproc_per_node, nnodes, master_port, master_addr, node_rank, and devices (as in "0,1");
- strategy ("fsdp" for full sharding with a unit per layer, "zero1" to "zero3"), offload ("none", "optimizer", "all"),
  and cpu_ram_efficient_loading (True);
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
    TrainerArgument,
    Variable,
    prose,
    texts,
)
from preflight.core.findings import Finding
from preflight.facts.job import Job
from preflight.facts.training import Training
from preflight.job.training import deepspeed_edits, field_edits, fsdp_edits
from preflight.job.training.writer import Writer

LAUNCHER_SETTINGS = ("nnodes", "nproc_per_node", "node_rank", "master_addr", "master_port", "devices")
PLACEMENT_SETTINGS = ("strategy", "offload", "cpu_ram_efficient_loading")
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
    latest = list({(type(edit), edit.name): edit for edit in edits}.values())
    settings = {edit.name: edit.value for edit in latest if isinstance(edit, Edit)}
    writer = Writer(job, training or Training())
    lines: list[Line] = []
    for edit in latest:
        if described and isinstance(edit, Edit):
            lines += _as_option(edit)
        else:
            lines += [line for line in _write(edit, settings, writer) if line not in lines]
    return tuple(lines)


def can_say(edits: Sequence[AnyEdit], job: Job | None, training: Training | None) -> bool:
    """Whether this job has a known way to say all of these edits."""
    return all(line.form != "prose" for line in lines_for(edits, job, training))


def _write(edit: AnyEdit, settings: dict[str, Any], writer: Writer) -> list[Line]:
    """The lines of one edit. `settings` holds the whole change, for those that are said together."""
    if isinstance(edit, Variable):
        return [Line("variable", edit.name, edit.value)]
    if isinstance(edit, TrainerArgument):
        return [writer.argument(edit.name, edit.value) or writer.in_prose(edit.name, edit.value)]
    if isinstance(edit, AccelerateKey):
        return [writer.accelerate(edit.name, edit.value) or writer.in_prose(edit.name, edit.value)]
    if isinstance(edit, DeepSpeedKey):
        return [deepspeed_edits.write_key(writer, edit.name, edit.value)]
    if edit.name in LAUNCHER_SETTINGS:
        return _write_launch(writer.job, {name: settings[name] for name in settings if name in LAUNCHER_SETTINGS})
    if edit.name in PLACEMENT_SETTINGS:
        return _write_placement(writer, settings)
    if edit.name in ("tuning", "quantization_bits"):
        return field_edits.write_tuning(writer, settings.get("tuning", "qlora"))
    return field_edits.write(writer, edit.name, edit.value)


def _as_option(edit: Edit) -> list[Line]:
    if edit.name not in OPTIONS:
        return []
    return [Line("option", "--" + edit.name.replace("_", "-"), edit.value)]


def _write_launch(job: Job | None, settings: dict[str, Any]) -> list[Line]:
    lines = []
    for name, value in settings.items():
        if job and name == "nproc_per_node":
            lines.append(Line("code", job.launcher.with_ranks(value)))
        elif job and name == "master_port":
            lines.append(Line("code", job.launcher.with_port(value)))
        elif job and name == "devices":
            lines.append(Line("code", job.launcher.with_devices(value)))
        else:
            lines.append(prose(f"set the launcher's {name} to {value}"))
    return lines


def _write_placement(writer: Writer, settings: dict[str, Any]) -> list[Line]:
    strategy = settings.get("strategy", writer.training.strategy)
    if strategy != "fsdp":
        return deepspeed_edits.write(writer, settings.get("strategy"), settings.get("offload"))
    return fsdp_edits.write(
        writer,
        shard="strategy" in settings,
        offload=settings.get("offload"),
        lean_load=bool(settings.get("cpu_ram_efficient_loading")),
    )
