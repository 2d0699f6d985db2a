"""A job with changes made to it. Each change is typed edits; `preflight.job.edits` knows how a job says them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from preflight.core.edits import AnyEdit, Edit
from preflight.facts.job import Job
from preflight.facts.training import Source
from preflight.facts.workload import Workload
from preflight.knowledge.versions import Change


class Adjustment(NamedTuple):
    """One change to a job."""

    description: str  # as in "gradient checkpointing"
    edits: tuple[AnyEdit, ...] = ()
    upgrade: Change | None = None  # a package must be new enough to have this
    changes_result: bool = False  # the model that comes out is another
    splits_batch: bool = False  # it only takes the same batch in more steps


class AdjustedJob(NamedTuple):
    """A job after some adjustments."""

    workload: Workload  # as it would then be
    job: Job
    original: Workload
    adjustments: tuple[Adjustment, ...] = ()

    @property
    def edits(self) -> tuple[AnyEdit, ...]:
        edits: list[AnyEdit] = []
        for adjustment in self.adjustments:
            edits += adjustment.edits
        return tuple(edits)

    def after(self, adjustment: Adjustment, **fields: Any) -> "AdjustedJob":
        """Add an adjustment, which gives these fields of `Training` new values that are certain."""
        training = self.workload.training.with_values(**fields).with_source(Source("option"), *fields)
        workload = self.workload._replace(training=training)
        return self._replace(workload=workload, adjustments=(*self.adjustments, adjustment))

    def setting(self, description: str, *, changes_result: bool = False, **fields: Any) -> "AdjustedJob":
        """Add an adjustment that does no more than set these fields of `Training`."""
        edits = tuple(Edit(name, value) for name, value in fields.items())
        return self.after(Adjustment(description, edits, changes_result=changes_result), **fields)

    def with_workload(self, **fields: Any) -> "AdjustedJob":
        return self._replace(workload=self.workload._replace(**fields))

    def can_take(self, *edits: AnyEdit) -> bool:
        """Tell whether the job has a known way to say these edits. One with no command may be any job."""
        from preflight.job.edits import can_say

        return self.original.described or can_say(edits, self.job, self.original.training)


Adjuster = Callable[[AdjustedJob], AdjustedJob | None]
"""Makes one adjustment, or gives None where that doesn't apply."""


def apply_all(plan: AdjustedJob, adjusters: Sequence[Adjuster]) -> AdjustedJob | None:
    """Make these adjustments in turn. None if any doesn't apply."""
    for adjust in adjusters:
        adjusted = adjust(plan)
        if adjusted is None:
            return None
        plan = adjusted
    return plan
