"""Whether the job gets through its first steps, an evaluation and a save."""

from collections.abc import Iterator
from dataclasses import replace

from preflight.core.findings import Finding, passed, unknown
from preflight.core.plugins import check
from preflight.core.text import count, listing
from preflight.facts.smoke import Smoke

from . import _learning
from ._failures import crash_finding, hang_finding
from ._wording import STAGE_NAMES, done_so_far


@check("smoke")
def smoke(smoke: Smoke) -> Iterator[Finding]:
    """The job takes two steps, evaluates, saves and ends, in a sandbox (--smoke)."""
    data = {
        "outcome": smoke.outcome,
        "stage": smoke.crash.stage if smoke.crash else smoke.stage,
        "steps": smoke.steps,
        "ranks": smoke.ranks,
        "device": smoke.device,
        "changes": list(smoke.changes),
        "not_tried": list(smoke.not_tried),
    }
    finding = _outcome(smoke)
    yield replace(finding, data={**data, **finding.data}, notes=_notes(smoke))
    yield from _learning.findings(smoke)


def _outcome(smoke: Smoke) -> Finding:
    if smoke.crash:
        return crash_finding(smoke, smoke.crash)
    if smoke.waits:
        return hang_finding(smoke)
    if smoke.outcome == "unfinished":
        return unknown(f"stopped in {STAGE_NAMES[smoke.stage]}: {smoke.doubt}", fix=smoke.remedy)
    if not smoke.learning.losses and not smoke.steps and not smoke.schedule:
        return unknown("the job ended without an error, but was not seen to train")
    place = count(smoke.ranks, "GPU" if smoke.device == "cuda" else "CPU rank")
    if "miniature" in smoke.changes:
        place = f"a miniature and {place}"
    return passed(f"{listing(done_so_far(smoke, from_training=True) or ['the job'])} on {place}", notable=True)


def _notes(smoke: Smoke) -> tuple[str, ...]:
    notes = list(smoke.notes)
    if changes := [how for hows in smoke.changes.values() for how in hows]:
        notes.append(f"Our changes: {'; '.join(changes)}.")
    if row := _learning.row_as_the_loss_sees_it(smoke.learning):
        notes.append(f"One row as the loss sees it, with what is masked in [[ ]]: {row}")
    if lines := [line for line in smoke.output.splitlines() if line.strip()]:
        notes += ["The end of the job's output:", *lines]
    return tuple(notes)
