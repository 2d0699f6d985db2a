"""A job with changes made to it, and those changes in the words of its own launcher and script."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from preflight.core.text import quote
from preflight.facts.job import Job
from preflight.facts.training import Source
from preflight.facts.workload import Workload
from preflight.job.training.writer import Writer


class Plan(NamedTuple):
    """A job after some changes."""

    workload: Workload
    job: Job
    words: tuple[str, ...] = ()  # what was changed
    lines: tuple[str, ...] = ()  # to paste
    changes_result: bool = False  # the model that comes out is another

    def after(self, words: str, *lines: str, result: bool = False, **fields: Any) -> "Plan":
        """With no command, the lines are our own options."""
        training = self.workload.training
        if self.workload.described:
            lines = tuple(_option(name, value) for name, value in fields.items() if name in OPTIONS) or lines
        sources = {**training.sources, **dict.fromkeys(fields, Source("option"))}
        workload = replace(self.workload, training=replace(training, **fields, sources=sources))
        pasted = (*self.lines, *filter(None, lines))
        return Plan(workload, self.job, (*self.words, words), pasted, self.changes_result or result)

    def spelled(self, field: str, value: object) -> str:
        """How this job sets a field of `Training`; empty where that is not known."""
        spelling = Writer(self.job, self.workload.training).spelling(field)
        return spelling.line(value).text if spelling else ""

    def argument(self, name: str, value: str) -> str:
        """How this job sets one of the Trainer's arguments; empty where it has no Trainer."""
        line = Writer(self.job, self.workload.training).argument(name, value)
        return line.text if line else ""

    def accelerate(self, setting: str, value: str) -> str:
        """How this job gives accelerate a setting; empty where another launcher starts it."""
        settings = self.job.accelerate
        if settings and settings.file and settings.distributed_type in ("FSDP", "DEEPSPEED"):
            return f"{setting}: {value}  # in {quote(settings.file.name)}"
        return f"accelerate launch --{setting} {value} ..." if settings else ""


Change = Callable[[Plan], Plan | None]
OPTIONS = ("micro_batch", "seq_len", "gradient_checkpointing", "fused_loss", "strategy", "offload", "optimizer",
           "tuning", "weights_dtype")  # fmt: skip


def _option(name: str, value: object) -> str:
    return "--" + name.replace("_", "-") + ("" if value is True else f" {value}")
